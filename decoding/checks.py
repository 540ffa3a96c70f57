"""Checks on options, with messages that name the option."""

import difflib
import math
import sys
from collections.abc import Collection, Iterable
from numbers import Integral, Real

from typedraft.decoding.errors import ConfigError


def check_int(name: str, value: object, low: float = -math.inf, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < low:
        bound = f" of at least {low}" if low > -math.inf else ""
        raise ConfigError(f"{name} must be an integer{bound}, not {value!r}.")


def check_number(
    name: str,
    value: object,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    above_low: bool = False,
) -> None:
    if not isinstance(value, bool) and isinstance(value, Real):
        number = float(value) if abs(value) < sys.float_info.max else math.nan  # type: ignore[operator]
        if math.isfinite(number) and low <= number <= high and not (above_low and number == low):
            return
    bounds = f" {'above' if above_low else 'of at least'} {low:g}" if low > -math.inf else ""
    bounds += f" and at most {high:g}" if high < math.inf else ""
    raise ConfigError(f"{name} must be a finite number{bounds}, not {value!r}.")


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    if value not in (allowed := list(choices)):
        raise ConfigError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")


def check_names(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Known: {', '.join(sorted(known))}."
            raise ConfigError(f"Unknown {kind} {name!r}. {hint}")
