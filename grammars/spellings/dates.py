"""Finds the dates in a text that have a day, a month and a year, in figures or in words."""

import contextlib
from collections.abc import Iterator
from datetime import date

import regex
from babel.dates import format_date

from typedraft.grammars.spellings.calendars import BUDDHIST_LEAD, foreign_years, is_thai
from typedraft.grammars.spellings.found import (
    DAY_FIRST,
    MONTH_FIRST,
    Reading,
    Spelling,
    year_first,
)
from typedraft.grammars.spellings.names import WORD, Names, key

FIRST_OF_LAST_CENTURY = 69
"""Of years with two digits, as POSIX has it. It only says which century is tried first."""
YEARS = range(1000, 2400)
STYLES = ("dd/MM/y", "MM/dd/y", "d/M/y", "M/d/y", "dd.MM.y", "dd-MM-y", "MM-dd-y", "y/MM/dd")
STYLES_IN_WORDS = ("MMMM d, y", "MMM d, y", "d MMMM y", "d MMM y")

_START = r"(?<!\d)(?<!\d[./-])(?<!\b[HRS])"  # a letter names a Japanese era
_END = r"(?!\d|[/:]\d\d(?!\d*:)|[.,]\d\d(?![\d:]))"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|er|e|[º°]|\.º)?"
_YEAR = r"(?:(?P<year>\d{4})|['’]?(?P<year>\d\d)(?![:\d]))"
_GAP = r"[\s,./-]{0,3}(?:(?:of|de|del|[คพ]\.ศ\.)\s|d[’'])?"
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
        rf"(?<!\p{{L}}){_MONTH} +{_DAY} \d\d:\d\d(?::\d\d)?(?: [AP]M)?(?: [-+\w]{{3,5}})? "
        r"(?P<year>\d{4})(?!\d)",
    )
]
_WORD_BEFORE = regex.compile(
    rf"(?r)(?:{WORD}[ -])?(?P<word>{WORD})\.?[,،]?\s(?:(?:den|the|le)\s)?$"
)
_AFTER = regex.compile(rf"(?P<mark>(?:\s[грdm])?\.)?(?:,?\s?(?P<word>{WORD}))?")


def find_dates(text: str, names: Names, locale: str | None) -> Iterator[Spelling]:
    calendar = _Calendar(text, locale)
    for found in _IN_FIGURES.finditer(text, overlapped=True):
        yield from _spelling(text, found, calendar.readings_of_figures(found), names)
    for pattern in _WITH_MARKERS:
        for found in pattern.finditer(text):
            readings = calendar.readings(found["year"], found["month"], found["day"])
            yield from _spelling(text, found, readings, names)
    for pattern in _IN_WORDS:
        for found in pattern.finditer(text, overlapped=True):
            readings = [
                reading
                for month, _ in names.months.get(key(found["month"]), [])
                for reading in calendar.readings(found["year"], month, found["day"])
            ]
            yield from _spelling(text, found, readings, names)


class _Calendar:
    """Reads years as one text counts them."""

    def __init__(self, text: str, locale: str | None) -> None:
        self._foreign, self._is_thai = foreign_years(text, locale), is_thai(text, locale)

    def readings_of_figures(self, found: regex.Match[str]) -> list[Reading]:
        first, sign, second, third = found.groups()
        if len(first) == 4:
            return self.readings(first, second, third) if len(third) <= 2 else []
        if sign == " " and len(third) != 4:  # any three small numbers
            return []
        readings = []
        if len(third) > 1:
            readings += self.readings(third, second, first, DAY_FIRST)
            # No locale puts the month first between dots.
            readings += self.readings(third, first, second, MONTH_FIRST, is_usual="." not in sign)
        if len(first) == 2 and len(third) <= 2:
            readings += self.readings(first, second, third, year_first(sign), is_usual=False)
        return readings

    def readings(
        self, year: str, month: str | int, day: str, convention: str = "", *, is_usual: bool = True
    ) -> list[Reading]:
        """None if there is no such day."""
        found = []
        for whole in self._years(year):
            with contextlib.suppress(ValueError):
                value = date(whole, int(month), int(day))
                variants = tuple(format_date(value, x, "en") for x in STYLES + STYLES_IN_WORDS)
                found.append(Reading((value.isoformat(),), convention, is_usual, variants))
        return found

    def _years(self, written: str) -> list[int]:
        """The likeliest comes first."""
        year = int(written)
        if year in self._foreign or len(written) == 4:
            whole = self._foreign.get(year, year)
            return [whole] if whole and whole in YEARS else []
        centuries = [1900, 2000] if year >= FIRST_OF_LAST_CENTURY else [2000, 1900]
        return [each + year for each in [2500 - BUDDHIST_LEAD] * self._is_thai + centuries]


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
