"""Finds the years that a text counts in another calendar than the Gregorian one."""

import regex
from babel import Locale
from babel.core import get_global

BUDDHIST_LEAD = 543
"""The Thai calendar has the Gregorian months, and a year that is so much higher."""
BUDDHIST_YEARS = range(2400, 2700)
HIJRI_YEARS = range(1200, 1600)
"""Of the lunar and the solar calendar. No library of ours converts their months."""

_YEAR = regex.compile(r"(?<!\d)\d{4}(?!\d)")
_THAI = regex.compile(r"\p{sc=Thai}|\d B\.?E\b|\bB\.?E\.? \d")
_ARABIC = regex.compile(r"\p{sc=Arabic}|\d ?[AS]\.?H\b|\b[AS]\.?H\.? \d|\bHijri\b")
_BEFORE_OUR_ERA = regex.compile(
    r"(?<!\d)(\d{1,4}) ?(?:B\.?C\.?(?:E\.?)?(?!\p{L})|v\. ?Chr|a\. ?C\.)"
)


def foreign_years(text: str, locale: str | None) -> dict[int, int | None]:
    """Each with its Gregorian year, or with None if a date in it cannot be converted."""
    years = {*map(int, _YEAR.findall(text))}
    found: dict[int, int | None] = dict.fromkeys(map(int, _BEFORE_OUR_ERA.findall(text)))
    if is_thai(text, locale):
        found |= {year: year - BUDDHIST_LEAD for year in years if year in BUDDHIST_YEARS}
    if _script_of(locale) == "Arab" or _ARABIC.search(text):
        found |= dict.fromkeys(year for year in years if year in HIJRI_YEARS)
    return found


def is_thai(text: str, locale: str | None) -> bool:
    return _script_of(locale) == "Thai" or bool(_THAI.search(text))


def _script_of(locale: str | None) -> str | None:
    likely = locale and get_global("likely_subtags").get(Locale.parse(locale).language)
    return likely.split("_")[1] if likely else None
