"""`typedraft extract`: one value for each record of an input, in a job that can be resumed."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from typedraft._bulk.checkpoint import Checkpoint, Key, Row, digest
from typedraft._bulk.outputs import Csv, JsonLines, Output
from typedraft._bulk.rows import as_row, open_checkpoint, plan_rows, run_rows
from typedraft._bulk.sheet import Sheet, lowest_confidence
from typedraft._bulk.workbook_output import MAX_ROWS, Workbook
from typedraft._extraction.extractor import Extractor
from typedraft._files.header import matching
from typedraft._files.inputs import Input, Record
from typedraft._files.limits import library
from typedraft._files.spool import Spool
from typedraft._requests.options import Settings
from typedraft._requests.plan import Plan
from typedraft._requests.result import Source
from typedraft._review.page import SURE, Review, write_page
from typedraft._stored import is_read_anew, stored_header
from typedraft.decoding.errors import ConfigError
from typedraft.engine.handle import Engine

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
        self._source, self._out = source, out
        self._checkpoint = checkpoint_of(out)
        self._check_out()
        self._is_released = stored_header(self._checkpoint).get("version") == 1
        """Such a job goes on as it began: with `complete`, and with its columns."""
        self._limit = limit
        # The output shows the input of rows that an earlier run did beyond the limit too.
        records = islice(source.records(), None if self._checkpoint.exists() else limit)
        self._records = Spool(tqdm(records, desc="Reading", unit="row", delay=3))
        if out.suffix.lower() == ".xlsx" and self._records.count > MAX_ROWS:
            raise ConfigError(f"A workbook holds {MAX_ROWS:,} rows. Write to .csv or .jsonl.")

    def close(self) -> None:
        self._records.close()

    def run(
        self,
        engine: Engine,
        settings: Settings,
        schema: Any,
        *,
        retry_failed: bool,
        html: Path | None,
    ) -> dict[str, Any]:
        extractor = None if self._is_released else Extractor(engine, settings, schema)
        plan = extractor.plan if extractor else plan_rows(engine, settings, schema)
        output, version = self._output(plan), 1 if self._is_released else 2
        if self._out.exists() and not self._checkpoint.exists():  # it holds the same values
            self._checkpoint.touch(self._out.stat().st_mode & 0o666 | 0o600)
        with open_checkpoint(plan, self._checkpoint, version, retrying=retry_failed) as checkpoint:
            outdated = self._check_rows(checkpoint, output)
            output.rewrite(checkpoint)
            if checkpoint.forget(
                lambda x: x["key"] in outdated or self._runs_again(x, retry_failed)
            ):
                output.rewrite(checkpoint, keep_edits=False)
            before = sum(1 for _ in checkpoint.rows())
            try:
                self._run_rows(plan, extractor, checkpoint, output, before)
            except BaseException:
                with contextlib.suppress(OSError):  # the first fault is the one to report
                    output.rewrite(checkpoint)
                raise
            output.rewrite(checkpoint)
            if html:
                write_page(html, self._out.name, map(self._review, checkpoint.rows()))
            return self._summary(checkpoint.rows(), before, html)

    def _check_out(self) -> None:
        out = self._out
        if out.suffix.lower() not in (".jsonl", ".ndjson", ".csv", ".xlsx"):
            raise ConfigError(f"--out must end in .jsonl, .csv or .xlsx, and {out} does not.")
        if out.suffix.lower() == ".xlsx":
            library("openpyxl")
        if out.exists() and any(p.exists() and out.samefile(p) for p in self._source.paths):
            raise ConfigError("--out is the input file. Choose another name.")
        if out.exists() and out.stat().st_size and not self._checkpoint.exists():
            raise ConfigError(f"{out} exists, with no {self._checkpoint.name} to resume from.")

    def _check_rows(self, checkpoint: Checkpoint, output: Output) -> set[Key]:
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

    def _output(self, plan: Plan) -> Output:
        assert plan.answer
        source, suffix = self._source, self._out.suffix.lower()
        if suffix not in (".csv", ".xlsx"):
            return JsonLines(self._out, source.notify, self._shown_text)
        columns, text = [*self._records.columns], None
        if len(source.columns) == 1:
            text = next((columns[at] for at in matching(columns, source.columns[0])), None)
        sheet = Sheet(plan.answer, columns, text, is_first=self._is_released)
        kind = Csv if suffix == ".csv" else Workbook
        return kind(
            self._out,
            source.notify,
            sheet.header,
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
        return record is not None and (
            retry_failed or digest(self._text_of(record)) != row["prompt"]
        )

    def _run_rows(
        self,
        plan: Plan,
        extractor: Extractor | None,
        checkpoint: Checkpoint,
        output: Output,
        before: int,
    ) -> None:
        total = min(self._records.count, self._limit or self._records.count)
        with (
            output.appending() as append,
            tqdm(total=total, initial=min(before, total), unit="row") as bar,
        ):

            def show(row: Row) -> None:
                append(row)
                bar.update()

            texts = self._texts(checkpoint, show)
            for key, result in run_rows(
                plan, texts, checkpoint, extractor.samples if extractor else None
            ):
                show(as_row(plan, key, result))

    def _texts(
        self, checkpoint: Checkpoint, show: Callable[[Row], None]
    ) -> Iterator[tuple[Key, str]]:
        for record in islice(self._records, self._limit):
            if (text := self._text_of(record)).strip():
                yield record.key, text
            elif checkpoint.is_new(record.key, digest(text)):  # a model would make a value up
                error = f"{UNREADABLE}: {record.error}" if record.error else EMPTY
                checkpoint.record({"key": record.key, "error": error, "prompt": digest(text)})
                show({"key": record.key, "error": error})

    def _review(self, row: Row) -> Review:
        record = self._records.get(row["key"])
        sources = {pointer: Source(**place) for pointer, place in row.get("sources", {}).items()}
        text, confidence = self._text_of(record) if record else "", row.get("confidence", {})
        return Review(
            str(row["key"]), text, row.get("value"), confidence, sources, row.get("error")
        )

    def _summary(self, rows: Iterable[Row], before: int, html: Path | None) -> dict[str, Any]:
        done, unsure, causes = 0, 0, Counter[str]()
        for row in rows:
            if "error" in row:
                causes[row["error"].partition(":")[0]] += 1
            else:
                done += 1
                unsure += (lowest_confidence(row) or 0) < SURE
        retry = "Read the errors in the output. --retry-failed runs those rows again."
        advice = (ADVICE | RELEASED_ADVICE) if self._is_released else ADVICE
        steps = [*dict.fromkeys(advice.get(cause, retry) for cause in causes)]
        if unsure:
            where = f"in {html}" if html else "with --html FILE"
            steps.append(f"Check the rows with a confidence under {SURE}, {where}.")
        return {
            "rows": done + causes.total(),
            "done": done,
            "failed": causes.total(),
            "failed_by_cause": dict(causes.most_common()),
            "unsure": unsure,
            "done_before": before,
            "out": str(self._out),
            "next": steps,
        }
