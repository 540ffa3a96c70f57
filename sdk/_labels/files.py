"""Reads labelled rows from files. Whether they fit the schema is checked in checking.py."""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from typedraft._documents.read import unread_error
from typedraft._jobs.columns import CHECKED, FINGERPRINT, FIRST_COLUMNS, Fingerprint, mark_of
from typedraft._jobs.inputs import STANDARD_INPUT, Input, Record
from typedraft._jobs.list_cells import readable
from typedraft._jobs.workbook_output import CUT
from typedraft._labels.cell_values import CellReader
from typedraft._labels.list_sheets import ListSheets
from typedraft._schemas.compiled import CompiledSchema
from typedraft._schemas.parts import fields_of, required_of
from typedraft._tables.cells import Cell
from typedraft._tables.formula_guard import unguarded
from typedraft._tables.header import NoColumnError
from typedraft.decoding.errors import ConfigError
from typedraft.grammars.schema.document import Part, SchemaDocument
from typedraft.grammars.specs import JsonSchema
from typedraft.grammars.spellings.scan import evidence_in

NAMED_ROWS = 5
_UNKNOWN: Any = object()


def read_labels(
    source: Input,
    answer: CompiledSchema,
    locale: str | None = None,
    other_columns: Sequence[str] = (),
) -> dict[str, Any]:
    """(text, value) pairs by their place. A row that cannot be read is an error in its stead.

    `other_columns` hold the text if `source` names none, and the file has none of its own.
    """
    assert isinstance(answer.spec, JsonSchema)
    sheets = ListSheets(source, document := SchemaDocument(answer.spec.text))
    source = replace(source, sheet="Results") if sheets.titles else source
    records = _with_texts(source, other_columns) if source.is_table else [*source.records()]
    table = _Table(document, records, sheets, locale)
    rows: dict[str, Any] = {}
    failed, unchecked = [], []
    for record in records:
        if source.is_table and (key := record.cells.get("key")) and key.text:
            record = record._replace(place=f"{record.place} (key {key.text:.60})")
        try:
            if not source.is_table:
                rows[record.place] = record.text, _beside(record)
            elif _is_unchecked(record):
                unchecked.append(record.place)
            elif table.has_failed(record):
                failed.append(record.place)
            else:
                rows[record.place] = table.labelled(record)
        except ConfigError as error:
            rows[record.place] = error
    if unchecked:
        source.notify(f"These rows are not checked, and are skipped: {_named(unchecked)}.")
    if failed:
        source.notify(f"These rows have an error and no value, and are skipped: {_named(failed)}.")
    if table.overruled:
        source.notify(
            "In these rows the column value disagrees with a field's own column, which is taken: "
            f"{_named(table.overruled)}."
        )
    if source.is_table and (lacking := table.fields_with_no_column()):
        source.notify(f"{source.paths[0]} has no column for {_named(lacking)}.")
    return rows


def _with_texts(source: Input, other_columns: Sequence[str]) -> list[Record]:
    if source.columns or source.paths[0] == STANDARD_INPUT:
        return [*replace(source, columns=source.columns or ["text"]).records()]
    quiet = replace(source, notify=lambda notice: None)
    with contextlib.suppress(ConfigError):  # an output of ours says which column has its text
        first = next(replace(quiet, columns=[FINGERPRINT]).records(), None)
        if first and (fingerprint := Fingerprint.loads(first.text)):
            return [*replace(source, columns=[fingerprint.text_column]).records()]
    try:
        return [*replace(source, columns=["text"]).records()]
    except NoColumnError as error:
        if not other_columns:
            raise ConfigError(f"{error} Name the text's column with --column.") from None
    return [*replace(quiet, columns=other_columns).records()]


def _beside(record: Record) -> Any:
    """The label of a.pdf is a.pdf.json, or a.json."""
    if record.error:
        raise ConfigError(record.error)
    if record.document and record.document.unread:
        raise unread_error(record.document)
    names = [Path(f"{record.place}.json"), Path(record.place).with_suffix(".json")]
    label = next(filter(Path.exists, names), names[-1])
    try:
        return json.loads(label.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{record.place} needs its value as JSON in {label.name}: {error}"
        ) from None


