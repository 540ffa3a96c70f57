"""`typedraft extract`: one value for each record of an input, in a job that can be resumed."""

import contextlib
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from typedraft._calls.options import Settings
from typedraft._calls.plan import Plan
from typedraft._calls.result import SURE
from typedraft._documents.document import Document
from typedraft._documents.read import unread_error
from typedraft._jobs.checkpoint import JobCheckpoint, Key, Row, digest
from typedraft._jobs.columns import Sheet, lowest_confidence
from typedraft._jobs.inputs import Input, Record
from typedraft._jobs.job import Job
from typedraft._jobs.outputs import Csv, JsonLines, OutputFile, check_format
from typedraft._jobs.rows import as_row, completed, open_checkpoint, plan_rows
from typedraft._jobs.spool import Spool
from typedraft._jobs.texts import Texts
from typedraft._jobs.workbook_output import MAX_ROWS, Workbook
from typedraft._stored import is_read_anew, stored_header
from typedraft._tables.header import matching
from typedraft.decoding.errors import ConfigError
from typedraft.engine.handle import Engine
from typedraft.grammars.specs import JsonSchema

NAMED_PARTS = 20
EMPTY, UNREADABLE = "The text is empty.", "UnreadableFile"
ADVICE = {
    "TruncatedError": "Give the cut rows more room: --retry-failed with a higher --max-tokens.",
    UNREADABLE: "Mend or replace the files that cannot be read, and run this again.",
    EMPTY: "Rows with no text need nothing more.",
}
RELEASED_ADVICE = {"TruncatedError": "Run the cut rows as a new job, with a higher --max-tokens."}


def checkpoint_of(out: Path) -> Path:
    return out.with_name(out.name + ".checkpoint")


