"""What each keyword's value must be. One table serves all drafts, since schemas mix them."""

import math
from collections.abc import Callable, Iterator
from typing import Any

PATTERN_FLAGS = "x-pattern-flags"
"""Inline flags for the patterns beside it, such as a pydantic field's."""
CHECKED_AFTER = "x-checked-after"
"""Names rules that JSON Schema cannot say, and that a Python type enforces."""

TYPE_NAMES = ("object", "array", "string", "number", "integer", "boolean", "null")
SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", "dependencies")
SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
SCHEMA_VALUES = (
    *("not", "if", "then", "else", "contains", "propertyNames", "additionalItems"),
    *("additionalProperties", "unevaluatedItems", "unevaluatedProperties"),
)
COUNTS = tuple(
    f"{end}{what}"
    for what in ("Length", "Items", "Properties", "Contains")
    for end in ("min", "max")
)

Check = Callable[[Any], bool]


def _is(*kinds: type) -> Check:
    return lambda value: isinstance(value, kinds)


def _list_of(check: Check) -> Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _map_of(check: Check) -> Check:
    return lambda value: isinstance(value, dict) and all(map(check, value.values()))


def _either(*checks: Check) -> Check:
    return lambda value: any(check(value) for check in checks)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


_is_schema, _are_strings = _is(dict, bool), _list_of(_is(str))
_is_type_name: Check = TYPE_NAMES.__contains__
_KINDS: list[tuple[tuple[str, ...], str, Check]] = [
    (SCHEMA_VALUES, "a schema", _is_schema),
    (SCHEMA_LISTS, "a list of schemas", lambda value: bool(value) and _list_of(_is_schema)(value)),
    (SCHEMA_MAPS, "an object of schemas", _map_of(_is_schema)),
    (
        ("dependencies",),
        "an object of schemas or lists",
        _map_of(_either(_is_schema, _are_strings)),
    ),
    (("dependentRequired",), "an object of lists of keys", _map_of(_are_strings)),
    (("items",), "a schema", _either(_is_schema, _list_of(_is_schema))),
    (("type",), f"one of {', '.join(TYPE_NAMES)}", _either(_is_type_name, _list_of(_is_type_name))),
    (("required", CHECKED_AFTER), "a list of strings", _are_strings),
    (("enum",), "a list", _is(list)),
    (("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), "a number", _is_number),
    (("multipleOf",), "a number above 0", lambda value: _is_number(value) and value > 0),
    (COUNTS, "a count", lambda value: _is_number(value) and value >= 0 and value % 1 == 0),
    (("uniqueItems",), "true or false", _is(bool)),
    (("pattern", "format", PATTERN_FLAGS), "a string", _is(str)),
    (("$ref", "$dynamicRef", "$recursiveRef", "$id", "$anchor"), "a string", _is(str)),
]
KINDS = {keyword: (kind, check) for keywords, kind, check in _KINDS for keyword in keywords}


def malformed(schema: dict[str, Any]) -> dict[str, str]:
    """Each faulty keyword of this one level, with what its value should be."""
    return {
        keyword: KINDS[keyword][0]
        for keyword, value in schema.items()
        if keyword in KINDS and not KINDS[keyword][1](value)
    }


def subschemas(keywords: dict[str, Any]) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """Each with its path. The keywords must be well formed."""
    for keyword, value in keywords.items():
        if keyword in SCHEMA_MAPS:
            yield from (((keyword, key), inner) for key, inner in value.items())
        elif keyword in (*SCHEMA_LISTS, "items") and isinstance(value, list):
            yield from (((keyword, index), inner) for index, inner in enumerate(value))
        elif keyword in (*SCHEMA_VALUES, "items"):
            yield (keyword,), value


def levels(schema: Any) -> Iterator[dict[str, Any]]:
    """A schema and all those within it, its definitions too. No reference is followed."""
    if isinstance(schema, dict):
        yield schema
        named = [*schema.get("$defs", {}).values(), *schema.get("definitions", {}).values()]
        for inner in [*(inner for _, inner in subschemas(schema)), *named]:
            yield from levels(inner)