class _Table:
    """A value stands in the column `value`, or each field in its own. An output has it in both,
    and a list or a record in `readable` as well. Any of them may have been corrected."""

    def __init__(
        self,
        document: SchemaDocument,
        records: Sequence[Record],
        sheets: ListSheets,
        locale: str | None,
    ) -> None:
        self._document, self._records, self._sheets = document, records, sheets
        root = document.root
        has_fields = isinstance(root.schema, dict) and "properties" in root.schema
        self._fields = fields_of(document, root) if has_fields else {}
        self._required = required_of(document, root)
        own = (cell for x in records for name in self._fields or [""] if (cell := _own(x, name)))
        texts = "\n".join(cell.text for cell in own if isinstance(cell.value, str))
        self._evidence = evidence_in(texts, locale)
        self.overruled: list[str] = []

    def has_failed(self, record: Record) -> bool:
        error = _cell(record, "error")
        is_ours = _is_output(record) or "error" not in self._fields
        shown = (_cell(record, "value"), *(_own(record, name) for name in self._fields))
        readables = (cell for name, cell in record.cells.items() if name.startswith("readable"))
        has_value = any(cell and cell.text.strip() for cell in (*shown, *readables))
        return bool(is_ours and error and error.text.strip() and not has_value)

    def fields_with_no_column(self) -> list[str]:
        partial = [record for record in self._records if not self._whole(record)]
        return [x for x in self._fields if partial and not any(_own(r, x) for r in partial)]

    def labelled(self, record: Record) -> tuple[str, Any]:
        if record.text.endswith(CUT):
            raise ConfigError(f"{record.place}: its text was too long for a cell, and is cut.")
        text = unguarded(record.text) if _is_output(record) else record.text
        reader = CellReader(self._document, text, self._evidence)
        try:
            return text, self._value(record, reader)
        except ConfigError as error:
            raise ConfigError(f"{record.place}: {error}") from None

    def _whole(self, record: Record) -> Cell | None:
        cell = _cell(record, "value")
        if cell and "value" in self._fields and not _is_output(record):
            return cell if isinstance(cell.value, dict) or cell.text.startswith("{") else None
        return cell

    def _value(self, record: Record, reader: CellReader) -> Any:
        root, cell = self._document.root, self._whole(record)
        if not self._fields:
            if cell is None:
                raise ConfigError("it has no column named value.")
            return self._field(record, reader, "", root, _UNKNOWN)
        prefixed = any(_cell(record, f"value.{name}") for name in self._fields)
        if cell and not prefixed:
            return reader.value(cell, root)
        if not any(_own(record, name) for name in self._fields):
            raise ConfigError("it has no column named value, and none for a field.")
        whole = reader.value(cell, root) if cell and cell.text.strip() else _UNKNOWN
        if whole is not _UNKNOWN and not isinstance(whole, dict):
            raise ConfigError("its column value holds no JSON object.")
        value = {} if whole is _UNKNOWN else dict(whole)
        for name, part in self._fields.items():
            in_whole = whole if whole is _UNKNOWN else whole.get(name)
            found = self._field(record, reader, name, part, in_whole)
            if found is _UNKNOWN:
                continue
            is_blank = found in (None, [], "") and (name not in value or value[name] != found)
            if is_blank and name not in self._required:
                value.pop(name, None)
            else:
                value[name] = found
        return value

    def _field(
        self, record: Record, reader: CellReader, name: str, part: Part, in_whole: Any
    ) -> Any:
        """Of the columns that show it, the one that has been edited counts."""
        spelt_out = f"readable.{name}".rstrip(".")
        cells = {
            f"value.{name}".rstrip("."): _own(record, name),
            spelt_out: _cell(record, spelt_out),
        }
        shown = {column: cell for column, cell in cells.items() if cell}
        if in_whole is not _UNKNOWN:
            shown["value"] = Cell(json.dumps(in_whole), in_whole) if in_whole else Cell.of(in_whole)

        sheet, key = f"sheet {self._sheets.titles.get(name)}", _cell(record, "key")
        if key and (items := self._sheets.cell(name, key.text)):
            shown = {sheet: items} | shown

        def reading(column: str) -> Any:
            if column == sheet:
                return self._sheets.value(name, shown[sheet].value, reader, part)
            return in_whole if name and column == "value" else reader.value(shown[column], part)

        def is_showing(column: str, value: Any) -> bool:
            if column == sheet:
                return self._sheets.shows(name, shown[sheet].value, reader, value)
            is_json = name and column == "value"
            return in_whole == value if is_json else reader.shows(shown[column], part, value)

        def agreed(columns: Sequence[str]) -> Any:
            values = (reading(x) for x in sorted(columns, key=lambda x: x != "value"))
            return next((v for v in values if all(is_showing(x, v) for x in columns)), _UNKNOWN)

        def is_extracted(column: str) -> bool:
            with contextlib.suppress(ConfigError):
                return mark_of(reading(column)) == mark
            return False

        marks = Fingerprint.loads(cell.text) if (cell := _cell(record, FINGERPRINT)) else None
        mark, edited = marks and marks.values.get(name), [*shown]
        if unedited := next(filter(is_extracted, reversed(shown)), None):
            extracted = reading(unedited)
            if not (edited := [column for column in shown if not is_showing(column, extracted)]):
                return extracted
            if (
                edited == [spelt_out]
                and reader.value(Cell.of(readable(extracted)), part) != extracted
            ):
                raise ConfigError(f"{spelt_out} cannot be read back. Correct the JSON beside it.")
        if not shown or (value := agreed(edited)) is not _UNKNOWN:
            return value if shown else _UNKNOWN
        if (
            not mark
            and name
            and (value := agreed([x for x in edited if x != "value"])) is not _UNKNOWN
        ):
            self.overruled.append(record.place)
            return value
        raise ConfigError(f"its columns {' and '.join(edited)} disagree. Make them say the same.")


def _is_unchecked(record: Record) -> bool:
    """In an export of a review."""
    cell, is_ours = record.cells.get(CHECKED), {"key", "value"} <= record.cells.keys()
    return bool(is_ours and cell and cell.text.casefold() == "false")


def _is_output(record: Record) -> bool:
    return all(name in record.cells for name in FIRST_COLUMNS)


def _own(record: Record, field: str) -> Cell | None:
    if not field:
        return _cell(record, "value")
    return _cell(record, f"value.{field}") or (None if _is_output(record) else _cell(record, field))


def _cell(record: Record, column: str) -> Cell | None:
    """`Due Date` is the column of due_date."""

    def plain(name: str) -> str:
        return re.sub(r"[\s_-]", "", name).casefold()

    alike = (cell for name, cell in record.cells.items() if plain(name) == plain(column))
    return record.cells.get(column) or next(alike, None)


def _named(names: Sequence[str]) -> str:
    distinct = [*dict.fromkeys(names)]
    more = f", and {len(distinct) - NAMED_ROWS:,} more" * (len(distinct) > NAMED_ROWS)
    return "; ".join(distinct[:NAMED_ROWS]) + more