class Extraction:
    """The checkpoint beside `out` is the record of the job."""

    def __init__(self, source: Input, out: Path, limit: int | None) -> None:
        """Reads the whole input, so that a fault in it is found before a model loads."""
        self._texts = Texts(out)
        self._source, self._out = replace(source, remember=self._texts.reading), out
        self._checkpoint = checkpoint_of(out)
        self._check_out()
        self._is_released = stored_header(self._checkpoint).get("version") == 1
        """Such a job goes on as it began: with `complete`, and with its columns."""
        self._limit, self._allows_unread = limit, False
        # The output shows the input of rows that an earlier run did beyond the limit too.
        records = islice(self._source.records(), None if self._checkpoint.exists() else limit)
        self._records = Spool(tqdm(records, desc="Reading", unit="row", delay=3, disable=None))
        if out.suffix.lower() == ".xlsx" and self._records.count > MAX_ROWS:
            raise ConfigError(f"A workbook holds {MAX_ROWS:,} rows. Write to .csv or .jsonl.")

    def close(self) -> None:
        self._records.close()
        self._texts.close()

    def run(
        self,
        engine: Engine,
        settings: Settings,
        schema: Any,
        *,
        retry_failed: bool,
        on_rows: Callable[[Iterable[tuple[Row, str]]], object] | None = None,
        **accepting: Any,
    ) -> dict[str, Any]:
        """`on_rows` gets all rows at the end, with their texts. `accepting` has the options of a
        `Job`."""
        if self._is_released and any(accepting.values()):
            raise ConfigError(f"{self._checkpoint} is of a job with no precision and one model.")
        job = None if self._is_released else Job(engine, settings, schema, **accepting)
        plan = job.plan if job else plan_rows(engine, settings, schema)
        output, version = self._output(plan, job), 1 if self._is_released else 2
        self._allows_unread = settings.allow_unread
        if self._out.exists() and not self._checkpoint.exists():  # it holds the same values
            self._checkpoint.touch(self._out.stat().st_mode & 0o666 | 0o600)
        options: dict[str, Any] = {"retrying": retry_failed, "more": job and job.header}
        with open_checkpoint(plan, self._checkpoint, version, **options) as checkpoint:
            outdated = self._check_rows(checkpoint, output)
            if plan.answer and isinstance(plan.answer.spec, JsonSchema):
                self._texts.keep(self._records, plan.answer.spec.text, settings.locale)
            output.rewrite(checkpoint)
            if checkpoint.forget(
                lambda x: x["key"] in outdated or self._runs_again(x, retry_failed)
            ):
                output.rewrite(checkpoint, keep_edits=False)
            before = sum(1 for _ in checkpoint.rows())
            try:
                self._run_rows(plan, job, checkpoint, output, before)
            except BaseException:
                with contextlib.suppress(OSError):  # the first fault is the one to report
                    output.rewrite(checkpoint)
                raise
            output.rewrite(checkpoint)
            if on_rows:
                on_rows(map(self._with_text, checkpoint.rows()))
            return self._summary(checkpoint.rows(), before, job)

    def _check_out(self) -> None:
        out = self._out
        check_format(out)
        if out.exists() and any(p.exists() and out.samefile(p) for p in self._source.paths):
            raise ConfigError("--out is the input file. Choose another name.")
        if out.exists() and out.stat().st_size and not self._checkpoint.exists():
            raise ConfigError(f"{out} exists, with no {self._checkpoint.name} to resume from.")

    def _check_rows(self, checkpoint: JobCheckpoint, output: OutputFile) -> set[Key]:
        """Refuses another input, before anything is written. Returns the documents that an earlier
        release read in another way, and that so run again."""
        outdated, lacks_rows = set[Key](), False
        for row in checkpoint.rows():
            if (record := self._records.get(row["key"])) is None:
                lacks_rows = True
            elif "error" not in row and digest(self._text_of(record)) != row["prompt"]:
                if self._source.is_table or not is_read_anew(Path(record.place), self._checkpoint):
                    raise checkpoint.changed(row["key"])
                outdated.add(row["key"])
        if outdated and self._out.exists():
            output.keep_a_copy(
                "earlier", f"has {len(outdated):,} documents that now read otherwise"
            )
        elif lacks_rows and isinstance(output, Workbook) and self._out.exists():
            output.keep_a_copy("earlier", "shows texts that the input no longer has")
        return outdated

    def _output(self, plan: Plan, job: Job | None) -> OutputFile:
        assert plan.answer
        source, suffix = self._source, self._out.suffix.lower()
        if suffix not in (".csv", ".xlsx"):
            return JsonLines(self._out, source.notify, self._shown_text)
        columns, text = [*self._records.columns], None
        if len(source.columns) == 1:
            text = next((columns[at] for at in matching(columns, source.columns[0])), None)
        about = [*(job.columns if job else ()), *["unread"] * (not source.is_table)]
        sheet = Sheet(plan.answer, columns, text, about, is_first=self._is_released)
        kind = Csv if suffix == ".csv" else Workbook
        return kind(
            self._out,
            source.notify,
            sheet,
            lambda row: sheet.entries(row, self._records.get(row["key"])),
        )

    def _shown_text(self, key: Key) -> str | None:
        record = None if self._is_released else self._records.get(key)
        return record.text if record else None

    def _text_of(self, record: Record) -> str:
        return record.text.replace("\r\n", "\n").strip() if self._is_released else record.text

    def _runs_again(self, row: Row, retry_failed: bool) -> bool:
        """A row that failed also does if its text has been mended."""
        record = self._records.get(row["key"]) if "error" in row else None
        if record is None:
            return False
        is_let_through = "unread" in row and not self._is_unread(record)
        return retry_failed or is_let_through or digest(self._text_of(record)) != row["prompt"]

    def _is_unread(self, record: Record) -> bool:
        return bool(record.document and record.document.unread) and not self._allows_unread

    def _run_rows(
        self,
        plan: Plan,
        job: Job | None,
        checkpoint: JobCheckpoint,
        output: OutputFile,
        before: int,
    ) -> None:
        total = min(self._records.count, self._limit or self._records.count)
        with (
            output.appending() as append,
            tqdm(total=total, initial=min(before, total), unit="row", disable=None) as bar,
        ):

            def show(row: Row) -> None:
                append(row)
                bar.update()

            texts = self._readable(checkpoint, show)
            is_json = bool(plan.answer and plan.answer.is_json)
            for key, result in (
                job.run(texts, checkpoint) if job else completed(plan, texts, checkpoint)
            ):
                show(as_row(key, result, is_json=is_json))

    def _readable(
        self, checkpoint: JobCheckpoint, show: Callable[[Row], None]
    ) -> Iterator[tuple[Key, str | Document]]:
        """For the others, a model would make a value up."""
        for record in islice(self._records, self._limit):
            text, document = self._text_of(record), record.document
            if text.strip() and not self._is_unread(record):
                yield record.key, text if self._is_released else document or Document(text)
            elif checkpoint.is_new(record.key, digest(text)):
                row: Row = {"key": record.key, "error": EMPTY}
                if record.error:
                    row["error"] = f"{UNREADABLE}: {record.error}"
                elif document and document.unread:
                    row |= {
                        "error": f"{UNREADABLE}: {unread_error(document)}",
                        "unread": document.unread,
                    }
                checkpoint.record(row | {"prompt": digest(text)})
                show(row)

    def _with_text(self, row: Row) -> tuple[Row, str]:
        record = self._records.get(row["key"])
        return row, self._text_of(record) if record else ""

    def _summary(self, rows: Iterable[Row], before: int, job: Job | None) -> dict[str, Any]:
        done, unsure, accepted, unread = 0, 0, 0, list[str]()
        causes, models = Counter[str](), Counter[str]()
        for row in rows:
            accepted += row.get("accepted", False)
            unread += [f"{row['key']}: {part}" for part in row.get("unread", ())]
            if "error" in row:
                causes[row["error"].partition(":")[0]] += 1
            else:
                done += 1
                unsure += (lowest_confidence(row) or 0) < SURE
                models.update([row["model"]] if "model" in row else [])
        about: dict[str, Any] = {"answered_by": dict(models)} if models else {}
        if job and job.threshold is not None:
            about |= {"threshold": job.threshold, "accepted": accepted, "held": done - accepted}
        if unread:
            more = [f"And {len(unread) - NAMED_PARTS:,} more."] * (len(unread) > NAMED_PARTS)
            about["unread"] = [*unread[:NAMED_PARTS], *more]
        retry = "Read the errors in the output. --retry-failed runs those rows again."
        advice = (ADVICE | RELEASED_ADVICE) if self._is_released else ADVICE
        steps = [*dict.fromkeys(advice.get(cause, retry) for cause in causes)]
        if unread and not self._allows_unread:
            steps.append("If the unread parts do not matter, add --allow-unread.")
        if about.get("held", unsure):
            steps.append(f"Check the unsure rows: typedraft review {shlex.quote(str(self._out))}")
        return {
            "rows": done + causes.total(),
            "done": done,
            "failed": causes.total(),
            "failed_by_cause": dict(causes.most_common()),
            "unsure": unsure,
            **about,
            "done_before": before,
            "out": str(self._out),
            "next": steps,
        }
