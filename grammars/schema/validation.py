"""Parses and validates output: jsonschema, with ECMA patterns, formats and exact multiples."""

import functools
import json
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from jsonschema import Draft7Validator, ValidationError, validators

from typedraft.grammars.pattern import parse_pattern
from typedraft.grammars.schema.formats import FORMATS

Errors = Iterator[ValidationError]


def exact(number: float) -> Fraction:
    """The number as it was written, not its nearest binary fraction."""
    return Fraction(repr(number))


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Errors:
    if isinstance(value, str) and not parse_pattern(pattern).matches(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _format(validator: Any, name: str, value: Any, schema: Any) -> Errors:
    checked = isinstance(value, str) and name in FORMATS
    if checked and not parse_pattern(FORMATS[name]).matches(value, whole=True):
        yield ValidationError(f"{value!r} is not a valid {name}")


def _multiple_of(validator: Any, factor: float, value: Any, schema: Any) -> Errors:
    if validator.is_type(value, "number") and exact(value) % exact(factor):
        yield ValidationError(f"{value!r} is not a multiple of {factor}")


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> Errors:
    for pattern, subschema in patterns.items():
        for key in value if isinstance(value, dict) else ():
            if parse_pattern(pattern).matches(key):
                yield from validator.descend(value[key], subschema, path=key, schema_path=pattern)


def _additional_properties(validator: Any, subschema: Any, value: Any, schema: Any) -> Errors:
    patterns = [*map(parse_pattern, schema.get("patternProperties", ()))]
    for key in value if isinstance(value, dict) else ():
        if key in schema.get("properties", ()) or any(p.matches(key) for p in patterns):
            continue
        if subschema is False:
            yield ValidationError(f"the key {key!r} is not allowed")
        else:
            yield from validator.descend(value[key], subschema, path=key)


@functools.cache
def strict_validator(draft: Any) -> Any:
    keywords = {
        "pattern": _pattern,
        "format": _format,
        "multipleOf": _multiple_of,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        # Gone from later drafts, but whoever writes it means it.
        "dependencies": Draft7Validator.VALIDATORS["dependencies"],
    }
    return validators.extend(draft, keywords)  # type: ignore[no-untyped-call]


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
