"""Finds the times of day in a text, and joins them to its dates."""

from collections.abc import Iterator, Sequence
from itertools import product

import regex

from typedraft.grammars.spellings.found import Reading, Spelling
from typedraft.grammars.spellings.names import Names, key

MOST_PAIRS = 32
"""Of a date and a time that stand apart. In a text with more, only neighbours are joined."""
LONGEST_GLUE = 12
"""Between neighbours, such as " at " or " о "."""

_CLOCK = regex.compile(
    r"(?<![\d:+])(?<!\d[.,/])(?P<hour>\d\d?)(?:"
    r"(?P<sign>[:.])(?P<minute>\d\d)(?:(?P=sign)(?P<second>\d\d)(?P<fraction>\.\d{1,6})?)?"
    r"|\s?(?P<sign>[hH]|Uhr)(?:\s?(?P<minute>\d\d))?(?!\p{L})"
    r"|\s?(?P<sign>[時时点시])(?:\s?(?P<minute>\d\d?)\s?[分분](?:\s?(?P<second>\d\d?)\s?[秒초])?)?"
    r")?(?!\d)"
)
_NAME = r"\p{L}[\p{L}\p{M}]*+(?:\.\s?\p{L}(?!\p{L}))?\.?"
_NAME_AFTER = regex.compile(rf"\s?(?P<name>{_NAME})")
_NAME_BEFORE = regex.compile(r"(?r)(?P<name>[午上下오][前後午전후]|ÖÖ|ÖS)\s?$")
_ZONE = regex.compile(
    r"\s?(?:(?P<utc>Z|UTC|GMT)(?![\p{L}+-])"
    r"|(?:UTC|GMT)(?P<sign>[+-])(?P<hours>\d\d?)(?::?(?P<minutes>\d\d))?"
    r"|(?P<sign>\+|(?<=:\d\d:\d\d\s?)-)(?P<hours>\d\d):?(?P<minutes>\d\d)(?![:\d])"
    r"|(?P<other>[A-Z]{1,3}[SDEA]?T)\b)"
)
_GERMAN_AM = regex.compile(r"am (?:\d|\p{Lu}\p{Ll})")
_SUFFIX = regex.compile(r"\s?(?:Uhr|uur|hrs|h|น\.|ч\.)(?!\p{L})")


def find_times(text: str, names: Names) -> Iterator[Spelling]:
    for clock in _CLOCK.finditer(text):
        hour, minute, second = (int(clock[part] or 0) for part in ("hour", "minute", "second"))
        half, start, end = _half_of_day(text, clock, names) if hour <= 12 else ("", *clock.span())
        if not (half or clock["sign"]) or hour > 23 or minute > 59 or second > 59:
            continue
        hour = hour % 12 + 12 * (half == "pm") if half else hour
        ends = [end]
        if not half and (suffix := _SUFFIX.match(text, end)):
            ends.append(suffix.end())
        elif text[end - 1] == ".":  # "3 pm." may end a sentence
            ends.append(end - 1)
        zone = _ZONE.match(text, ends[-1])
        ends += [zone.end()] if zone else []
        short = f"{hour:02}:{minute:02}"
        whole = f"{short}:{second:02}{clock['fraction'] or ''}"
        forms: tuple[str, ...] = (whole, short) if clock["second"] else (short, whole)
        if zone and (offset := _offset(zone)):
            forms = (whole + offset, *forms)
        variants = _in_twelve_hours(hour, minute) if half or clock["sign"] != ":" else ()
        reading = Reading(forms, variants=variants, completed=() if zone else (f"{whole}Z",))
        texts = tuple(text[start:last] for last in ends)
        stump = f"{int(clock['hour']):02}:{minute:02}"
        stumps = (stump, f"{stump}:{second:02}") if stump != short else ()
        yield Spelling("time", start, end, texts, (reading,), stumps)


def _half_of_day(text: str, clock: regex.Match[str], names: Names) -> tuple[str, int, int]:
    """With the start and the end of the clock and that name together."""
    start, end = clock.span()
    before, after = (
        _NAME_BEFORE.search(text, max(start - 4, 0), start),
        _NAME_AFTER.match(text, end),
    )
    for found in filter(None, (before, after)):
        if _GERMAN_AM.match(text, found.start("name")):
            continue
        name = key(found["name"])
        # A bare number stands before all kinds of words, and needs no other language loaded.
        half = name if name in ("am", "pm") else clock["sign"] and names.halves.get(name)
        if half:
            return half, min(start, found.start()), max(end, found.end())
    return "", start, end


def _offset(zone: regex.Match[str]) -> str:
    """Empty for a name such as CST, which several zones have."""
    if zone["sign"]:
        return f"{zone['sign']}{int(zone['hours']):02}:{int(zone['minutes'] or 0):02}"
    return "Z" if zone["utc"] else ""


def _in_twelve_hours(hour: int, minute: int) -> tuple[str, ...]:
    half, hour = ("AM", "PM")[hour >= 12], hour % 12 or 12
    clocks = (f"{hour}:{minute:02}", f"{hour:02}:{minute:02}")
    styles = product(clocks, ("", " "), (half, half.lower()))
    return tuple(map("".join, styles))


def join(text: str, dates: Sequence[Spelling], times: Sequence[Spelling]) -> Iterator[Spelling]:
    """Each date with a time beside it, or anywhere in a short text. With none, it is midnight."""
    covered = {at for each in dates for at in range(each.start, each.end)}
    times = [each for each in times if each.start not in covered]
    near = {edge: each for each in times for edge in (each.start, each.end)}
    for day in dates:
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
    [clock] = time.readings
    texts = [f"{day.texts[0]}{glue}{x}" for glue in (" ", ", ", "T") for x in time.texts]
    if is_beside and day.end <= time.start:
        glue = text[day.end : time.start]
        starts = (each[: each.index(day.texts[0])] for each in day.texts)
        texts += [f"{x}{day.texts[0]}{glue}{y}" for x in starts for y in time.texts]
    elif is_beside:
        texts.append(text[time.start : day.end])

    def at(day: Reading) -> Reading:
        [date] = day.forms
        clocks = (*time.texts, *clock.forms, *clock.variants[2::4])
        is_standard = time.texts[0] in clock.forms and not day.variants
        return day._replace(
            forms=tuple(f"{date}{glue}{form}" for glue in "T " for form in clock.forms),
            variants=() if is_standard else tuple(f"{date}{g}{x}" for g in "T " for x in clocks),
            completed=tuple(f"{date}T{form}" for form in clock.completed),
        )

    return Spelling("date-time", day.start, day.end, tuple(texts), tuple(map(at, day.readings)))
