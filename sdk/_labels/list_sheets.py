"""The sheets of an output's workbook that show a list of records, with a row for each item."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from typedraft._jobs.columns import ITEMS_KEY, record_lists, sheet_titles
from typedraft._jobs.inputs import Input
from typedraft._labels.cell_values import CellReader
from typedraft._schemas.parts import inside, required_of
from typedraft._tables.cells import Cell
from typedraft._tables.workbook import sheet_names
from typedraft.grammars.schema.document import Part, SchemaDocument

Item = Mapping[str, Cell]
_BLANK = Cell.of(None)


class ListSheets:
    def __init__(self, source: Input, document: SchemaDocument) -> None:
        self._document, self._members = document, record_lists(document)
        is_workbook = source.is_table and source.paths[0].suffix.lower() == ".xlsx"
        present = sheet_names(source.paths[0]) if is_workbook and self._members else []
        self.titles = (
            {
                name: title
                for name, title in sheet_titles(self._members).items()
                if title in present[1:]
            }
            if present[:1] == ["Results"] and source.sheet in (None, "Results")
            else {}
        )
        self._items: defaultdict[tuple[str, str], list[Item]] = defaultdict(list)
        for name, title in self.titles.items():
            key = ""
            for record in replace(source, sheet=title, columns=[ITEMS_KEY], key=None).records():
                key = record.text.strip() or key  # an added item belongs with the one above it
                if any(record.cells.get(x, _BLANK).text.strip() for x in self._members[name]):
                    self._items[name, key].append(record.cells)

    def cell(self, name: str, key: str) -> Cell | None:
        return Cell("", self._items[name, key.strip()]) if name in self.titles else None

    def value(self, name: str, items: Sequence[Item], reader: CellReader, part: Part) -> Any:
        record = inside(self._document, part, "items")
        required = required_of(self._document, record) if record else set()

        def read(item: Item) -> dict[str, Any]:
            cells = {k: (item.get(k, _BLANK), rule) for k, rule in self._members[name].items()}
            return {k: reader.value(*x) for k, x in cells.items() if x[0].text or k in required}

        return [*map(read, items)]

    def shows(self, name: str, items: Sequence[Item], reader: CellReader, value: Any) -> bool:
        records = value or []
        is_alike = isinstance(records, list) and all(isinstance(x, dict) for x in records)
        filled = (
            [x for x in records if any(v not in (None, "") for v in x.values())] if is_alike else []
        )
        return (
            is_alike
            and len(filled) == len(items)
            and all(
                reader.shows(item.get(key, _BLANK), part, record.get(key))
                for item, record in zip(items, filled, strict=True)
                for key, part in self._members[name].items()
            )
        )
