"""`learn`: from labelled rows to an adapter that makes a small model good at one task."""

import importlib.util
import json
import os
import random
import shutil
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typedraft._engine_options import engine_config
from typedraft._extraction.adapter_card import AdapterCard
from typedraft._extraction.fitted_sources import FittedSources
from typedraft._extraction.forms import JsonForm, MarksForm, form_of
from typedraft._extraction.labelled import Labelled
from typedraft._extraction.prompts import Prompts, usual_chars
from typedraft._extraction.tagger import Tagger
from typedraft._extraction.teaching import as_example
from typedraft._learning.rows import checked_rows, json_answer
from typedraft._learning.scoring import Scores
from typedraft._learning.swaps import Swaps
from typedraft._llm import LLM, engine_of
from typedraft._requests.options import read_options
from typedraft._requests.plan import make_plan
from typedraft._schemas.compiled import CompiledSchema
from typedraft._schemas.constraint import Constraint
from typedraft.decoding.checks import check_int, check_number
from typedraft.decoding.errors import ConfigError, ContextLengthError
from typedraft.decoding.vocabulary import byte_vocabulary
from typedraft.engine.handle import Engine
from typedraft.grammars.schema.document import Document
from typedraft.grammars.specs import JsonSchema

if TYPE_CHECKING:
    from typedraft._learning.training import Lesson

FEWEST_ROWS = 5
HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 50
TRAINING_TOKENS, FEWEST_EPOCHS, MOST_EPOCHS = 90_000, 3, 10
"""By default, as many epochs within those bounds as show the model about so many tokens."""
MARKED_CHARS, MARKABLE_SHARE = 1000, 0.98
"""Marks are learnt where texts are short enough to copy, and hardly any values overlap."""


@dataclass(frozen=True)
class Learned:
    """What `learn` did. The scores are the F1 of `extract` on the rows that it kept back."""

    adapter: Path
    trained_rows: int
    held_out_rows: int
    epochs: int
    f1_before: float | None
    f1_after: float | None
    seconds: float


