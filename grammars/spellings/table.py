"""What each spelling of a prompt means in one slot of a schema.

A standard form always means itself. If the text seems to say otherwise, it is only less certain.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from enum import IntEnum
from functools import reduce
from typing import NamedTuple

from typedraft.grammars.spellings.durations import length_of
from typedraft.grammars.spellings.found import Kind, Reading
from typedraft.grammars.spellings.scan import InContext
from typedraft.grammars.spellings.slots import Slot, is_number

GUESS = 0.75
"""The most confidence in a value that has a part which the text lacks or leaves open."""
DOUBT = 0.25
"""The most confidence in a valid value that looks like a misreading of the text."""
UNUSUAL = 0.05
"""The odds on a reading that few writers mean, before the model is asked."""

_WRITABLE = re.compile(r'[^"\\<>\x00-\x1f]+')
_OFFSET = re.compile(r"(?<=:\d\d)(?:\.\d+)?([Zz]|[+-]\d\d:\d\d)$")


class Option(NamedTuple):
    form: str
    convention: str = ""
    prior: float = 1.0


class Meaning(NamedTuple):
    options: tuple[Option, ...]
    """The likeliest comes first. With none, the value is known to be wrong."""
    certainty: float = 1.0


class _Rank(IntEnum):
    """Where two values claim one text, the better claim has it."""

    MISREADING, VARIANT, PART, COPY, STANDARD = range(5)


class Table:
    def __init__(
        self, slot: Slot, spellings: Iterable[InContext], years: Mapping[int, int | None]
    ) -> None:
        """`spellings` are of the slot's kind, and `years` are those of other calendars."""
        self._slot = slot
        self.years = years if slot.kind in ("date", "date-time") else {}
        self._offsets: defaultdict[object, set[str]] = defaultdict(set)
        """Of each time that the text states. Other values have an empty one."""
        claims: defaultdict[str, list[tuple[_Rank, Meaning]]] = defaultdict(list)
        for each in spellings:
            for reading in each.readings:
                form = (reading.forms + reading.completed)[0]
                self._offsets[identity(slot.kind, form)].add(_offset_of(form))
            for text, rank, meaning in _claims(slot, each):
                claims[text].append((rank, meaning))
        self.meanings = {
            text: meaning
            for text, own in claims.items()
            if _WRITABLE.fullmatch(text)
            if (meaning := _best(own)) != Meaning((Option(text),)) or not slot.masks(text)
        }
        """Without the texts that surely mean themselves."""

    def meaning_of(self, written: str) -> Meaning | None:
        """None if there is nothing to say about it."""
        if written in self.meanings:
            return self.meanings[written]
        if self._slot.kind == "number" or not self._slot.admits(written):
            return None
        if self.years and (year := int(written[:4])) in self.years:  # it has copied the figures
            converted = f"{self.years[year]}{written[4:]}"
            return Meaning((Option(converted),) if self._slot.admits(converted) else ())
        offsets = self._offsets.get(identity(self._slot.kind, written))
        if not self._offsets or (offsets and _offset_of(written) in offsets):
            return None
        return Meaning((Option(written),), DOUBT if offsets and any(offsets) else GUESS)


def identity(kind: Kind, form: str) -> object:
    """Equal for the forms of one value. A time's seconds and offset do not count."""
    if kind == "number":
        return Decimal(form) if is_number(form, integer=False) else form
    if kind == "duration":
        return length_of(form)
    return form.replace(" ", "T")[: len("2031-12-31T23:59") if kind != "time" else len("23:59")]


def _offset_of(form: str) -> str:
    found = _OFFSET.search(form)
    return found[1].upper().replace("Z", "+00:00") if found else ""


def _claims(slot: Slot, found: InContext) -> Iterator[tuple[str, _Rank, Meaning]]:
    spelling = found.spelling
    fitting = {reading: own for reading in found.readings if (own := _meaning(slot, reading))}
    for reading, meaning in fitting.items():
        if not found.is_fragment:
            form, is_odd = meaning.options[0].form, not reading.is_usual and len(fitting) > 1
            certainty = GUESS if is_odd and spelling.kind == "number" else meaning.certainty
            yield form, _Rank.STANDARD, Meaning((Option(form),), certainty)
        yield from ((x, _Rank.VARIANT, meaning) for x in reading.variants if not slot.admits(x))
    whole = reduce(_either, fitting.values()) if fitting else None
    for text in spelling.texts if whole else ():
        # A valid value stays as it is, but for a number such as 1.234 that is known to be 1234.
        may_be_grouped = is_number(text, integer=False) and not found.is_fragment
        if whole and (may_be_grouped or not slot.admits(text)):
            yield text, _Rank.COPY, whole
    misread = [each for each in spelling.readings if each not in found.readings]
    if spelling.digits and not spelling.is_doubtful:
        conventions = {each.convention for each in found.readings}
        bare = [each for each in spelling.digits.readings if each.convention in conventions]
        misread += bare
        # A model that leaves the sign out may have overlooked it, or may want the size alone.
        either = [*filter(None, (whole, *(_meaning(slot, each) for each in bare)))]
        for text in spelling.digits.texts if either else ():
            if not slot.admits(text):
                options = reduce(_either, either).options
                unweighed = {x.form: x._replace(convention="", prior=1.0) for x in options}
                yield text, _Rank.PART, Meaning(tuple(unweighed.values()), GUESS)
    stumps = spelling.stumps if found.is_whole else ()
    for text in (*stumps, *(form for each in misread for form in each.forms)):
        if slot.admits(text):
            yield text, _Rank.MISREADING, Meaning((Option(text),), DOUBT)


def _meaning(slot: Slot, reading: Reading) -> Meaning | None:
    if not (form := next(filter(slot.admits, reading.forms + reading.completed), None)):
        return None
    option = Option(form, reading.convention, 1.0 if reading.is_usual else UNUSUAL)
    return Meaning((option,), 1.0 if form in reading.forms else GUESS)


def _best(claims: list[tuple[_Rank, Meaning]]) -> Meaning:
    best = max(rank for rank, _ in claims)
    meaning = reduce(_either, (meaning for rank, meaning in claims if rank == best))
    copied = {x.form for rank, each in claims if rank == _Rank.COPY for x in each.options}
    if best == _Rank.STANDARD and copied - {meaning.options[0].form}:  # as 1.234 may be 1234
        return meaning._replace(certainty=min(meaning.certainty, GUESS))
    return meaning


def _either(one: Meaning, other: Meaning) -> Meaning:
    forms = {option.form for option in one.options}
    added = (option for option in other.options if option.form not in forms)
    options = sorted([*one.options, *added], key=lambda option: -option.prior)
    return Meaning(tuple(options), max(one.certainty, other.certainty))
