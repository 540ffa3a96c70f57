"""`LLM.map`: a lazy job over keyed prompts, which a checkpoint lets resume."""

import contextlib
import json
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import fields
from numbers import Integral
from typing import Any

from pydantic_core import to_jsonable_python

from typedraft._bulk.checkpoint import Checkpoint, Key, Row, digest
from typedraft._requests.attempts import Task
from typedraft._requests.dispatch import Call
from typedraft._requests.result import Result
from typedraft.decoding.errors import ConfigError, EngineClosedError
from typedraft.decoding.params import SamplingParams
from typedraft.grammars.specs import JsonSchema

NEUTRAL = {"priority", "timeout", "cache_salt", "prediction", "logprobs", "retries"}
"""Options that may change between the runs of one job."""


def run_bulk(
    task: Task, pairs: Any, path: str | os.PathLike[str] | None
) -> Generator[tuple[Any, Result[Any]], None, None]:
    with contextlib.nullcontext() if path is None else open_checkpoint(task, path) as checkpoint:
        yield from run_rows(
            task, pairs.items() if isinstance(pairs, Mapping) else pairs, checkpoint
        )


def open_checkpoint(task: Task, path: str | os.PathLike[str]) -> Checkpoint:
    """The digests cover only what the user chose, so that they outlive changes to typedraft."""
    settings, spec = task.settings, task.answer._source.spec if task.answer else None
    sampling = {
        field.name: value
        for field in fields(SamplingParams)
        if field.name not in NEUTRAL
        and (value := getattr(settings.params, field.name)) != field.default
    }
    instructions = [
        settings.system,
        to_jsonable_python(settings.examples or [], by_alias=True),
        settings.describe_schema,
        settings.raw,
        settings.reasoning_tokens,
        settings.chat_template_kwargs or {},
    ]
    job = {
        "model": task.engine.info.identity,
        "schema": digest(json.loads(spec.text) if isinstance(spec, JsonSchema) else repr(spec)),
        "instructions": digest(instructions),
        "sampling options": digest(sampling),
    }
    return Checkpoint(path, job)


def run_rows(
    task: Task, pairs: Iterable[Any], checkpoint: Checkpoint | None
) -> Generator[tuple[Any, Result[Any]], None, None]:
    running: dict[int, tuple[Any, str]] = {}
    fault: Exception | None = None

    def prompts() -> Iterator[Any]:
        nonlocal fault
        jobs = 0
        try:
            for key, prompt in map(_pair, pairs):
                mark = digest(prompt) if checkpoint else ""
                if checkpoint is None or checkpoint.is_new(_plain_key(key), mark):
                    running[jobs], jobs = (key, mark), jobs + 1
                    yield prompt
        except Exception as error:  # the rows in flight are finished and saved first
            fault = error

    with contextlib.closing(Call(task, prompts()).run()) as events:
        for job, result in events:
            assert isinstance(result, Result)
            if isinstance(result.error, EngineClosedError):  # no fault of the row's
                raise result.error
            key, mark = running.pop(job)
            if checkpoint:
                checkpoint.record({**as_row(task, _plain_key(key), result), "prompt": mark})
            yield key, result
    if fault:
        raise fault


def as_row(task: Task, key: Key, result: Result[Any]) -> Row:
    """The value is the JSON that the model wrote, which the schema's type can read back."""
    if result.error:
        return {"key": key, "error": f"{type(result.error).__name__}: {result.error}"}
    is_json = task.answer and isinstance(task.answer._source.spec, JsonSchema)
    return {
        "key": key,
        "value": json.loads(result._content) if is_json else result._content,
        "confidence": {field: round(chance, 4) for field, chance in result.confidence.items()},
    }


def _pair(pair: object) -> tuple[Any, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ConfigError(f"map takes (key, prompt) pairs, as enumerate gives, not {pair!r:.100}.")
    return pair[0], pair[1]


def _plain_key(key: object) -> Key:
    if isinstance(key, str | Integral):
        return key if isinstance(key, str) else int(key)
    raise ConfigError(f"With a checkpoint, a key is a string or an integer, not {key!r:.100}.")
