"""What each spelling of a prompt means in one slot of a schema."""

import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from difflib import SequenceMatcher
from enum import IntEnum
from typing import NamedTuple

from typedraft.grammars.spellings.found import Kind, Reading
from typedraft.grammars.spellings.scan import InContext
from typedraft.grammars.spellings.slots import Slot, is_number

GUESS = 0.75
"""The most confidence in a reading that nothing has settled, or in a part that the text lacks."""
DOUBT = 0.25
"""The most confidence in a valid value that looks like a misreading of the text."""
UNUSUAL = 0.05
"""The odds on a reading that few writers mean, before the model is asked."""
LIKENESS = 0.5
"""The share of their digits that a number has in common with one that it may be a slip for."""

_WRITABLE = re.compile(r'[^"\\<>\x00-\x1f]+')


class Option(NamedTuple):
    form: str
    convention: str = ""
    prior: float = 1.0


class Meaning(NamedTuple):
    options: tuple[Option, ...]
    """The likeliest comes first."""
    certainty: float


class Rival(NamedTuple):
    """A value that the text spells in a way that may have thrown the model."""

    form: str
    groups: tuple[str, ...]
    """Its runs of digits."""


class _Rank(IntEnum):
    """Where two values claim one text, the better claim has it."""

    MISREADING, VARIANT, STANDARD, COPY = range(4)


class Table:
    def __init__(self, slot: Slot, spellings: Iterable[InContext]) -> None:
        self.slot = slot
        best: dict[str, tuple[_Rank, Meaning]] = {}
        self._stated: set[object] = set()
        self._rivals: dict[Rival, None] = {}
        for each in spellings:
            is_wanted = slot.json_type == "integer" or not each.spelling.is_for_integers
            if is_wanted and each.spelling.kind == slot.kind:
                self._note_values(each)
                for text, rank, meaning in _claims(slot, each):
                    old_rank, old = best.get(text, (-1, meaning))
                    if rank >= old_rank:
                        best[text] = rank, _either(old, meaning) if rank == old_rank else meaning
        self.meanings = {
            text: meaning
            for text, (_, meaning) in best.items()
            if _WRITABLE.fullmatch(text)
            and (meaning.certainty < 1 or meaning.options[0].form != text or not slot.masks(text))
        }
        """Without the texts that surely mean themselves."""

    def rivals_of(self, written: str) -> tuple[Rival, ...]:
        """For a valid value that the text does not state, those that it may be a slip for."""
        if not self._rivals or not self.slot.admits(written):
            return ()
        if identity(self.slot.kind, written) in self._stated:
            return ()
        return tuple(x for x in self._rivals if self.slot.kind != "number" or _is_like(written, x))

    def _note_values(self, found: InContext) -> None:
        kind, written = self.slot.kind, found.spelling.texts[0]
        for reading in () if found.is_fragment else found.readings:
            forms = reading.forms + reading.completed
            self._stated.add(identity(kind, forms[0]))
            is_spelled = (found.is_whole or kind == "date-time") and written not in forms
            if is_spelled and (option := _option(self.slot, reading)):
                self._rivals[Rival(option.form, tuple(re.findall(r"\d+", written)))] = None


def identity(kind: Kind, form: str) -> object:
    """Equal for the forms of one value. Seconds and offsets do not count."""
    if kind == "number":
        return Decimal(form) if is_number(form, integer=False) else form
    return form.replace(" ", "T")[: len("2031-12-31T23:59") if kind != "time" else len("23:59")]


def _is_like(written: str, rival: Rival) -> bool:
    digits, others = re.sub(r"\D", "", written), "".join(rival.groups)
    return digits in rival.groups[:-1] or SequenceMatcher(None, digits, others).ratio() >= LIKENESS


def _claims(slot: Slot, found: InContext) -> Iterator[tuple[str, _Rank, Meaning]]:
    fitting = {reading: option for reading in found.readings if (option := _option(slot, reading))}
    is_open = len({option.form for option in fitting.values()}) > 1
    whole = Meaning((), 1.0)
    for reading, option in fitting.items():
        is_guess = is_open or option.form not in reading.forms
        meaning = Meaning((option,), GUESS if is_guess else 1.0)
        whole = _either(whole, meaning)
        if not found.is_fragment:
            yield option.form, _Rank.STANDARD, meaning
        yield from ((x, _Rank.VARIANT, meaning) for x in reading.variants if not slot.admits(x))
    forms = [option.form for option in whole.options]
    for text in found.spelling.texts if fitting else ():
        if found.is_fragment and slot.admits(text):
            continue
        # A valid value stays as it is, but for a number such as 1.234 that is known to be 1234.
        if text in forms or (slot.admits(text) and not is_number(text, integer=False)):
            yield text, _Rank.COPY, Meaning((Option(text),), whole.certainty)
        else:
            yield text, _Rank.COPY, whole
    ruled_out = (each for each in found.spelling.readings if each not in found.readings)
    stumps = found.spelling.stumps if found.is_whole else ()
    for text in (*stumps, *(form for each in ruled_out for form in each.forms)):
        if slot.admits(text):
            yield text, _Rank.MISREADING, Meaning((Option(text),), DOUBT)


def _option(slot: Slot, reading: Reading) -> Option | None:
    form = next(filter(slot.admits, reading.forms + reading.completed), None)
    return Option(form, reading.convention, 1 if reading.is_usual else UNUSUAL) if form else None


def _either(one: Meaning, other: Meaning) -> Meaning:
    forms = {option.form for option in one.options}
    added = (option for option in other.options if option.form not in forms)
    options = sorted([*one.options, *added], key=lambda option: -option.prior)
    if len(options) > 1:
        return Meaning(tuple(options), GUESS)
    return Meaning(tuple(options), max(x.certainty for x in (one, other) if x.options))
