"""Parses and validates output: jsonschema, with ECMA patterns, formats and exact multiples."""

import functools
import json
import math
from collections.abc import Callable, Hashable, Iterator
from fractions import Fraction
from typing import Any

from jsonschema import (
    Draft7Validator,
    Draft201909Validator,
    Draft202012Validator,
    ValidationError,
    validators,
)

from typedraft.grammars import budget
from typedraft.grammars.pattern import parse_pattern
from typedraft.grammars.schema.format_checks import fits_format
from typedraft.grammars.schema.keywords import CHECKED_AFTER
from typedraft.grammars.verbatim import VERBATIM, is_verbatim

Errors = Iterator[ValidationError]


def identity(value: Any) -> Hashable:
    """Equal for values that JSON Schema holds equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(identity, value))
    return json.dumps(value).encode() if isinstance(value, bool) else value


def exact(number: float) -> Fraction:
    """The number as it was written, not its nearest binary fraction."""
    return Fraction(repr(number))


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Errors:
    if isinstance(value, str) and not parse_pattern(pattern).matches(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _format(validator: Any, name: str, value: Any, schema: Any) -> Errors:
    if isinstance(value, str) and name == VERBATIM and not is_verbatim(value):
        yield ValidationError(f"{value!r} does not stand in the text, as whole words")
    elif isinstance(value, str) and not fits_format(name, value):
        yield ValidationError(f"{value!r} is not a valid {name}")


def _multiple_of(validator: Any, factor: float, value: Any, schema: Any) -> Errors:
    if validator.is_type(value, "number") and exact(value) % exact(factor):
        yield ValidationError(f"{value!r} is not a multiple of {factor}")


def _enum(validator: Any, options: list[Any], value: Any, schema: Any) -> Errors:
    """The list's own search is fast, and only its notion of equality is too wide."""
    if value not in options or (
        not isinstance(value, str) and identity(value) not in map(identity, options)
    ):
        yield ValidationError(f"{value!r} is not one of {options!r:.500}")


def _unique_items(validator: Any, wanted: bool, value: Any, schema: Any) -> Errors:
    if wanted and isinstance(value, list) and len({*map(identity, value)}) < len(value):
        yield ValidationError(f"{value!r} has non-unique elements")


def _items(validator: Any, items: Any, value: Any, schema: Any) -> Errors:
    draft = Draft7Validator if isinstance(items, list) else Draft202012Validator
    yield from draft.VALIDATORS["items"](validator, items, value, schema)


def _additional_items(validator: Any, subschema: Any, value: Any, schema: Any) -> Errors:
    if isinstance(schema.get("items"), list):
        yield from Draft7Validator.VALIDATORS["additionalItems"](
            validator, subschema, value, schema
        )


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> Errors:
    for pattern, subschema in patterns.items():
        budget.check()
        for key in value if isinstance(value, dict) else ():
            if parse_pattern(pattern).matches(key):
                yield from validator.descend(value[key], subschema, path=key, schema_path=pattern)


def _additional_properties(validator: Any, subschema: Any, value: Any, schema: Any) -> Errors:
    patterns = [*map(parse_pattern, schema.get("patternProperties", ()))]
    for key in value if isinstance(value, dict) else ():
        budget.check()
        if key in schema.get("properties", ()) or any(p.matches(key) for p in patterns):
            continue
        if subschema is False:
            yield ValidationError(f"the key {key!r} is not allowed")
        else:
            yield from validator.descend(value[key], subschema, path=key)


def _bounded(keyword: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*arguments: Any) -> Any:
        budget.check()
        return keyword(*arguments)

    return checked


@functools.cache
def strict_validator(draft: Any, ignores_ref_siblings: bool) -> Any:
    """Knows the keywords of every draft: whoever writes one means it."""
    latest = Draft202012Validator if draft is Draft202012Validator else Draft201909Validator
    keywords = {
        **Draft7Validator.VALIDATORS,
        **Draft201909Validator.VALIDATORS,
        **Draft202012Validator.VALIDATORS,
        "unevaluatedItems": latest.VALIDATORS["unevaluatedItems"],
        "unevaluatedProperties": latest.VALIDATORS["unevaluatedProperties"],
        "pattern": _pattern,
        "format": _format,
        "multipleOf": _multiple_of,
        "enum": _enum,
        "uniqueItems": _unique_items,
        "items": _items,
        "additionalItems": _additional_items,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        CHECKED_AFTER: lambda *_: None,
    }

    def applicable(schema: Any) -> Any:
        alone = ignores_ref_siblings and "$ref" in schema
        return [("$ref", schema["$ref"])] if alone else schema.items()

    return validators.create(
        draft.META_SCHEMA,
        {name: _bounded(keyword) for name, keyword in keywords.items()},
        type_checker=draft.TYPE_CHECKER,
        id_of=draft.ID_OF,
        applicable_validators=applicable,
    )


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} appears twice")
        members[key] = value
    return members


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"the number {text} is too large")
    return number


DECODER = json.JSONDecoder(
    object_pairs_hook=_unique_keys, parse_float=_finite, parse_constant=_finite
)
"""Refuses what the default decoder would lose in silence: repeated keys, and overflow."""
