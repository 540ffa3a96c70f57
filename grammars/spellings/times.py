"""Finds the times of day in a text, and joins them to its dates."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import NamedTuple

import regex

from typedraft.grammars.spellings.found import Reading, Spelling
from typedraft.grammars.spellings.names import HALVES, WORD, Names, key
from typedraft.grammars.spellings.zones import zone_at

MOST_PAIRS = 32
"""Of a date and a time that stand apart. In a text with more, only neighbours are joined."""
LONGEST_GLUE = 12
"""Between neighbours, such as " at " or " о "."""

_CLOCK = regex.compile(
    r"(?<![\d:+])(?<!\d[.,/])(?P<hour>\d\d?)(?:"
    r"(?P<sign>[:.])(?P<minute>\d\d)(?:(?P=sign)(?P<second>\d\d)(?P<fraction>\.\d{1,6})?)?"
    r"|\s?(?P<sign>[hH]|Uhr)(?:\s?(?P<minute>\d\d))?(?!\p{L})"
    r"|\s?(?P<sign>[時时点點시])(?![間间간])"
    r"(?:\s?(?P<half_past>[半반])|\s?(?P<minute>\d\d?)\s?[分분](?:\s?(?P<second>\d\d?)\s?[秒초])?)?"
    r")?(?!\d)"
)
_NAME = r"\p{L}[\p{L}\p{M}]*+(?:\.\s?\p{L}(?!\p{L}))?\.?"
_PERIODS_AFTER = [
    regex.compile(rf"\s?(?P<name>{name})")
    for name in (_NAME, *(rf"{WORD}+(?:[ ’'-]{WORD}+){{{more}}}" for more in (1, 2, 3)))
]
_PERIODS_BEFORE = [
    regex.compile(rf"(?r)(?P<name>{name})\s?") for name in (rf"{WORD}", r"\p{L}{2}", r"\p{Han}")
]
_GERMAN_AM = regex.compile(r"am (?:\d|\p{Lu}\p{Ll})")
_SUFFIX = regex.compile(r"\s?(?:Uhr|uur|hrs|h|o[’']clock|น\.|ч\.)(?!\p{L})")
_RANGE = regex.compile(rf"\s?[-–—~〜～至到]\s?|から|(?P<word>\s{WORD}\s)")


class _Clock(NamedTuple):
    found: regex.Match[str]
    start: int
    ends: list[int]
    """With and without what may follow it."""
    hours: tuple[int, ...] = ()
    """Of 24, if the text says which half of the day is meant."""

    @property
    def hour(self) -> int:
        return int(self.found["hour"])

    @property
    def minute(self) -> int:
        return 30 if self.found["half_past"] else int(self.found["minute"] or 0)


def find_times(text: str, names: Names) -> Iterator[Spelling]:
    clocks = [_with_period(text, found, names) for found in _CLOCK.finditer(text)]
    for at, (first, last) in enumerate(pairwise([*clocks])):
        glue = _RANGE.fullmatch(text[first.ends[0] : last.start])
        if glue and first.hours and not last.hours and last.found["sign"]:
            clocks[at + 1] = _in_range(last, first, 1, is_sure=not glue["word"])
        elif glue and last.hours and not first.hours:
            clocks[at] = _in_range(first, last, -1, is_sure=not glue["word"])
    for clock in clocks:
        is_valid = clock.hour < 24 and max(clock.minute, int(clock.found["second"] or 0)) < 60
        if is_valid and (clock.hours or clock.found["sign"]):
            yield _spelling(text, clock)


def _with_period(text: str, found: regex.Match[str], names: Names) -> _Clock:
    """With the words beside it that name a part of the day, such as pm or "in the evening"."""
    start, end = found.span()
    suffix = _SUFFIX.match(text, end)
    plain = _Clock(found, start, [suffix.end(), end] if suffix else [end])
    after = (pattern.match(text, plain.ends[0]) for pattern in _PERIODS_AFTER)
    before = (x.match(text, max(0, start - LONGEST_GLUE), start) for x in _PERIODS_BEFORE)
    for period in filter(None, (*after, *before)) if plain.hour <= 12 else ():
        name, is_before = key(period["name"]), period.start() < start
        if _GERMAN_AM.match(text, period.start("name")) or (is_before and name.isascii()):
            continue
        # A bare number stands before all kinds of words, and needs no other language loaded.
        if (middle := (names.periods if found["sign"] or suffix else HALVES).get(name)) is None:
            continue
        hour = min(
            _both_halves(plain.hour), key=lambda x: min((x - middle) % 24, (middle - x) % 24)
        )
        last = max(plain.ends[0], period.end())
        ends = [last, last - 1] if text[last - 1] == "." else [last]  # "3 pm." may end a sentence
        return _Clock(found, min(start, period.start()), ends, (hour,))
    return plain


def _in_range(clock: _Clock, other: _Clock, direction: int, *, is_sure: bool) -> _Clock:
    """In "2:30-4:30 pm", the pm is for both. After a word such as "and", it only may be."""

    def length(hour: int) -> int:
        return direction * (60 * (hour - other.hours[0]) + clock.minute - other.minute) % (24 * 60)

    hours = sorted(_both_halves(clock.hour), key=length)
    return clock._replace(hours=tuple(hours[: 1 if is_sure else 2])) if clock.hour <= 12 else clock


def _both_halves(hour: int) -> tuple[int, int]:
    return hour % 12, hour % 12 + 12


def _spelling(text: str, clock: _Clock) -> Spelling:
    found, minute, zone = clock.found, clock.minute, zone_at(text, clock.ends[0])
    seconds = f"{int(found['second'] or 0):02}{found['fraction'] or ''}"
    readings = []
    for hour, offset in product(clock.hours or [clock.hour], (zone and zone.offsets) or [""]):
        short = f"{hour:02}:{minute:02}"
        whole = f"{short}:{seconds}"
        forms = (whole, short) if found["second"] else (short, whole)
        variants = _in_twelve_hours(hour, minute) if clock.hours or found["sign"] != ":" else ()
        readings.append(
            Reading(
                (whole + offset, *forms) if offset else forms,
                variants=(*variants, short),
                completed=() if zone else (f"{whole}Z",),
            )
        )
    ends = [zone.end, *clock.ends] if zone and zone.offsets else clock.ends
    stump = f"{clock.hour:02}:{minute:02}"
    is_shifted = clock.hours and clock.hour not in clock.hours
    return Spelling(
        "time",
        clock.start,
        clock.ends[0] if clock.hours else found.end(),
        tuple(text[clock.start : end] for end in reversed(ends)),
        tuple(readings),
        (stump, f"{stump}:{seconds}") if is_shifted else (),
        is_doubtful=text[clock.start : ends[0]].replace(".", "").isdigit(),  # a price, or a count
    )


def _in_twelve_hours(hour: int, minute: int) -> tuple[str, ...]:
    half, hour = ("AM", "PM")[hour >= 12], hour % 12 or 12
    clocks = (f"{hour}:{minute:02}", f"{hour:02}:{minute:02}")
    styles = product(clocks, ("", " "), (half, half.lower()))
    return tuple(map("".join, styles))


def join(text: str, dates: Sequence[Spelling], times: Sequence[Spelling]) -> Iterator[Spelling]:
    """Each date with a time beside it, or anywhere in a short text. With none, it is midnight."""
    within = {at: day for day in dates for at in range(day.start, day.end)}
    # A log's stamp has its time before the year.
    stamps = {within[x.start]: x for x in times[::-1] if x.start in within and ":" in x.texts[0]}
    times = [each for each in times if each.start not in within]
    near = {edge: each for each in times for edge in (each.start, each.end)}
    for day in dates:
        if day in stamps:
            yield _joined(text, day, stamps[day], is_beside=False)._replace(texts=day.texts)
            continue
        edges = [
            *range(day.end, day.end + LONGEST_GLUE),
            *range(day.start - LONGEST_GLUE, day.start),
        ]
        beside = [near[edge] for edge in edges if edge in near and _adjoin(text, day, near[edge])]
        for time in times if len(dates) * len(times) <= MOST_PAIRS else beside:
            yield _joined(text, day, time, is_beside=time in beside)
        if not beside:
            midnights = (
                each._replace(
                    forms=(),
                    completed=(f"{each.forms[0]}T00:00:00", f"{each.forms[0]}T00:00:00Z"),
                )
                for each in day.readings
            )
            yield day._replace(kind="date-time", readings=tuple(midnights))


def _adjoin(text: str, day: Spelling, time: Spelling) -> bool:
    between = text[min(day.end, time.end) : max(day.start, time.start)]
    return not any(map(str.isdigit, between))


def _joined(text: str, day: Spelling, time: Spelling, *, is_beside: bool) -> Spelling:
    texts = [f"{day.texts[0]}{glue}{x}" for glue in (" ", ", ", "T") for x in time.texts]
    if is_beside and day.end <= time.start:
        glue = text[day.end : time.start]
        starts = (each[: each.index(day.texts[0])] for each in day.texts)
        texts += [f"{x}{day.texts[0]}{glue}{y}" for x in starts for y in time.texts]
    elif is_beside:
        texts.append(text[time.start : day.end])

    def at(day: Reading, clock: Reading) -> Reading:
        [date] = day.forms
        clocks = (*time.texts, *clock.forms, *clock.variants[2::4])
        is_standard = time.texts[0] in clock.forms and not day.variants
        return day._replace(
            forms=tuple(f"{date}{glue}{form}" for form in clock.forms for glue in "T "),
            variants=() if is_standard else tuple(f"{date}{g}{x}" for g in "T " for x in clocks),
            completed=tuple(f"{date}T{form}" for form in clock.completed),
        )

    readings = tuple(at(*pair) for pair in product(day.readings, time.readings))
    return Spelling("date-time", day.start, day.end, tuple(texts), readings)
