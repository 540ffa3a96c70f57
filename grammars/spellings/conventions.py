"""Settles a spelling that has two readings, such as 03/04/2026 or 1.234."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from babel import Locale, UnknownLocaleError
from babel.numbers import get_decimal_symbol

from typedraft.decoding.errors import ConfigError
from typedraft.grammars.spellings.found import (
    DAY_FIRST,
    DECIMAL_COMMA,
    DECIMAL_POINT,
    MONTH_FIRST,
    YEAR_FIRST,
    Reading,
    Spelling,
)

RIVALS = ((DAY_FIRST, MONTH_FIRST, YEAR_FIRST), (DECIMAL_POINT, DECIMAL_COMMA))
MAJORITY = 2
"""A text follows a convention that it shows more than so many times as often as the rivals."""

_YEAR = r"(?:y{2,4}|a{2,4}|j{2,4})"
_STATEMENTS = {
    DAY_FIRST: rf"\bday[ -](?:\w+ )?(?:first|before)\b|\b(?:dd?|tt|jj)[./-]mm?[./-]{_YEAR}\b"
    r"|\bday[/ -]month[/ -]year\b",
    MONTH_FIRST: rf"\bmonth[ -](?:\w+ )?(?:first|before)\b|\bmm?[./-]dd?[./-]{_YEAR}\b"
    r"|\bmonth[/ -]day[/ -]year\b",
    YEAR_FIRST: r"\byy[./-]mm[./-]dd\b",
    DECIMAL_COMMA: r"\bdecimal commas?\b|\bcommas? (?:\w+ ){1,2}decimal",
    DECIMAL_POINT: r"\b(?:points?|dots?|periods?) (?:as|is|for) (?:\w+ )?decimal",
}
_NEGATION = re.compile(r"\b(?:not|never|no)\b[^.,;\n]*", re.IGNORECASE)


def checked_locale(name: object) -> str:
    """As Babel spells it, from de_DE, de-DE or de_DE.UTF-8."""
    try:
        if isinstance(name, str):
            return str(Locale.parse(name.replace("-", "_", 2).partition(".")[0]))
    except (UnknownLocaleError, ValueError):
        pass
    raise ConfigError(f'locale must name a locale, such as "de_DE" or "en_US", not {name!r:.60}.')


@lru_cache(maxsize=16)
def of_locale(name: str | None) -> frozenset[str]:
    if name is None:
        return frozenset()
    locale = Locale.parse(name)
    order = re.sub("[^dMy]", "", locale.date_formats["short"].pattern)
    orders = {"d": DAY_FIRST, "M": MONTH_FIRST, "y": YEAR_FIRST}
    mark = DECIMAL_COMMA if get_decimal_symbol(locale) == "," else DECIMAL_POINT
    return frozenset({orders[order[0]], mark})


def stated_in(text: str) -> frozenset[str]:
    """By words such as "day first" or "DD/MM/YYYY"."""
    affirmed = _NEGATION.sub("", text)
    said = (name for name, words in _STATEMENTS.items() if re.search(words, affirmed, re.I))
    return _prevailing(Counter(said))


def shown_by(spellings: Iterable[Spelling]) -> frozenset[str]:
    """By the spellings that have one reading, such as 25/04/2026 and 12,50."""
    votes: Counter[str] = Counter()
    for each in spellings:
        is_date = each.kind == "date"  # any date with a short year could have the year first
        readings = [x for x in each.readings if not is_date or x.convention != YEAR_FIRST]
        votes.update([readings[0].convention] if len(readings) == 1 else [])
    return _prevailing(votes)


def _prevailing(votes: Counter[str]) -> frozenset[str]:
    return frozenset(
        name
        for rivals in RIVALS
        for name in rivals
        if votes[name] > MAJORITY * sum(votes[other] for other in rivals if other != name)
    )


def settled(
    readings: tuple[Reading, ...], evidence: Iterable[frozenset[str]]
) -> tuple[Reading, ...]:
    """Those that are left by the first of `evidence` that has a say."""
    for conventions in evidence:
        if kept := tuple(each for each in readings if each.convention in conventions):
            return kept
    return readings
