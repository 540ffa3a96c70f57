"""The offset from UTC that follows a time: +02:00, -0500, UTC +2, (GMT-05:00) or CEST."""

import zoneinfo
from collections import Counter, defaultdict
from datetime import datetime
from functools import cache
from typing import NamedTuple

import regex

SEASONS = (datetime(2025, 1, 15), datetime(2025, 7, 15))
"""The names of zones are those in use on these days."""

_HOURS = r"(?P<hours>0\d|1[0-4])"
_ZONE = regex.compile(
    r"\s?(?P<bracket>\()?(?:"
    r"(?:UTC|GMT) ?(?P<sign>[-+−]) ?(?P<hours>1[0-4]|0?\d)(?::?(?P<minutes>[034][05]))?"
    # Otherwise a dash after a time makes a range, as in 09:00-12:00.
    r"|(?P<sign>\+|(?:(?<=:\d\d:\d\d(?:\.\d+)?|T\d\d:\d\d|\s)|(?=.\d{4}))[-−])"
    rf"{_HOURS}(?::?(?P<minutes>[034][05]))?"
    r"|(?P<name>Z|UTC|[A-Z]{1,4}T|MSK|ME[SZ]Z?|[A-Z][a-z]+/[A-Z]\w+)"
    r")(?![\w:]|\.\d)(?(bracket)\))"
)


class Zone(NamedTuple):
    end: int
    offsets: list[str]
    """The likeliest first. A name such as CST has several, and one that we do not know has none."""


def zone_at(text: str, start: int) -> Zone | None:
    if not (found := _ZONE.match(text, start)):
        return None
    if found["name"]:
        return Zone(found.end(), _by_name().get(found["name"], []))
    sign = "+" if found["sign"] == "+" else "-"
    return Zone(found.end(), [f"{sign}{int(found['hours']):02}:{int(found['minutes'] or 0):02}"])


@cache
def _by_name() -> dict[str, list[str]]:
    uses: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for zone in map(zoneinfo.ZoneInfo, sorted(zoneinfo.available_timezones())):
        for day in (each.replace(tzinfo=zone) for each in SEASONS):
            uses[day.tzname() or ""][day.isoformat()[-len("+00:00") :]] += 1
    known = {name: [offset for offset, _ in own.most_common()] for name, own in uses.items()}
    return known | {name: ["Z"] for name in ("Z", "UTC", "GMT")}
