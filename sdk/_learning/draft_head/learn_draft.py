"""From prompts to a draft head, and a measure of whether it pays."""

import json
import random
import shutil
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from typedraft._calls.result import Result
from typedraft._engine_options import engine_config
from typedraft._files.replacing import replacing
from typedraft._jobs.checkpoint import digest
from typedraft._learning.draft_head.recording import StateRecorder
from typedraft._llm import LLM
from typedraft.decoding.errors import ConfigError, ModelError
from typedraft.engine.config import EngineConfig
from typedraft.engine.runtime.build import build_engine
from typedraft.engine.runtime.drafting import Tapping
from typedraft.engine.runtime.loading import ModelLoader

VERSION, FEWEST_PROMPTS = 1, 4
ANSWERING_SHARE, TRAINING_SHARE, MEASURING_SHARE = 0.5, 0.4, 0.1
AT_ONCE, ANSWER_TOKENS, MOST_KEPT_BACK, MOST_ROUNDS = 16, 256, 24, 8
LATER_TEMPERATURE = 0.8
"""For a prompt that has been answered before."""


class Asked(NamedTuple):
    messages: Any
    options: Mapping[str, Any]


class _Tapped(LLM):
    def __init__(self, config: EngineConfig, tapping: Tapping) -> None:
        self._attach(build_engine(config, drafting=tapping))


