"""The columns of an output that is for a person: CSV, or a workbook."""

import contextlib
import datetime
import json
import re
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from typedraft._calls.result import SURE
from typedraft._extraction.findings import read_findings
from typedraft._jobs.checkpoint import Row, digest
from typedraft._jobs.inputs import Record
from typedraft._jobs.list_cells import readable
from typedraft._schemas.compiled import CompiledSchema
from typedraft._schemas.parts import fields_of, inside
from typedraft._tables.cells import Cell
from typedraft.grammars.json_text import pointer_step
from typedraft.grammars.schema.decimals import is_decimal_text
from typedraft.grammars.schema.document import Part, SchemaDocument
from typedraft.grammars.specs import JsonSchema

FIRST_COLUMNS = ("key", "value", "error", "confidence")
FINGERPRINT, FINGERPRINT_VERSION = "fingerprint", 1
CHECKED = "checked"
"""In an export, whether a person has accepted the row."""
ITEMS_KEY = "row key"
"""On a list's own sheet, the column that says which row an item belongs to."""
TEXT_FORMAT = "@"
"""In a cell of this format, a spreadsheet leaves what is typed as it is."""


class Fingerprint(NamedTuple):
    """A row's last cell. Several columns show one value, and this tells which has been edited."""

    text_column: str
    values: dict[str, str]
    """The `mark_of` each field as it was extracted, or of the whole value under ""."""

    def dumps(self) -> str:
        return json.dumps({"version": FINGERPRINT_VERSION, **self._asdict()})

    @classmethod
    def loads(cls, text: str) -> "Fingerprint | None":
        with contextlib.suppress(ValueError):
            match json.loads(text):
                case {"version": 1, "text_column": str(column), "values": dict(values)}:
                    return cls(column, values)
        return None


class Entry(NamedTuple):
    cell: Cell
    is_unsure: bool = False


class Sheet:
    def __init__(
        self,
        answer: CompiledSchema,
        inputs: Sequence[str],
        text: str | None,
        about: Sequence[str],
        *,
        is_first: bool,
    ) -> None:
        """`text` is the one of the `inputs` that holds the text. With none, that gets a column.
        A job whose checkpoint `is_first`, of version 1, has only the first columns."""
        has_text = text is None
        spec = answer.spec.text if isinstance(answer.spec, JsonSchema) else "{}"
        self._document, schema = SchemaDocument(spec), json.loads(spec)
        members = schema.get("properties", {}) if isinstance(schema, dict) else {}
        self._fields = [*members]
        parts = fields_of(self._document, self._document.root) if members else {}
        self._texts = {name for name, x in parts.items() if self._document.admits(x, "15.40")}
        nested = members.items() if members else [("", schema)]
        self._readable = [name for name, rule in nested if _may_nest(rule, schema)]
        self._inputs, self._has_text, self._is_first = inputs, has_text, is_first
        self._about = [*about]
        self.newer = {FINGERPRINT, *about, *["sources"] * (not answer.has_verbatim)}
        """The columns that earlier releases did not write."""
        self.lists = {} if is_first else record_lists(self._document)
        self.header = [*FIRST_COLUMNS, *(f"value.{field}" for field in self._fields)]
        if not is_first:
            self.header += [f"readable.{name}".rstrip(".") for name in self._readable]
            self.header += [
                "lowest_confidence",
                *about,
                "sources",
                *["text"] * has_text,
            ]
            taken = {*self.header, FINGERPRINT}
            names = {name: f"input.{name}" if name in taken else name for name in inputs}
            self.header += [*names.values(), FINGERPRINT]
            self._text_column = names.get(text or "", "text")

    def entries(self, row: Row, record: Record | None) -> list[Entry]:
        value, confidence = row.get("value"), row.get("confidence", {})
        members = value if isinstance(value, dict) else {}

        def is_unsure(name: str) -> bool:
            return bool(confidence.get(pointer_step(name) if name else "", 1) < SURE)

        if "invalid" in row:  # beside the check that it failed, where nobody takes it for valid
            row = row | {"error": f"{row['error']} The answer was: {readable(row['invalid'])}"}
        entries = [Entry(_plain(row.get(name))) for name in FIRST_COLUMNS]
        rules = read_findings(self._document, value, {}).children if members else {}
        for name in self._fields:
            cell = _typed(members[name], rules[name].rules) if name in members else _plain(None)
            if isinstance(cell.value, str | None) and name in self._texts:
                cell = cell._replace(number_format=TEXT_FORMAT)
            entries.append(Entry(cell, is_unsure(name)))
        if self._is_first:
            return entries
        for name in self._readable:
            entries.append(
                Entry(_plain(readable(members.get(name) if name else value)), is_unsure(name))
            )
        lowest = lowest_confidence(row)
        entries.append(Entry(_plain(lowest), lowest is not None and lowest < SURE))
        told = row | {"unread": " ".join(row.get("unread", ())) or None}
        cells = [_plain(told.get(name)) for name in (*self._about, "sources")]
        cells += [_plain(record and record.text)] * self._has_text
        cells += [
            record.cells.get(name, _plain(None)) if record else _plain(None)
            for name in self._inputs
        ]
        shown = {name: members.get(name) for name in self._fields} or {"": value}
        marks = {name: mark_of(each) for name, each in shown.items()}
        cells.append(_plain(Fingerprint(self._text_column, marks).dumps()))
        return [*entries, *map(Entry, cells)]

    def item_entries(self, row: Row, name: str) -> Iterator[list[Entry]]:
        """The rows of one list's own sheet: the key, and each member of an item."""
        if not isinstance(row.get("value"), dict | list):
            return
        root, confidence = (
            read_findings(self._document, row["value"], {}),
            row.get("confidence", {}),
        )
        listed = root.children.get(name) if name else root
        for index, item in listed.children.items() if listed else ():
            entries = [Entry(_plain(row["key"]))]
            for key, part in self.lists[name].items():
                member = item.children.get(key)
                cell = _typed(member.value, member.rules) if member else _plain(None)
                if isinstance(cell.value, str | None) and self._document.admits(part, "15.40"):
                    cell = cell._replace(number_format=TEXT_FORMAT)
                pointer = "".join(map(pointer_step, [*filter(None, [name]), index, key]))
                entries.append(Entry(cell, confidence.get(pointer, 1) < SURE))
            yield entries


