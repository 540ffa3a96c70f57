"""The one pipeline of extraction jobs: read, extract, accept or hold, escalate, and record."""

import contextlib
import os
from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from typedraft._calls.collect import collect
from typedraft._calls.options import Settings
from typedraft._calls.result import Result
from typedraft._documents.document import Document
from typedraft._extraction.extractor import Extractor
from typedraft._extraction.labelled import labelled
from typedraft._extraction.precision import Trial, row_confidence, threshold_for, trial_of
from typedraft._jobs.checkpoint import JobCheckpoint, digest, file_digest
from typedraft._jobs.rows import open_checkpoint, record_result, run_rows
from typedraft.decoding.checks import check_number
from typedraft.decoding.errors import ConfigError
from typedraft.engine.handle import Engine

DOUBTED = 0.5
"""With no `precision`, a row with a value below this confidence is escalated."""
ESCALATED_AT_ONCE = 32


class Job:
    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        schema: Any,
        *,
        precision: float | None = None,
        labels: Iterable[Any] | None = None,
        larger: Engine | None = None,
    ) -> None:
        self._settings, self._schema, self._larger = settings, schema, larger
        if larger and engine.with_adapter(settings.adapter).info.adapter_prompting:
            # A student has learnt from its examples already, so they are for the larger model.
            settings = replace(settings, prompting=replace(settings.prompting, examples=()))
        self.extractor = Extractor(engine, settings, schema)
        self.plan = replace(self.extractor.plan, settings=self._settings)
        self.header: dict[str, Any] = {"larger model": larger.info.identity} if larger else {}
        """What a checkpoint of this job has beside that of its plan."""
        self.columns = ["accepted"] * (precision is not None) + ["model"] * bool(larger)
        """What its rows have beside a value."""
        self.threshold = None
        if precision is not None:
            check_number("precision", precision, 0, 0.9999, above_low=True)
            self.threshold = threshold_for(self._trials([*(labels or ())]), precision)
            self.header["precision"] = precision
        elif labels:
            raise ConfigError("Labels only serve to reach a precision. Name one.")

    def run_with(
        self, pairs: Iterable[Any], path: str | os.PathLike[str] | None
    ) -> Generator[tuple[Any, Result[Any]], None, None]:
        with contextlib.ExitStack() as stack:
            opened = None if path is None else open_checkpoint(self.plan, path, 2, more=self.header)
            yield from self.run(pairs, opened and stack.enter_context(opened))

    def run(
        self, pairs: Iterable[Any], checkpoint: JobCheckpoint | None
    ) -> Generator[tuple[Any, Result[Any]], None, None]:
        """Each row is recorded before it is yielded, and only once its last model has answered."""
        waiting: list[tuple[Any, str, Result[Any]]] = []
        fault = None
        rows = run_rows(self.extractor.plan, pairs, checkpoint, self.extractor.samples, _mark_of)
        with contextlib.closing(rows):
            try:
                for key, mark, result in rows:
                    is_sure = not result.error and row_confidence(result) >= (
                        self.threshold or DOUBTED
                    )
                    result.accepted = None if self.threshold is None else is_sure
                    result.model = self.plan.engine.info.name if self._larger else None
                    if self._larger and not is_sure and _is_readable(result):
                        waiting.append((key, mark, result))
                    else:
                        yield record_result(self.plan, checkpoint, key, mark, result)
                    if len(waiting) >= ESCALATED_AT_ONCE:
                        yield from self._escalated(waiting, checkpoint)
            except ConfigError as error:  # of the input: the rows before it are finished first
                fault = error
        yield from self._escalated(waiting, checkpoint)
        if fault:
            raise fault

    def _escalated(
        self, waiting: list[tuple[Any, str, Result[Any]]], checkpoint: JobCheckpoint | None
    ) -> Generator[tuple[Any, Result[Any]], None, None]:
        """No precision is promised for these, so they are still held for review."""
        rows, waiting[:] = waiting[:], []
        if not rows:
            return
        second = self._second
        documents = ((n, result.document) for n, (_, _, result) in enumerate(rows))
        for n, _, result in run_rows(second.plan, documents, None, second.samples):
            key, mark, first = rows[n]
            result.accepted, result.model = first.accepted, second.plan.engine.info.name
            kept = first if result.error and not first.error else result
            yield record_result(self.plan, checkpoint, key, mark, kept)

    @cached_property
    def _second(self) -> Extractor:
        assert self._larger
        prompting, card = self._settings.prompting, self.extractor.reader.card
        if card and prompting.system is None:
            prompting = replace(prompting, system=card.system)
        settings = replace(self._settings, prompting=prompting, adapter=None)
        return Extractor(self._larger, settings, self._schema)

    def _trials(self, labels: Sequence[Any]) -> Sequence[Trial]:
        plan, card = self.extractor.plan, self.extractor.reader.card
        assert plan.answer
        if not labels:
            if card and card.trials and not plan.settings.prompting.examples:
                return card.trials
            raise ConfigError(
                "A precision needs labelled rows that the model has not learnt from. "
                "Pass them as labels (--labels FILE)."
            )
        rows = [labelled(f"Label {n}", row, plan.answer) for n, row in enumerate(labels, 1)]
        rows = [*{x.text: x for x in rows if not self.extractor.reader.has_seen(x.text)}.values()]
        results = collect(plan, [row.text for row in rows], self.extractor.samples)
        assert isinstance(results, list)
        return [trial_of(result, row.answer) for result, row in zip(results, rows, strict=True)]


def _mark_of(given: Any) -> str:
    """That of a file comes from its bytes, so that a resume need not read it."""
    if isinstance(given, os.PathLike):
        with contextlib.suppress(OSError):
            return file_digest(Path(given).expanduser())
    return digest(given.text if isinstance(given, Document) else given)


def _is_readable(result: Result[Any]) -> bool:
    return result.document is not None and not isinstance(result.error, ConfigError)
