"""Finds the dates in a text that have a day, a month and a year, in figures or in words."""

import contextlib
from collections.abc import Iterator
from datetime import date

import regex
from babel.dates import format_date

from typedraft.grammars.spellings.found import (
    DAY_FIRST,
    MONTH_FIRST,
    YEAR_FIRST,
    Reading,
    Spelling,
)
from typedraft.grammars.spellings.names import WORD, Names, key

FIRST_OF_LAST_CENTURY = 69
"""Of years with two digits, as POSIX has it. No date depends on today's."""
YEARS = range(1000, 2400)
STYLES = ("dd/MM/y", "MM/dd/y", "d/M/y", "M/d/y", "dd.MM.y", "dd-MM-y", "MM-dd-y", "y/MM/dd")
STYLES_IN_WORDS = ("MMMM d, y", "MMM d, y", "d MMMM y", "d MMM y")

_START, _END = r"(?<!\d)(?<!\d[./-])", r"(?!\d|[/:]\d\d(?!\d*:)|[.,]\d\d(?![\d:]))"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|er|e|[º°]|\.º)?"
_YEAR = r"(?:(?P<year>\d{4})|['’]?(?P<year>\d\d)(?![:\d]))"
_GAP = r"[\s,./-]{0,3}(?:(?:of|de|del|ค\.ศ\.)\s|d[’'])?"
_MONTH = rf"(?P<month>{WORD}(?:\.{WORD})?[׳॰]?)"
_IN_FIGURES = regex.compile(
    rf"{_START}(\d{{4}}|\d\d?)\u200f?(?P<sign>[./-]| ?[./-] | )(\d\d?)\u200f?(?P=sign)"
    rf"(\d{{4}}|\d\d?){_END}"
)
_WITH_MARKERS = [
    regex.compile(r"(?P<year>\d{4}) ?[年년] ?(?P<month>\d\d?) ?[月월] ?(?P<day>\d\d?) ?[日일号]"),
    regex.compile(
        r"(?<!\d)(?P<day>\d\d?) (?:tháng|thg) (?P<month>\d\d?),?(?: năm)? (?P<year>\d{4})"
    ),
]
_IN_WORDS = [
    regex.compile(pattern, regex.IGNORECASE)
    for pattern in (
        rf"(?<!\d){_DAY}{_GAP}ב?{_MONTH}{_GAP}{_YEAR}(?!\d)",
        rf"(?<!\p{{L}}){_MONTH}{_GAP}{_DAY}(?!\d){_GAP}{_YEAR}(?!\d)",
        rf"(?<!\d)(?P<year>\d{{4}})(?: m)?{_GAP}{_MONTH}{_GAP}{_DAY}(?![\d:])",
    )
]
_WORD_BEFORE = regex.compile(
    rf"(?r)(?:{WORD}[ -])?(?P<word>{WORD})\.?[,،]?\s(?:(?:den|the|le)\s)?$"
)
_AFTER = regex.compile(rf"(?P<mark>(?:\s[грdm])?\.)?(?:,?\s?(?P<word>{WORD}))?")


def find_dates(text: str, names: Names) -> Iterator[Spelling]:
    for found in _IN_FIGURES.finditer(text, overlapped=True):
        yield from _spelling(text, found, _readings_of_figures(found), names)
    for pattern in _WITH_MARKERS:
        for found in pattern.finditer(text):
            readings = _reading(found["year"], found["month"], found["day"])
            yield from _spelling(text, found, readings, names)
    for pattern in _IN_WORDS:
        for found in pattern.finditer(text, overlapped=True):
            months = names.months.get(key(found["month"]), [])
            readings = [
                reading
                for month, language in months
                for reading in _reading(found["year"], month, found["day"], language)
            ]
            yield from _spelling(text, found, readings, names)


def _readings_of_figures(found: regex.Match[str]) -> list[Reading]:
    first, sign, second, third = found.groups()
    if len(first) == 4:
        return _reading(first, second, third) if len(third) <= 2 else []
    if sign == " " and len(third) != 4:  # any three small numbers
        return []
    readings = []
    if len(third) > 1:
        readings += _reading(third, second, first, DAY_FIRST)
        # No locale puts the month first between dots.
        readings += _reading(third, first, second, MONTH_FIRST, is_usual="." not in sign)
    if len(first) == 2 and len(third) <= 2:
        readings += _reading(first, second, third, YEAR_FIRST, is_usual=False)
    return readings


def _reading(
    year: str, month: str | int, day: str, convention: str = "", *, is_usual: bool = True
) -> list[Reading]:
    """None if there is no such day."""
    century = 0 if len(year) == 4 else 1900 if int(year) >= FIRST_OF_LAST_CENTURY else 2000
    with contextlib.suppress(ValueError):
        if (value := date(century + int(year), int(month), int(day))).year in YEARS:
            variants = (format_date(value, style, "en") for style in STYLES + STYLES_IN_WORDS)
            return [Reading((value.isoformat(),), convention, is_usual, tuple(variants))]
    return []


def _spelling(
    text: str, found: regex.Match[str], readings: list[Reading], names: Names
) -> Iterator[Spelling]:
    if not readings:
        return
    start, end = found.span()
    if found[0] == readings[0].forms[0]:  # nobody copies the standard form into another
        yield Spelling("date", start, end, (found[0],), (readings[0]._replace(variants=()),))
        return
    starts, ends = [start], [end]
    after = _AFTER.match(text, end)
    assert after
    ends += [after.end("mark")] if after["mark"] else []
    if any(char.isalpha() for char in found[0]):  # or the names need not be loaded
        before = _WORD_BEFORE.search(text, max(start - 30, 0), start)
        for at in {before.start(), before.start("word")} if before else ():
            is_weekday = before and key(text[at : before.end("word")]) in names.weekdays
            starts += [at] if is_weekday else []
        ends += [after.end()] if key(after["word"] or "") in names.weekdays else []
    texts = tuple(text[first:last] for first in starts for last in ends)
    yield Spelling("date", start, end, texts, tuple(readings))
