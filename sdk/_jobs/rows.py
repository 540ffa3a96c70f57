"""`LLM.map`: a lazy job over keyed prompts, which a checkpoint lets resume."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import fields
from numbers import Integral
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from typedraft._calls.dispatch import Dispatcher, SamplesOf
from typedraft._calls.options import Settings
from typedraft._calls.plan import Plan, make_plan
from typedraft._calls.prompts.messages import as_messages
from typedraft._calls.prompts.pictures import Image, bytes_of
from typedraft._calls.result import Result, content_of
from typedraft._documents.source import Source
from typedraft._engine_options import DEFAULT_MODEL
from typedraft._jobs.checkpoint import JobCheckpoint, Key, Row, digest
from typedraft._stored import DEFAULT_MODEL_KEY, digested_spec, precision_mark, stored_header
from typedraft.decoding.errors import ConfigError, EngineClosedError
from typedraft.decoding.params import SamplingParams
from typedraft.engine.handle import Engine
from typedraft.grammars.specs import JsonSchema

NEUTRAL = {"priority", "timeout", "cache_salt", "prediction", "speculate", "logprobs", "retries"}
"""Options that may change between the runs of one job."""


def plan_rows(engine: Engine, settings: Settings, schema: Any) -> Plan:
    settings.check_one_value("map")
    return make_plan(engine, settings, schema)


def run_bulk(
    plan: Plan, pairs: Any, path: str | os.PathLike[str] | None
) -> Generator[tuple[Any, Result[Any]], None, None]:
    with contextlib.nullcontext() if path is None else open_checkpoint(plan, path) as checkpoint:
        yield from completed(plan, pairs, checkpoint)


def completed(
    plan: Plan, pairs: Any, checkpoint: JobCheckpoint | None
) -> Generator[tuple[Any, Result[Any]], None, None]:
    with contextlib.closing(run_rows(plan, pairs, checkpoint)) as rows:
        yield from (record_result(plan, checkpoint, *row) for row in rows)


def open_checkpoint(
    plan: Plan,
    path: str | os.PathLike[str],
    version: int = 1,
    *,
    retrying: bool = False,
    more: Mapping[str, Any] | None = None,
) -> JobCheckpoint:
    """The digests cover only what the user chose, so that they outlive changes to typedraft.

    The rows of version 1 come from `complete`, and those of version 2 from `extract`.
    """
    settings, spec = plan.settings, digested_spec(plan.answer.source) if plan.answer else None
    sampling = {
        field.name: value
        for field in fields(SamplingParams)
        if field.name not in NEUTRAL
        and (value := getattr(settings.params, field.name)) != field.default
    }
    prompting = settings.prompting
    instructions = [
        prompting.system,
        to_jsonable_python(prompting.examples or [], by_alias=True),
        prompting.describe_schema,
        prompting.raw,
        prompting.reasoning_tokens,
        prompting.chat_template_kwargs or {},
        *filter(None, [settings.locale]),
        *map(_picture_digest, prompting.images or ()),
    ]
    limit = {"max_tokens": sampling.pop("max_tokens", None)} if version > 1 else {}
    job = {
        "version": version,
        "model": plan.engine.info.identity,
        "schema": digest(json.loads(spec.text) if isinstance(spec, JsonSchema) else repr(spec)),
        "instructions": digest(instructions),
        "sampling options": digest(sampling),
    }
    stored = stored_header(Path(path))
    if DEFAULT_MODEL_KEY in stored or "model" not in stored:
        job[DEFAULT_MODEL_KEY] = stored.get(DEFAULT_MODEL_KEY, DEFAULT_MODEL)
    job |= limit | dict(more or {})
    if "precision" in job and job["precision"] != stored.get("precision", job["precision"]):
        job["precision"] = precision_mark(stored["precision"], job["precision"], digest)
    return JobCheckpoint(path, job, may_differ=limit if retrying else ())


def prompt_digest(prompt: Any) -> str:
    """A picture counts by its content, and not by its path."""
    with contextlib.suppress(ConfigError):  # the row will fail with it
        messages = as_messages(prompt)
        if pictures := [_picture_digest(x.image) for m in messages for x in m.get("images", ())]:
            return digest([[(m["role"], m["content"]) for m in messages], pictures])
    return digest(prompt)


def _picture_digest(image: Image) -> str:
    return hashlib.sha256(bytes_of(image)).hexdigest()


def run_rows(
    plan: Plan,
    pairs: Iterable[Any],
    checkpoint: JobCheckpoint | None,
    samples_of: SamplesOf | None = None,
    mark_of: Callable[[Any], str] = prompt_digest,
) -> Generator[tuple[Any, str, Result[Any]], None, None]:
    """Those that the checkpoint lacks, each with its key and its prompt's mark."""
    pairs = pairs.items() if isinstance(pairs, Mapping) else pairs
    running: dict[int, tuple[Any, str]] = {}
    fault: Exception | None = None

    def prompts() -> Iterator[Any]:
        nonlocal fault
        count = 0
        try:
            for key, prompt in map(_pair, pairs):
                mark = mark_of(prompt) if checkpoint else ""
                if checkpoint is None or checkpoint.is_new(_plain_key(key), mark):
                    running[count], count = (key, mark), count + 1
                    yield prompt
        except Exception as error:  # the rows in flight are finished and saved first
            fault = error

    with contextlib.closing(Dispatcher(plan, prompts(), samples_of).run()) as events:
        for sample, result in events:
            assert isinstance(result, Result)
            if isinstance(result.error, EngineClosedError):  # no fault of the row's
                raise result.error
            yield *running.pop(sample), result
    if fault:
        raise fault


def record_result(
    plan: Plan, checkpoint: JobCheckpoint | None, key: Any, mark: str, result: Result[Any]
) -> tuple[Any, Result[Any]]:
    if checkpoint:
        is_json = bool(plan.answer and plan.answer.is_json)
        checkpoint.record(as_row(_plain_key(key), result, is_json=is_json) | {"prompt": mark})
    return key, result


def as_row(key: Key, result: Result[Any], *, is_json: bool) -> Row:
    """The value is the JSON that the model wrote, which the schema's type can read back."""
    row: Row = {"key": key}
    if result.error:
        row["error"] = f"{type(result.error).__name__}: {result.error}"
        row |= {} if result.invalid is None else {"invalid": result.invalid}
    else:
        row["value"] = json.loads(content_of(result)) if is_json else content_of(result)
    if result.invalid is not None or not result.error:
        row["confidence"] = {field: round(x, 4) for field, x in result.confidence.items()}
        if result.sources or result.document:
            row["sources"] = {pointer: source_as_json(x) for pointer, x in result.sources.items()}
    unread = (result.document and result.document.unread) or None
    about = {"accepted": result.accepted, "model": result.model, "unread": unread}
    return row | {name: value for name, value in about.items() if value is not None}


def sources_of(row: Row) -> dict[str, Source]:
    return {pointer: Source(**place) for pointer, place in row.get("sources", {}).items()}


def source_as_json(source: Source) -> dict[str, Any]:
    on_page = {"page": source.page, "boxes": [*map(list, source.boxes)]} if source.page else {}
    return {"start": source.start, "end": source.end, **on_page}


def _pair(pair: object) -> tuple[Any, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ConfigError(
            f"A job takes (key, prompt) pairs, as enumerate gives, not {pair!r:.100}."
        )
    return pair[0], pair[1]


def _plain_key(key: object) -> Key:
    if isinstance(key, str | Integral):
        return key if isinstance(key, str) else int(key)
    raise ConfigError(f"With a checkpoint, a key is a string or an integer, not {key!r:.100}.")
