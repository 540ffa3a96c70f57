"""Finds the lengths of time in a text: 90 min, 1 hour and 30 minutes, 1h30, 1½ hours, 1:30:00."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import pairwise

import regex

from typedraft.grammars.spellings.found import Reading, Spelling
from typedraft.grammars.spellings.names import WORD, Names, key
from typedraft.grammars.spellings.numbers import FRACTION, fraction_of, in_ascii

SECONDS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}
LARGEST_FIRST = ("year", "month", *SECONDS)

_TERM = regex.compile(
    rf"(?<![\d.,/⁄])(?P<count>{FRACTION}|\d{{1,9}}(?:[.,]\d\d?)?)[\s-]?(?P<unit>{WORD})"
    r"(?:(?<=\dh)(?P<minutes>\d\d)(?![\d\p{L}]))?"
)
_GLUE = regex.compile(r"\.?,?\s?(?:\p{L}{1,3}\s)?")
_DESIGNATED = regex.compile(r"([0-9]+(?:\.[0-9]+)?)([A-Z])")
_STOPWATCH = regex.compile(r"(?<![\d:])(\d{1,3}):([0-5]\d):([0-5]\d)(?![\d:])")


def find_durations(text: str, names: Names) -> Iterator[Spelling]:
    for found in _STOPWATCH.finditer(text):
        counts = dict(zip(LARGEST_FIRST[-3:], map(Fraction, map(int, found.groups())), strict=True))
        yield from _spelling(text, *found.span(), counts)
    terms = [(x, names.units[key(x["unit"])]) for x in _TERM.finditer(text) if _is_term(x, names)]
    joined = {
        later.start()
        for (earlier, larger), (later, smaller) in pairwise(terms)
        if LARGEST_FIRST.index(larger) < LARGEST_FIRST.index(smaller)
        and _GLUE.fullmatch(text, earlier.end(), later.start())
    }
    for first, (opening, _) in enumerate(terms):
        counts = {}
        for term, unit in terms[first : first + len(LARGEST_FIRST)]:
            if counts and term.start() not in joined:
                break
            counts[unit] = _count(term) or Fraction()
            counts |= {"minute": Fraction(int(term["minutes"]))} if term["minutes"] else {}
            yield from _spelling(text, opening.start(), term.end(), counts)


def _is_term(found: regex.Match[str], names: Names) -> bool:
    return key(found["unit"]) in names.units and _count(found) is not None


def _count(term: regex.Match[str]) -> Fraction | None:
    count = term["count"]
    return fraction_of(count) if term["part"] else Fraction(in_ascii(count).replace(",", "."))


def length_of(form: str) -> tuple[Fraction, Fraction]:
    """The months and the seconds of a standard form."""
    calendar, _, clock = form.partition("T")
    lengths = ({"Y": 12, "M": 1}, {"W": 604_800, "D": 86_400}, {"H": 3600, "M": 60, "S": 1})
    months, days, seconds = (
        sum((Fraction(n) * own.get(unit, 0) for n, unit in _DESIGNATED.findall(part)), Fraction())
        for part, own in zip((calendar, calendar, clock), lengths, strict=True)
    )
    return months, days + seconds


def _spelling(text: str, start: int, end: int, counts: dict[str, Fraction]) -> Iterator[Spelling]:
    seconds = sum(counts.get(unit, 0) * length for unit, length in SECONDS.items())
    years, months = divmod(12 * counts.get("year", 0) + counts.get("month", 0), 12)
    if seconds % 1 or months % 1:  # a month has no fixed length
        return
    days, rest = divmod(int(seconds), SECONDS["day"])
    calendar = _designated({"Y": int(years), "M": int(months), "D": days})
    clock = _designated({"H": rest // 3600, "M": rest // 60 % 60, "S": rest % 60})
    form = f"P{calendar}T{clock}" if clock else f"P{calendar or '0D'}"
    yield Spelling(
        "duration", start, end, (text[start:end],), (Reading((form,)),), is_doubtful=True
    )


def _designated(counts: dict[str, int]) -> str:
    """RFC 3339 leaves out zeros only at the two ends."""
    used = [index for index, count in enumerate(counts.values()) if count]
    kept = [*counts.items()][used[0] : used[-1] + 1] if used else []
    return "".join(f"{count}{letter}" for letter, count in kept)
