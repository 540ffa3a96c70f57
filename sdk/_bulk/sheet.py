"""The columns of an output that is for a person: CSV, or a workbook."""

import contextlib
import datetime
import json
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from typedraft._bulk.checkpoint import Row
from typedraft._extraction.findings import read_findings
from typedraft._files.cells import Cell
from typedraft._files.inputs import Record
from typedraft._requests.result import SURE
from typedraft._schemas.compiled import CompiledSchema
from typedraft._schemas.python_types import DECIMAL
from typedraft.grammars.json_text import pointer_step
from typedraft.grammars.schema.document import Document
from typedraft.grammars.specs import JsonSchema

FIRST_COLUMNS = ("key", "value", "error", "confidence")


class Entry(NamedTuple):
    cell: Cell
    is_unsure: bool = False


class Sheet:
    """First come the columns of release 9b4b6ae, which are all that its own jobs get."""

    def __init__(
        self, answer: CompiledSchema, inputs: Sequence[str], *, has_text: bool, is_released: bool
    ) -> None:
        """`has_text` if the text is none of the `inputs`, and so needs a column of its own."""
        text = answer.spec.text if isinstance(answer.spec, JsonSchema) else "{}"
        self._document, schema = Document(text), json.loads(text)
        members = schema.get("properties", {}) if isinstance(schema, dict) else {}
        self._fields = [*members]
        nested = members.items() if members else [("", schema)]
        self._readable = [name for name, rule in nested if _may_nest(rule, schema)]
        self._inputs, self._has_text, self._is_released = inputs, has_text, is_released
        self._has_sources = answer.has_verbatim
        self.header = [*FIRST_COLUMNS, *(f"value.{field}" for field in self._fields)]
        if not is_released:
            self.header += [f"readable.{name}".rstrip(".") for name in self._readable]
            self.header += [
                "lowest_confidence",
                *["sources"] * self._has_sources,
                *["text"] * has_text,
            ]
            self.header += [f"input.{name}" if name in self.header else name for name in inputs]

    def entries(self, row: Row, record: Record | None) -> list[Entry]:
        value, confidence = row.get("value"), row.get("confidence", {})
        members = value if isinstance(value, dict) else {}

        def is_unsure(name: str) -> bool:
            return bool(confidence.get(pointer_step(name) if name else "", 1) < SURE)

        entries = [Entry(_plain(row.get(name))) for name in FIRST_COLUMNS]
        rules = read_findings(self._document, value, {}).children if members else {}
        for name in self._fields:
            cell = _typed(members[name], rules[name].rules) if name in members else _plain(None)
            entries.append(Entry(cell, is_unsure(name)))
        if self._is_released:
            return entries
        for name in self._readable:
            entries.append(
                Entry(_plain(readable(members.get(name) if name else value)), is_unsure(name))
            )
        lowest = lowest_confidence(row)
        entries.append(Entry(_plain(lowest), lowest is not None and lowest < SURE))
        cells = [_plain(row.get("sources"))] * self._has_sources
        cells += [_plain(record and record.text)] * self._has_text
        cells += [
            record.cells.get(name, _plain(None)) if record else _plain(None)
            for name in self._inputs
        ]
        return [*entries, *map(Entry, cells)]


def lowest_confidence(row: Row) -> float | None:
    lowest: float | None = min(row.get("confidence", {}).values(), default=None)
    return lowest


def readable(value: Any) -> str:
    """Records get a line each, and other items a semicolon between them."""
    if isinstance(value, dict):
        return ", ".join(
            f"{key}: {text}" for key, item in value.items() if (text := readable(item))
        )
    if isinstance(value, list):
        is_flat = not any(isinstance(item, dict | list) for item in value)
        return ("; " if is_flat else "\n").join(map(readable, value))
    return _plain(value).text


def _may_nest(rule: Any, schema: Any) -> bool:
    text = json.dumps(rule)
    for name in re.findall(r'"\$ref": "#/\$defs/([^"]+)"', text):
        text += json.dumps(schema["$defs"].get(name))
    return bool(re.search(r'"(items|prefixItems|properties)": [\[{]|"(array|object)"', text))


def _plain(value: Any) -> Cell:
    if isinstance(value, str) or value is None:
        return Cell(value or "", value)
    return Cell(json.dumps(value, ensure_ascii=False), value)


def _typed(value: Any, rules: dict[str, Any]) -> Cell:
    """JSON has only strings for dates and for decimals."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            if rules.get("pattern") == DECIMAL:
                return Cell(value, Decimal(value))
            if rules.get("format") == "date":
                return Cell(value, datetime.date.fromisoformat(value), "yyyy-mm-dd")
            if "date-time" in (rules.get("format"), rules.get("$comment")):
                return Cell(value, datetime.datetime.fromisoformat(value), "yyyy-mm-dd hh:mm:ss")
    return _plain(value)