def learn_draft(
    prompts: Sequence[Asked],
    out: Path,
    model: str,
    options: Mapping[str, Any],
    *,
    minutes: float,
    seed: int = 0,
    progress: bool = True,
) -> dict[str, Any]:
    """What it has done so far is kept beside `out`, so the same call goes on after an
    interruption."""
    options = {**options, "device": "cpu", "speculative_config": None}
    config, out = engine_config(model, options), out.expanduser().resolve()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise ConfigError(f"{out} exists. Name a new folder for the head, or remove this one.")
    distinct = [*{digest(each): each for each in prompts}.values()]
    if len(distinct) < FEWEST_PROMPTS:
        raise ConfigError(f"A head needs at least {FEWEST_PROMPTS} prompts, and better thousands.")
    target = ModelLoader.of(config)
    if target.family is None or config.ranks > 1 or target.spec.last_layer < 2:
        raise ConfigError("A head needs one process, and a family of ours with at least 3 layers.")
    random.Random(seed).shuffle(distinct)
    cut = min(max(len(distinct) // 10, 1), MOST_KEPT_BACK)
    layers = target.spec.last_layer + 1
    # With little data, a head learns sooner from late layers than from EAGLE-3's usual early one.
    taps = tuple(sorted({layers // 2, layers - 3, layers - 1} | {0, 1, 2})[-3:])
    job, work = (
        digest([VERSION, target.identity, distinct, seed]),
        out.with_name(f".{out.name}.work"),
    )
    state = _state_in(work, job)
    recorder, seconds = StateRecorder(work), 60 * minutes
    if state["seconds"] < ANSWERING_SHARE * seconds and not (work / "progress").exists():
        tapping = Tapping((*taps, layers), recorder.on_step)
        with _Tapped(replace(config, enable_prefix_caching=False), tapping) as llm:
            _answer(llm, distinct[cut:], recorder, state, work, ANSWERING_SHARE * seconds, progress)
        del llm

    from typedraft._learning.draft_head.fitting import Fitter

    fitter = Fitter(target, taps, recorder.paths(), seed)
    fitter.fit(TRAINING_SHARE * seconds, work / "progress", job, progress=progress)
    (fresh := work / "head").mkdir(exist_ok=True)
    name = str(Path(model).expanduser().resolve()) if Path(model).expanduser().exists() else model
    fitter.save(
        fresh, {"name_or_path": name, "architectures": target.files.config.get("architectures", [])}
    )
    del fitter
    report = _measured(model, options, fresh, distinct[:cut], MEASURING_SHARE * seconds)
    fresh.replace(out)
    shutil.rmtree(work)
    return {
        "head": str(out),
        "answers": state["answers"],
        "answer_tokens": state["tokens"],
    } | report


def _state_in(work: Path, job: str) -> dict[str, Any]:
    if (path := work / "state.json").exists():
        state: dict[str, Any] = json.loads(path.read_bytes())
        if state["job"] == job:
            return state
        raise ConfigError(
            f"{work} holds an unfinished run with other prompts or another model. "
            "Go on with those, or delete it."
        )
    work.mkdir(parents=True, exist_ok=True)
    return {"version": VERSION, "job": job, "asked": 0, "answers": 0, "tokens": 0, "seconds": 0.0}


def _answer(
    llm: LLM,
    prompts: Sequence[Asked],
    recorder: StateRecorder,
    state: dict[str, Any],
    work: Path,
    seconds: float,
    progress: bool,
) -> None:
    def answer(number: int) -> Result[Any]:
        rounds, index = divmod(number, len(prompts))
        sampling = {"temperature": LATER_TEMPERATURE * bool(rounds), "seed": number}
        return _complete(llm, prompts[index], **sampling)

    shape, started = (
        "{l_bar}{bar}| {n:.0f}/{total:.0f} s{postfix}",
        time.monotonic() - state["seconds"],
    )
    bar = tqdm(
        None,
        "Answering",
        seconds,
        initial=state["seconds"],
        bar_format=shape,
        disable=None if progress else True,
    )
    pool, took, most = ThreadPoolExecutor(AT_ONCE), 0.0, MOST_ROUNDS * len(prompts)
    with bar:
        while state["seconds"] + took / 2 < seconds and state["asked"] < most:
            results = [
                *pool.map(answer, range(state["asked"], min(state["asked"] + AT_ONCE, most)))
            ]
            if not any(result.token_ids for result in results) and not state["answers"]:
                raise ModelError(f"The model has answered none of the prompts. {results[0].error}")
            recorder.save()
            took = time.monotonic() - started - state["seconds"]
            state["seconds"] += took
            state["asked"] += len(results)
            state["answers"] += sum(bool(result.token_ids) for result in results)
            state["tokens"] += sum(len(result.token_ids) for result in results)
            with replacing(work / "state.json") as fresh:
                fresh.write_text(json.dumps(state))
            bar.set_postfix(tokens=state["tokens"], refresh=False)
            bar.update(min(state["seconds"], seconds) - bar.n)
    pool.shutdown()


def _complete(llm: LLM, asked: Asked, **sampling: Any) -> Result[Any]:
    options: dict[str, Any] = {"max_tokens": ANSWER_TOKENS, **asked.options, **sampling}
    result: Result[Any] = llm.complete(asked.messages, **options)
    return result


def _measured(
    model: str, options: Mapping[str, Any], head: Path, prompts: Sequence[Asked], seconds: float
) -> dict[str, Any]:
    """One by one. All ways get the prompts that the first has had time for."""
    ways = {"no speculation": {"method": "none"}, "auto": {}, "auto with the head": {"model": head}}
    rows: list[dict[str, Any]] = []
    for name, speculation in ways.items():
        given: Any = {**options, "speculative_config": speculation}
        with LLM(model, **given) as llm:
            started, usages = time.monotonic(), []
            for asked in prompts:
                usages.append(_complete(llm, asked, temperature=0).usage)
                if not rows and time.monotonic() - started > seconds / len(ways):
                    break
        prompts, tokens = prompts[: len(usages)], sum(usage.output_tokens for usage in usages)
        decoding = sum(usage.total_seconds - usage.first_token_seconds for usage in usages)
        speed, steps = tokens / max(decoding, 1e-6), max(sum(usage.steps for usage in usages), 1)
        rows.append(
            {
                "drafts": name,
                "tokens_a_step": round(tokens / steps, 2),
                "tokens_a_second": round(speed, 1),
            }
        )
    return {"kept_back_prompts": len(prompts), "speed": rows}
