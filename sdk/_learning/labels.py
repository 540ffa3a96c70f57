"""Reads labelled rows from files. Whether they fit the schema is checked in rows.py."""

import contextlib
import datetime
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from typedraft._files.cells import Cell
from typedraft._files.header import matching
from typedraft._files.inputs import Input, Record
from typedraft._schemas.compiled import CompiledSchema
from typedraft.decoding.errors import ConfigError
from typedraft.grammars.schema.document import Document, Part
from typedraft.grammars.specs import JsonSchema


def read_labels(source: Input, answer: CompiledSchema) -> dict[str, Any]:
    """(text, value) pairs by their place. A row that cannot be read is an error in its stead."""
    assert isinstance(answer.spec, JsonSchema)
    document = Document(answer.spec.text)
    source = replace(source, columns=source.columns or ["text"]) if source.is_table else source
    rows: dict[str, Any] = {}
    for record in source.records():
        try:
            value = _in_columns(record, document) if source.is_table else _beside(record)
            rows[record.place] = record.text, value
        except ConfigError as error:
            rows[record.place] = error
    return rows


def _beside(record: Record) -> Any:
    """The label of a.pdf is a.pdf.json, or a.json."""
    if record.error:
        raise ConfigError(record.error)
    names = [Path(f"{record.place}.json"), Path(record.place).with_suffix(".json")]
    label = next(filter(Path.exists, names), names[-1])
    try:
        return json.loads(label.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{record.place} needs its value as JSON in {label.name}: {error}"
        ) from None


def _in_columns(record: Record, document: Document) -> Any:
    """A column for each field, as in an output that somebody has corrected, or one named value."""

    def cell(name: str) -> Cell | None:
        found = matching(header := [*record.cells], name)
        return record.cells[header[found[0]]] if found else None

    root, whole = document.root, cell("value")
    fields = root.schema.get("properties", {}) if isinstance(root.schema, dict) else {}
    cells = {name: found for name in fields if (found := cell(f"value.{name}"))}
    if (
        whole
        and not cells
        and (isinstance(whole.value, dict) or whole.text.startswith("{") or "value" not in fields)
    ):
        return _value(whole, document, root)
    cells = cells or {name: found for name in fields if (found := cell(name))}
    if not cells:
        raise ConfigError(f"{record.place} has no column named value, and none for a field.")
    required = root.schema.get("required", ())
    return {
        name: _value(found, document, document.child(root, "properties", name))
        for name, found in cells.items()
        if found.text.strip() or name in required
    }


def _value(cell: Cell, document: Document, part: Part) -> Any:
    """The first reading of a cell that the schema admits."""
    if isinstance(cell.value, dict | list):
        return cell.value
    text = re.sub(r"^'(?=[-=+@])", "", cell.text.strip())
    readings: list[Any] = [text] if text else [None, [], ""]
    if isinstance(cell.value, datetime.datetime):
        readings += [cell.value.isoformat(), cell.value.date().isoformat()]
    elif not isinstance(cell.value, str):
        readings.insert(bool(cell.number_format), cell.value)
    with contextlib.suppress(ValueError):
        readings.append(json.loads(text.lower() if text.isalpha() else text))
    readings.append([item.strip() for item in re.split(r"[;\n]", text) if item.strip()])
    parsed = [each for each in readings if isinstance(each, dict)]
    return next((each for each in readings if document.admits(part, each)), (parsed or readings)[0])