def learn(
    rows: Iterable[tuple[str, Any] | Mapping[str, Any]] | Mapping[str, tuple[str, Any]],
    *,
    schema: Any,
    out: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    system: str | None = None,
    epochs: int | None = None,
    rank: int = 16,
    learning_rate: float = 1e-3,
    seed: int = 0,
    device: str = "auto",
    progress: bool = True,
) -> Learned:
    """Trains a LoRA on `(text, value)` pairs, into the new folder `out`, for `LLM(adapter=out)`.

    Errors name a bad row by its number, or if `rows` is a dict, by its key.
    """
    started, folder = time.monotonic(), Path(out).expanduser().resolve()
    _check(folder, epochs, rank, learning_rate, seed)
    config, answer = engine_config(model, {"device": device}), json_answer(schema)
    named = rows.items() if isinstance(rows, Mapping) else _numbered(rows)
    training, held_out = _divided(checked_rows(named, answer), chance := random.Random(seed))
    assert isinstance(answer.spec, JsonSchema)
    taught = tuple(training.values())
    taggers, plain_schema = fit_taggers(answer.spec.text, taught), json.loads(answer.spec.text)
    form = "marks" if _suits_marks(plain_schema, taught) else "json"
    learnt = AdapterCard(system, plain_schema, usual_chars(taught), taggers, form)
    swaps = Swaps(Document(answer.spec.text), taught, chance)

    from typedraft.engine.models.weights.checkpoint import Checkpoint
    from typedraft.engine.models.weights.lora import PROMPTING_FILE
    from typedraft.engine.runtime.loading import ModelLoader

    source = ModelLoader.of(config)
    if not isinstance(source.files, Checkpoint):
        raise ConfigError("A GGUF file cannot be trained. Name the model that it was made from.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        with LLM(model, device=device) as llm:
            lessons = _Lessons(engine_of(llm), answer, learnt)
            plain = [lessons.of(name, row) for name, row in training.items()]
            affordable = round(TRAINING_TOKENS / sum(lesson.length for lesson in plain))
            epochs = epochs or min(max(affordable, FEWEST_EPOCHS), MOST_EPOCHS)
            varied = [
                [lessons.of(name, swaps.varied(row)) for name, row in training.items()]
                for _ in range(epochs - 1)
            ]
            before = _f1(llm, held_out, answer, system, progress)
        del llm, lessons

        from typedraft._learning.training import Trainer

        trainer = Trainer(source.files.weights_folder, source.runtime().device, rank, seed)
        trainer.train([*varied, plain], learning_rate, progress=progress)
        base = Path(config.model).expanduser()
        fresh = Path(scratch, "adapter")
        trainer.save(fresh, str(base.resolve() if base.exists() else config.model))
        del trainer
        (fresh / PROMPTING_FILE).write_text(learnt.dumps(), encoding="utf-8")
        for path in fresh.iterdir():  # safetensors writes a file that only its owner can read
            shutil.copymode(fresh / PROMPTING_FILE, path)
        if folder.exists():
            shutil.copymode(folder, fresh)
        fresh.replace(folder)
        with LLM(model, device=device, adapter=folder) as llm:
            after = _f1(llm, held_out, answer, system, progress)
        # Taggers take only seconds to fit, so the rows that were kept back need not go to waste.
        taggers = fit_taggers(answer.spec.text, (*taught, *held_out.values()))
        final = Path(scratch, PROMPTING_FILE)
        final.write_text(replace(learnt, taggers=taggers).dumps(), encoding="utf-8")
        final.replace(folder / PROMPTING_FILE)
    seconds = round(time.monotonic() - started, 1)
    return Learned(folder, len(training), len(held_out), epochs, before, after, seconds)


def fit_taggers(schema: str, rows: Sequence[Labelled]) -> dict[str, Tagger]:
    return dict(FittedSources.fit([as_example(Document(schema), row) for row in rows]).taggers)


def _check(folder: Path, epochs: int | None, rank: int, learning_rate: float, seed: int) -> None:
    check_int("epochs", epochs, 1, optional=True)
    check_int("rank", rank, 1)
    check_int("seed", seed, 0)
    check_number("learning_rate", learning_rate, 0, 1, above_low=True)
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise ConfigError(
            f"{folder} exists. Name a new folder for the adapter, or remove this one."
        )
    if importlib.util.find_spec("peft") is None:
        raise ConfigError("Learning needs peft. Install typedraft's `learn` extra.")


def _numbered(rows: Iterable[Any]) -> Iterable[tuple[str, Any]]:
    return ((f"Row {number}", row) for number, row in enumerate(rows, 1))


def _divided(
    rows: Mapping[str, Labelled], chance: random.Random
) -> tuple[dict[str, Labelled], dict[str, Labelled]]:
    """Those to train on, and those to keep back. A text that comes twice is never in both."""
    texts = [*dict.fromkeys(row.text for row in rows.values())]
    if len(texts) < FEWEST_ROWS:
        raise ConfigError(
            f"Learning needs at least {FEWEST_ROWS} different texts, and better a hundred. "
            "Pass fewer to extract, as examples."
        )
    count = min(max(round(HELD_OUT_SHARE * len(texts)), 1), MOST_HELD_OUT)
    back = set(chance.sample(texts, count))
    held_out = {name: row for name, row in rows.items() if row.text in back}
    return {name: row for name, row in rows.items() if name not in held_out}, held_out


def _suits_marks(schema: Any, rows: Sequence[Labelled]) -> bool:
    marking = MarksForm.of(schema, byte_vocabulary())
    if not marking or usual_chars(rows) > MARKED_CHARS:
        return False
    return sum(map(marking.can_write, rows)) >= MARKABLE_SHARE * len(rows)


class _Lessons:
    """Writes rows in the very tokens that `extract` will ask with, once it has the adapter."""

    def __init__(self, engine: Engine, answer: CompiledSchema, learnt: AdapterCard) -> None:
        form = form_of(learnt.form, answer, learnt.schema, engine.tokenizer.vocabulary)
        self._form = form or JsonForm(answer)
        self._prompts = Prompts(engine, answer, self._form, learnt, None)
        settings = read_options(None, {"describe_schema": False})
        self._plan = make_plan(engine, settings, Constraint(answer))

    def of(self, name: str, row: Labelled) -> "Lesson":
        from typedraft._learning.training import Lesson

        plan, vocabulary = self._plan, self._plan.engine.tokenizer.vocabulary
        text, written = self._form.exchange(row)
        answer = vocabulary.encode((" " * plan.opens_with_space + written).encode())
        if row.answer[-1].isdecimal():  # nothing else says where a bare number ends
            answer.append(max(vocabulary.end_ids))
        try:
            prompt = plan.prompts.encode(self._prompts.messages(text.strip()), [], may_call=False)
            plan.engine.check_prompt(len(prompt) + len(answer))
        except ContextLengthError as error:
            raise ConfigError(f"{name} is too long to learn from. {error}") from None
        return Lesson(prompt, answer)


def _f1(
    llm: LLM,
    rows: Mapping[str, Labelled],
    answer: CompiledSchema,
    system: str | None,
    progress: bool,
) -> float | None:
    texts, scores = [row.text for row in rows.values()], Scores()
    results = llm.extract(texts, schema=Constraint(answer), system=system, progress=progress)
    for (name, row), result in zip(rows.items(), results, strict=True):
        scores.add(name, row.answer, result)
    f1: float | None = scores.total.figures()["f1"]
    return f1