def record_lists(document: SchemaDocument) -> dict[str, dict[str, Part]]:
    """The members of each field that is a list of records, or under "", of a value that is one."""
    fields = fields_of(document, document.root) or {"": document.root}
    items = {name: inside(document, part, "items") for name, part in fields.items()}
    return {
        name: own for name, item in items.items() if item and (own := fields_of(document, item))
    }


def sheet_titles(lists: Collection[str]) -> dict[str, str]:
    """Within a workbook's rules. One that is taken gets a number."""
    titles, taken = {}, {"results", "history"}
    for number, name in enumerate(lists, 2):
        title = re.sub(r"[^\w -]", "_", name or "items")[:26]
        titles[name] = f"{title} ({number})" if title.casefold() in taken else title
        taken.add(title.casefold())
    return titles


def lowest_confidence(row: Row) -> float | None:
    lowest: float | None = min(row.get("confidence", {}).values(), default=None)
    return lowest


def mark_of(value: Any) -> str:
    return digest(value)[:8]


def _may_nest(rule: Any, schema: Any) -> bool:
    text = json.dumps(rule)
    for name in re.findall(r'"\$ref": "#/\$defs/([^"]+)"', text):
        text += json.dumps(schema["$defs"].get(name))
    return bool(re.search(r'"(items|prefixItems|properties)": [\[{]|"(array|object)"', text))


def _plain(value: Any) -> Cell:
    if isinstance(value, str) or value is None:
        return Cell(value or "", value, TEXT_FORMAT if value else "")
    return Cell(json.dumps(value, ensure_ascii=False), value)


def _typed(value: Any, rules: dict[str, Any]) -> Cell:
    """JSON has only strings for dates and for decimals."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            if is_decimal_text(rules):
                return Cell(value, Decimal(value))
            if rules.get("format") == "date":
                return Cell(value, datetime.date.fromisoformat(value), "yyyy-mm-dd")
            if "date-time" in (rules.get("format"), rules.get("$comment")):
                return Cell(value, datetime.datetime.fromisoformat(value), "yyyy-mm-dd hh:mm:ss")
    return _plain(value)
