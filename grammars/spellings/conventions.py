"""Settles a spelling that has two readings, such as 03/04/2026 or 1.234.

Only the caller's `locale` and the text's other values have a say. What they leave open is the
model's choice.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TypeAlias

from babel import Locale, UnknownLocaleError
from babel.numbers import get_decimal_symbol

from typedraft.decoding.errors import ConfigError
from typedraft.grammars.spellings.found import (
    DAY_FIRST,
    DECIMAL_COMMA,
    DECIMAL_POINT,
    MONTH_FIRST,
    Reading,
    Spelling,
    year_first,
)

Evidence: TypeAlias = tuple[frozenset[str], ...]
"""The conventions that each witness allows, the weightiest first."""


def checked_locale(name: object) -> str:
    """As Babel spells it, from de_DE, de-DE or de_DE.UTF-8."""
    try:
        if isinstance(name, str):
            return str(Locale.parse(name.replace("-", "_", 2).partition(".")[0]))
    except (UnknownLocaleError, ValueError):
        pass
    raise ConfigError(f'locale must name a locale, such as "de_DE" or "en_US", not {name!r:.60}.')


def evidence_of(locale: str | None, spellings: Sequence[Spelling]) -> Evidence:
    dates = (each for each in spellings if each.kind == "date")
    numbers = (x.digits or x for x in spellings if x.kind == "number" and _shows_its_mark(x))
    return _of_locale(locale), _followed_by_all(dates), _followed_by_all(numbers)


def settled(readings: tuple[Reading, ...], evidence: Evidence) -> tuple[Reading, ...]:
    """A witness that would leave no reading has no say."""
    for conventions in evidence:
        readings = tuple(each for each in readings if each.convention in conventions) or readings
    return readings


@lru_cache(maxsize=16)
def _of_locale(name: str | None) -> frozenset[str]:
    if name is None:
        return frozenset()
    locale = Locale.parse(name)
    first = re.search(r"([dMy])\1*(.)", locale.date_formats["short"].pattern)
    assert first
    orders = {"d": DAY_FIRST, "M": MONTH_FIRST, "y": year_first(first[2])}
    mark = DECIMAL_COMMA if get_decimal_symbol(locale) == "," else DECIMAL_POINT
    return frozenset({orders[first[1]], mark})


def _followed_by_all(spellings: Iterable[Spelling]) -> frozenset[str]:
    """None, if the values contradict each other."""
    possible = (frozenset(x.convention for x in each.readings) - {""} for each in spellings)
    shown = [*filter(None, possible)]
    return frozenset.intersection(*shown) if shown else frozenset()


def _shows_its_mark(number: Spelling) -> bool:
    """A clause, a version and a time are written like 3.2 too, and a short list like 1,2."""
    digits = (number.digits or number).texts[0]
    is_grouped = len(re.findall(r"\D", digits)) > 1
    return number.has_currency or is_grouped or bool(re.fullmatch(r"\d+,\d\d", digits))
