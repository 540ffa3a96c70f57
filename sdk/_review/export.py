"""`typedraft export`: a job's table with the review's corrections, and a column `checked`."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from typedraft._jobs.checkpoint import Key, Row, file_digest
from typedraft._jobs.columns import CHECKED, FINGERPRINT, Fingerprint, Sheet
from typedraft._jobs.inputs import Input, Record
from typedraft._jobs.outputs import Csv, JsonLines, OutputFile, check_format
from typedraft._jobs.rows import source_as_json
from typedraft._jobs.workbook_output import Workbook
from typedraft._review.job_review import JobReview
from typedraft._review.row_work import RefusedError
from typedraft._tables.cells import Cell
from typedraft._tables.formula_guard import unguarded
from typedraft.decoding.errors import ConfigError
from typedraft.grammars.json_text import leaves


def export(review: JobReview, path: Path, notify: Callable[[str], object]) -> dict[str, Any]:
    check_format(path)
    if path.resolve() in (review.out.resolve(), review.store.labels_path.resolve()):
        raise ConfigError(f"{path} belongs to the job. Choose another --out.")
    with review.current():
        states = review.states()
        corrected = {key: _corrected(review, key, notify) for key in states}
        output = _output(review, path, {key: text for key, (_, text) in corrected.items()}, notify)
        if path.exists() and not review.store.has_exported(file_digest(path)):
            output.keep_a_copy("earlier", "is not as an export left it")
        elif not path.exists():
            path.touch(review.out.stat().st_mode & 0o666 | 0o600)
        output.write(
            row | {CHECKED: states[key] == "checked"} for key, (row, _) in corrected.items()
        )
        review.store.note_export(file_digest(path))
    named = {"checked": "checked", "set_aside": "aside", "unchecked": ""}
    return {name: [*states.values()].count(x) for name, x in named.items()} | {"out": str(path)}


def _corrected(review: JobReview, key: Key, notify: Callable[[str], object]) -> tuple[Row, str]:
    """With its text. Edits count before their row is accepted, if they leave it valid."""
    row, text = review.job.rows[key], review.job.text(key)
    if not (review.store.label(key, text) or review.store.state(key, text)):
        return row, text
    work = review.work_on(key)
    if not work.label and work.value == row.get("value", row.get("invalid")):
        return row, text
    try:
        work.state.questions.clear()
        label = work.label or work.as_label()
    except RefusedError:
        if work.state.earlier and text.strip():
            notify(
                f"The edits of row {key!r} are not finished, so it is written as it was extracted."
            )
        return row, text
    shown = work.review()
    confidence = {pointer: shown.confidence.get(pointer, 1.0) for pointer, _ in leaves(work.value)}
    sources = {pointer: source_as_json(place) for pointer, place in shown.sources.items()}
    kept = {name: x for name, x in row.items() if name not in ("error", "invalid")}
    return kept | {"value": work.value, "confidence": confidence, "sources": sources}, label["text"]


def _output(
    review: JobReview, path: Path, texts: dict[Key, str], notify: Callable[[str], object]
) -> OutputFile:
    if path.suffix.lower() not in (".csv", ".xlsx"):
        return JsonLines(path, notify, texts.get)
    records = {record.cells["key"].text: record for record in _written(review.out)}
    first, inputs, text_column = next(iter(records.values()), None), [], None
    about = [
        x for x in ("accepted", "model", "unread") if any(x in y for y in review.job.rows.values())
    ]
    if first and (fingerprint := Fingerprint.loads(first.text)):
        header, text_column = [*first.cells], fingerprint.text_column
        about = header[header.index("lowest_confidence") + 1 : header.index("sources")]
        inputs = [x for x in header[header.index("sources") + 1 :] if x != FINGERPRINT]
    sheet = Sheet(review.answer, inputs, text_column, [*about, CHECKED], is_first=False)

    def record_of(key: Key) -> Record:
        cells = found.cells if (found := records.get(str(key))) else {}
        return Record(key, texts[key], cells | {text_column or "": Cell.of(texts[key])}, "")

    kind = Csv if path.suffix.lower() == ".csv" else Workbook
    return kind(path, notify, sheet, lambda row: sheet.entries(row, record_of(row["key"])))


def _written(out: Path) -> list[Record]:
    """The job's own table is the only place that has the other columns of its input."""
    if out.suffix.lower() not in (".csv", ".xlsx"):
        return []

    def plain(cell: Cell) -> Cell:
        is_guarded = out.suffix.lower() == ".csv" and unguarded(cell.text) != cell.text
        return Cell.of(unguarded(cell.text)) if is_guarded else cell

    with contextlib.suppress(ConfigError):  # the earliest outputs have no such column
        records = [*Input([out], [FINGERPRINT]).records()]
        if all({"key", "lowest_confidence", "sources"} <= x.cells.keys() for x in records):
            return [x._replace(cells={k: plain(v) for k, v in x.cells.items()}) for x in records]
    return []
