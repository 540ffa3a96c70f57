"""A `Decimal` in JSON Schema: a number, or the same digits as a string.

The model may write either. The caller gets the string, since most readers of JSON round a number to
a float.
"""

from dataclasses import replace
from typing import Any

from typedraft.grammars.schema.numbers import multiples_of_fraction, number_range
from typedraft.grammars.schema.shapes import Number, Shape, Text
from typedraft.grammars.spellings.slots import Decimality

DECIMAL = r"^-?(0|[1-9]\d*)(\.\d+)?$"
ANY_STRING = {"type": "string"}
_PYDANTICS = r"^(?!^[-+.]*$)[+-]?0*"
"""How the pattern begins in the versions of pydantic that write one."""


def is_decimal_text(schema: Any) -> bool:
    pattern = schema.get("pattern") if isinstance(schema, dict) else None
    return isinstance(pattern, str) and (pattern == DECIMAL or pattern.startswith(_PYDANTICS))


def decimality(branches: list[Any]) -> Decimality:
    """Of a union. Without a pattern, it is also how pydantic describes `float | str`."""
    match branches:
        case [{"type": "number"}, text] | [{"type": "number"}, text, {"type": "null"}]:
            return "yes" if is_decimal_text(text) else "maybe" if text == ANY_STRING else "no"
    return "no"


def decimal_shapes(number: Number, how: Decimality) -> list[Shape]:
    """In place of the shapes of the union's number and string."""
    assert number.slot
    bare = replace(number, slot=replace(number.slot, decimality=how))
    if how == "maybe":
        return [bare, Text(slot=bare.slot)]
    if number.multiple and number.integer:  # no regular language says that
        return [bare]
    like = [number_range(number.low, number.high, integer=number.integer)]
    like += [multiples_of_fraction(number.multiple)] if number.multiple else []
    return [bare, Text(tuple(like), slot=bare.slot)]
