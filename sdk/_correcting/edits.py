"""What a person can do to a value, under its schema."""

import copy
from collections.abc import Iterator
from typing import Any

from typedraft._files.cells import Cell
from typedraft._learning.cell_values import CellReader
from typedraft._schemas.parts import branches, fields_of, inside, part_at, required_of
from typedraft.grammars.schema.document import Document, Part
from typedraft.grammars.spellings.scan import evidence_in

DEEPEST_BLANK = 8


class Editor:
    def __init__(self, schema: Document, locale: str | None) -> None:
        self._schema, self._locale = schema, locale

    def typed(self, value: Any, pointer: str, written: str, text: str) -> Any:
        """It is read as a cell of a table is, so dates and numbers may be spelled as in the
        text."""
        part = self.part_at(pointer)
        reader = CellReader(self._schema, text, evidence_in(text, self._locale))
        new = reader.value(Cell.of(written), part) if part else written
        outer, _, step = pointer.rpartition("/")
        record = self.part_at(outer) if pointer else None
        if record and not written.strip() and not (part and self._schema.admits(part, new)):
            is_needed = _key_of(step) in required_of(self._schema, record)
            if fields_of(self._schema, record) and not is_needed:
                return self.removed(self._with(value, pointer, None), pointer)
        return self._with(value, pointer, new)

    def added(self, value: Any, pointer: str) -> Any:
        """With a blank item at the end of that list."""
        item = self.part_at(f"{pointer}/0")
        return self._with(value, pointer, [*(value_at(value, pointer) or ()), self.blank(item)])

    def removed(self, value: Any, pointer: str) -> Any:
        outer, _, step = pointer.rpartition("/")
        holder = value_at(value := copy.deepcopy(value), outer)
        del holder[int(step) if isinstance(holder, list) else _key_of(step)]
        return value

    def blank(self, part: Part | None, depth: int = 0) -> Any:
        if part is None or depth > DEEPEST_BLANK or (depth and self._schema.admits(part, None)):
            return None
        if fields := fields_of(self._schema, part):
            needed = required_of(self._schema, part)
            return {k: self.blank(x, depth + 1) for k, x in fields.items() if k in needed}
        return [] if self.is_list(part) else None

    def with_all_fields(self, value: Any, part: Part | None) -> Any:
        """For showing, so that a member which was left out can be filled in."""
        if part and isinstance(value, list):
            return [self.with_all_fields(x, inside(self._schema, part, "items")) for x in value]
        if not (part and isinstance(value, dict)):
            return value
        fields = fields_of(self._schema, part)
        return {k: self.with_all_fields(value.get(k), fields.get(k)) for k in fields | value}

    def part_at(self, pointer: str) -> Part | None:
        return part_at(self._schema, pointer)

    def is_list(self, part: Part | None) -> bool:
        return bool(part and inside(self._schema, part, "items"))

    def options(self, part: Part | None) -> Iterator[Any]:
        for each in branches(self._schema, part) if part else ():
            yield from each.schema.get(
                "enum", [True, False] * (each.schema.get("type") == "boolean")
            )

    def _with(self, value: Any, pointer: str, new: Any) -> Any:
        if not pointer:
            return new
        outer, _, step = pointer.rpartition("/")
        holder = value_at(value := copy.deepcopy(value), outer)
        holder[int(step) if isinstance(holder, list) else _key_of(step)] = new
        return value


def value_at(value: Any, pointer: str) -> Any:
    """None for what is not there."""
    for key in _keys_of(pointer):
        if isinstance(value, list):
            value = dict(enumerate(value)).get(int(key) if key.isdecimal() else -1)
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value


def _keys_of(pointer: str) -> list[str]:
    return [*map(_key_of, pointer.split("/")[1:])]


def _key_of(step: str) -> str:
    return step.replace("~1", "/").replace("~0", "~")
