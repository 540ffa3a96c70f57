"""The spellings in a text, each with the readings that its context leaves."""

from functools import lru_cache
from typing import NamedTuple

from typedraft.grammars.spellings.amounts import with_marks
from typedraft.grammars.spellings.conventions import Evidence, evidence_of, settled
from typedraft.grammars.spellings.dates import find_dates
from typedraft.grammars.spellings.durations import find_durations
from typedraft.grammars.spellings.found import DECIMAL_COMMA, KINDS, Kind, Reading, Spelling
from typedraft.grammars.spellings.names import names_for
from typedraft.grammars.spellings.numbers import find_fractions, find_numbers, whole_part
from typedraft.grammars.spellings.times import find_times, join


class InContext(NamedTuple):
    spelling: Spelling
    readings: tuple[Reading, ...]
    is_whole: bool
    """Whether a reader takes it for one value: not for two, nor for part of a longer one."""
    is_fragment: bool
    """Whether no reader would take it for a value by itself, as the 42 of 42 706."""


@lru_cache(maxsize=128)  # a stream asks again, and so does each turn of a conversation
def scan(text: str, kinds: frozenset[Kind], locale: str | None) -> list[InContext]:
    """Each text, a message for example, may show conventions of its own."""
    spellings = _find(text, kinds, locale)
    evidence = evidence_of(locale, spellings)
    # Writers who group digits by blanks have a decimal comma. To others, "2 100" is two numbers.
    groups_by_blanks = evidence[-1] == {DECIMAL_COMMA} or DECIMAL_COMMA in evidence[0]
    wanted = kinds | {"date", "time"} if "date-time" in kinds else kinds
    found: list[InContext] = []
    wholes: dict[int, InContext] = {}
    for each in sorted((x for x in spellings if x.kind in wanted), key=lambda x: x.start - x.end):
        is_whole = each.kind != "date-time" and not _is_doubtful(each, groups_by_blanks)
        around = wholes.get(each.start) or wholes.get(each.end - 1)
        is_part = around is not None and around.spelling[1:3] != each[1:3]
        # Before a price, a count is common: "2 100,50".
        is_fragment = is_part and around is not None and around.readings[0].forms[0].isdigit()
        readings = settled(each.readings, evidence)
        found.append(InContext(each, readings, is_whole and not is_part, is_fragment))
        if is_whole and not around:
            wholes |= dict.fromkeys(range(each.start, each.end), found[-1])
    return found


def _is_doubtful(spelling: Spelling, groups_by_blanks: bool) -> bool:
    """Whether it is as likely to be something else: two numbers, a code, a price, a unit."""
    if spelling.is_doubtful or spelling.kind != "number":
        return spelling.is_doubtful
    digits = (spelling.digits or spelling).texts[0]
    is_code = digits.startswith("0") and digits[1:2].isdigit()
    return is_code or (" " in digits and "/" not in digits and not groups_by_blanks)


def _find(text: str, kinds: frozenset[Kind], locale: str | None) -> list[Spelling]:
    names = names_for(locale)
    dates, times = [*find_dates(text, names, locale)], [*find_times(text, names)]
    found = [*dates, *times]
    if "date-time" in kinds:
        found += join(text, dates, times)
    if "duration" in kinds:
        found += find_durations(text, names)
    if "number" in kinds:
        marked = [*dates, *(each for each in times if not each.is_doubtful)]
        taken = {at for each in marked for at in range(each.start, each.end)}
        for number in (*find_numbers(text), *find_fractions(text)):
            if number.start in taken and number.end - 1 in taken:  # no sign of a decimal mark
                readings = tuple(each._replace(convention="") for each in number.readings)
                found.append(number._replace(readings=readings, stumps=()))
            else:
                found += filter(None, (*with_marks(text, number, names), whole_part(number)))
    return found


def readings_of(written: str, evidence: Evidence) -> list[tuple[str, ...]]:
    """The standard forms of each usual reading, if all of `written` spells one value. With no model
    to ask, a year of two digits is in its likelier century."""
    found: dict[object, tuple[str, ...]] = {}
    for each in _find(written, KINDS, None):
        if written in each.texts and not each.is_for_integers:
            readings = settled(each.readings, evidence)
            usual = [
                x for x in readings if x.is_usual or (each.kind == "number" and not each.digits)
            ]
            for reading in usual or readings:
                forms = reading.forms + reading.completed
                is_dated = each.kind in ("date", "date-time")
                found.setdefault(forms[0][len("20") :] if is_dated else forms, forms)
    return [*found.values()]


def evidence_in(text: str, locale: str | None) -> Evidence:
    return evidence_of(locale, _find(text, frozenset({"number"}), locale))
