"""What every reader of a table gives."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias


class Cell(NamedTuple):
    text: str
    """As a person sees it."""
    value: Any
    number_format: str = ""
    """Of a workbook's number or date."""

    @classmethod
    def of(cls, value: Any) -> "Cell":
        if isinstance(value, dict | list):
            return cls(json.dumps(value, ensure_ascii=False, default=str), value)
        return cls("" if value is None else str(value), value)


class TableRow(NamedTuple):
    place: str
    """Such as "line 7"."""
    header: list[str]
    cells: list[Cell]


Rows: TypeAlias = Iterator[TableRow]
