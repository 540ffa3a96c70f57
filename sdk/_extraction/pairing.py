"""Compares a value with its label. Case, outer blanks and the order of a list do not count."""

import json
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from typedraft.grammars.json_text import pointer_step

_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")


def is_same(one: Any, other: Any) -> bool:
    """A Decimal may be written as a number or as a string."""
    a, b = (x.strip().casefold() if isinstance(x, str) else json.dumps(x) for x in (one, other))
    return a == b or bool(
        _NUMBER.fullmatch(a) and _NUMBER.fullmatch(b) and Decimal(a) == Decimal(b)
    )


def matches(given: Any, wanted: Any) -> Iterator[tuple[str, str]]:
    """The pointers of each right value in the two. It is right only in its own record."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        steps: dict[Any, Any] = {key: key for key in given if key in wanted}
    elif isinstance(given, list) and isinstance(wanted, list):
        steps = paired(given, wanted)
    else:
        yield from [("", "")] * (given not in (None, "") and is_same(given, wanted))
        return
    for own, other in steps.items():
        for inner, theirs in matches(given[own], wanted[other]):
            yield pointer_step(own) + inner, pointer_step(other) + theirs


def counterpart(given: Any, wanted: Any, keys: Sequence[str]) -> list[Any]:
    """The label's value at that place of `given`, in the record that is paired with its own. Empty
    if that is null, and a KeyError if the place has no pair."""
    for key in keys:
        if isinstance(given, list) and isinstance(wanted, list):
            given, wanted = given[int(key)], wanted[paired(given, wanted)[int(key)]]
        elif isinstance(given, dict) and isinstance(wanted, dict):
            given, wanted = given[key], wanted.get(key)
        else:
            raise KeyError(key)
    return [wanted] * (wanted is not None)


def paired(given: Sequence[Any], wanted: Sequence[Any]) -> dict[int, int]:
    """From an item's index to its label's. The most alike are paired first."""
    shared = {
        (own, other): sum(1 for _ in matches(item, label))
        for own, item in enumerate(given)
        for other, label in enumerate(wanted)
    }
    pairs: dict[int, int] = {}
    for own, other in sorted(filter(shared.__getitem__, shared), key=lambda pair: -shared[pair]):
        if own not in pairs and other not in pairs.values():
            pairs[own] = other
    return pairs
