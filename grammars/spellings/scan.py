"""The spellings in a prompt, each with the readings that its context leaves."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from typedraft.grammars.spellings import conventions
from typedraft.grammars.spellings.dates import find_dates
from typedraft.grammars.spellings.durations import find_durations
from typedraft.grammars.spellings.found import DECIMAL_COMMA, KINDS, Kind, Reading, Spelling
from typedraft.grammars.spellings.names import names_for
from typedraft.grammars.spellings.numbers import find_numbers, whole_part
from typedraft.grammars.spellings.times import find_times, join


class InContext(NamedTuple):
    spelling: Spelling
    readings: tuple[Reading, ...]
    is_whole: bool
    """Whether a reader takes it for one value: not for two, nor for part of a longer one."""
    is_fragment: bool
    """Whether no reader would take it for a value by itself, as the 42 of 42 706."""


class Scan(NamedTuple):
    spellings: list[InContext]
    plain_text: str
    """With the standard forms in place of the spellings."""


def scan(texts: Sequence[str], kinds: frozenset[Kind], locale: str | None) -> dict[str, Scan]:
    """By text. Each, a message for example, may show conventions of its own."""
    declared = (conventions.of_locale(locale), conventions.stated_in("\n".join(texts)))
    return {text: _scan(text, kinds, locale, declared) for text in texts}


@lru_cache(maxsize=128)  # a stream asks again, and so does each turn of a conversation
def _scan(
    text: str, kinds: frozenset[Kind], locale: str | None, declared: tuple[frozenset[str], ...]
) -> Scan:
    spellings = _find(text, kinds, locale)
    evidence = [*declared, conventions.shown_by(x for x in spellings if x.kind != "date-time")]
    # Writers who group digits by blanks have a decimal comma. To others, "2 100" is two numbers.
    groups_by_blanks = any(DECIMAL_COMMA in each for each in evidence)
    wanted = kinds | {"date", "time"} if "date-time" in kinds else kinds
    found: list[InContext] = []
    wholes: dict[int, InContext] = {}
    for each in sorted((x for x in spellings if x.kind in wanted), key=lambda x: x.start - x.end):
        is_whole = each.kind != "date-time" and not _is_doubtful(each, groups_by_blanks)
        around = wholes.get(each.start) or wholes.get(each.end - 1)
        is_part = around is not None and around.spelling[1:3] != each[1:3]
        # Before a price, a count is common: "2 100,50".
        is_fragment = is_part and around is not None and around.readings[0].forms[0].isdigit()
        readings = conventions.settled(each.readings, evidence)
        found.append(InContext(each, readings, is_whole and not is_part, is_fragment))
        if is_whole and not around:
            wholes |= dict.fromkeys(range(each.start, each.end), found[-1])
    return Scan(found, _in_standard_forms(text, wholes))


def _is_doubtful(spelling: Spelling, groups_by_blanks: bool) -> bool:
    """Whether it is as likely to be something else: two numbers, a code, a price, a unit."""
    written = spelling.texts[0]
    if spelling.kind == "number":
        digits = written.lstrip("-")
        is_code = digits.startswith("0") and digits[1:2].isdigit()
        return is_code or (" " in written and not groups_by_blanks)
    return spelling.kind == "duration" or (spelling.kind == "time" and _is_bare(spelling))


def _is_bare(time: Spelling) -> bool:
    return time.texts[-1].replace(".", "").isdigit()


def _in_standard_forms(text: str, wholes: dict[int, InContext]) -> str:
    pieces, at = [], 0
    for start in sorted(start for start, each in wholes.items() if start == each.spelling.start):
        pieces += [text[at:start], wholes[start].readings[0].forms[0]]
        at = wholes[start].spelling.end
    return "".join([*pieces, text[at:]])


def _find(text: str, kinds: frozenset[Kind], locale: str | None) -> list[Spelling]:
    names = names_for(locale)
    dates, times = [*find_dates(text, names)], [*find_times(text, names)]
    found = [*dates, *times]
    if "date-time" in kinds:
        found += join(text, dates, times)
    if "duration" in kinds:
        found += find_durations(text, names)
    if "number" in kinds:
        marked = [*dates, *(each for each in times if not _is_bare(each))]
        taken = {at for each in marked for at in range(each.start, each.end)}
        for number in find_numbers(text):
            if number.start in taken and number.end - 1 in taken:  # no sign of a decimal mark
                readings = tuple(each._replace(convention="") for each in number.readings)
                number = number._replace(readings=readings, stumps=())
            found += filter(None, (number, whole_part(number)))
    return found


def readings_of(written: str, evidence: Sequence[frozenset[str]]) -> list[tuple[str, ...]]:
    """The standard forms of each reading, if all of `written` spells one value."""
    return [
        reading.forms + reading.completed
        for each in _find(written, KINDS, None)
        if written in each.texts and not each.is_for_integers
        for readings in [conventions.settled(each.readings, evidence)]
        for reading in readings
        if reading.is_usual or each.kind == "number" or len(readings) == 1
    ]


def shown_in(text: str) -> frozenset[str]:
    """The conventions that its dates and numbers follow."""
    return conventions.shown_by(_find(text, frozenset({"number"}), None))
