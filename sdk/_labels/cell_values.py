"""From a cell of a table to the value that its author meant, under a field's schema."""

import ast
import contextlib
import datetime
import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

from typedraft._jobs.list_cells import read_back, readable
from typedraft._schemas.parts import branches, fields_of, inside
from typedraft._tables.cells import Cell
from typedraft._tables.formula_guard import unguarded
from typedraft.decoding.errors import ConfigError
from typedraft.grammars.schema.document import Part, SchemaDocument
from typedraft.grammars.spellings.scan import readings_of
from typedraft.grammars.verbatim import VERBATIM, Passage


class TwoReadingsError(ConfigError):
    def __init__(self, text: str, readings: list[str]) -> None:
        super().__init__(f"{text!r} may be {' or '.join(readings)}. Write it so, or pass --locale.")
        self.readings = readings


@dataclass(frozen=True)
class CellReader:
    """Of the cells of one row."""

    document: SchemaDocument
    text: str
    """That the row labels."""
    evidence: tuple[frozenset[str], ...]
    """The conventions of the locale, and those that the table's cells show."""

    def value(self, cell: Cell, part: Part) -> Any:
        """The first reading that the schema admits. With none, the one for validation to name."""
        if isinstance(cell.value, dict | list):
            return cell.value
        if not isinstance(cell.value, str | None):
            return self._first_admitted(self._of_typed(cell, part), part)
        text = unguarded(cell.text).strip()
        is_container = inside(self.document, part, "items") or fields_of(self.document, part)
        if text.startswith(("[", "{")):
            parsed = _parsed(text)
            if is_container or (parsed is not None and self.document.admits(part, parsed)):
                return text if parsed is None else parsed
        if is_container and text and not self.document.admits(part, text):
            return None if text == "null" else read_back(text, self.document, part, self._scalar)
        return self._scalar(text, part)

    def shows(self, cell: Cell, part: Part, value: Any) -> bool:
        """Whether the cell is still `value`, if only as a spreadsheet has saved it."""
        text = unguarded(cell.text).strip().replace("\r\n", "\n")
        if text in (readable(value).strip().replace("\r\n", "\n"), json.dumps(value)):
            return True
        own, found = _number(value), _number(text if isinstance(cell.value, str) else cell.value)
        if own is not None and found is not None:  # 007 as 7, and a long number as 1.23457E+15
            is_short = "E+" in text or len(own.as_tuple().digits) > 15
            if own == found or (is_short and math.isclose(own, found, rel_tol=5e-3)):
                return True
        try:
            return bool(self.value(cell, part) == value)
        except ConfigError:  # a date in the order of the spreadsheet's locale
            return any(value in forms for forms in readings_of(text, ()))

    def _scalar(self, text: str, part: Part) -> Any:
        if not text:
            return self._first_admitted([None, [], ""], part)
        readings: list[Any] = [self._as_in_the_text(text, part)]
        with contextlib.suppress(ValueError):
            readings.append(json.loads(text.lower() if text.isalpha() else text))
        plain = self._first_admitted(readings, part)
        if self.document.admits(part, plain) and not re.fullmatch(r"-?\d+\.\d{3}", text):
            return plain
        if isinstance(plain, str) and self.document.admits(part, "some words"):
            return plain
        meant = [
            found
            for forms in readings_of(text, self.evidence)
            for found in [x for x in _as_values(forms) if self.document.admits(part, x)][:1]
        ]
        stays = self._is_copied(part) or _number(plain) in map(_number, meant)
        if stays and self.document.admits(part, plain):
            return plain
        if len(distinct := [*dict.fromkeys(meant)]) > 1:
            raise TwoReadingsError(text, [*map(str, distinct)])
        return distinct[0] if distinct else plain

    def _of_typed(self, cell: Cell, part: Part) -> list[Any]:
        """A cell's number counts, and not the rounded one that it shows, unless text is wanted."""
        value, shown = cell.value, self._as_in_the_text(cell.text.strip(), part)
        if isinstance(value, datetime.date | datetime.time):
            full = value.isoformat()
            forms = [full, full.removesuffix("T00:00:00"), full.removesuffix(":00"), full[:10]]
            return [shown, *forms]
        if isinstance(value, datetime.timedelta):
            return [shown, *(form for forms in readings_of(str(value), ()) for form in forms)]
        number = float(value) if isinstance(value, Decimal) else value
        is_rounded = _number(shown) not in (None, _number(value))
        if is_rounded or not cell.number_format:
            return [number, self._as_in_the_text(str(value), part)]
        return [shown, number]

    def _as_in_the_text(self, written: str, part: Part) -> str:
        """A spreadsheet makes 15.4 of 15.40, and 7 of 007, even where the text is to be copied."""
        number = _number(written)
        if number is None or not self._is_copied(part) or Passage(self.text).has(written):
            return written
        equal = {x for x in re.findall(r"\d+(?:\.\d+)?", self.text) if Decimal(x) == number}
        return equal.pop() if len(equal) == 1 else written

    def _is_copied(self, part: Part) -> bool:
        return any(x.schema.get("format") == VERBATIM for x in branches(self.document, part))

    def _first_admitted(self, readings: list[Any], part: Part) -> Any:
        return next((x for x in readings if self.document.admits(part, x)), readings[0])


def _parsed(text: str) -> Any:
    """JSON, or Python's own spelling, which pandas writes. None if it is neither."""
    with contextlib.suppress(ValueError):
        return json.loads(text)
    if re.search(r"['\"]\s+['\"]", text):  # NumPy's ['a' 'b'], whose strings Python would join
        return None
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(text)))
    return None


def _number(value: Any) -> Decimal | None:
    with contextlib.suppress(InvalidOperation):
        if not isinstance(value, bool) and (number := Decimal(str(value))).is_finite():
            return number
    return None


def _as_values(forms: Iterable[str]) -> Iterator[Any]:
    for form in forms:
        yield form  # a Decimal takes the string
        with contextlib.suppress(ValueError):
            yield json.loads(form)
