"""Turns the spellings in an output into standard forms, while it grows or when it is whole.

It knows no syntax. It follows the output through the constraint's own grammar, which says whether a
spelling stands in a slot, or in a plain string that must stay as it is.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from typedraft.grammars.spellings.grammar import MARKER, OpenGrammar, takes
from typedraft.grammars.spellings.numbers import MINUS, SEPARATORS
from typedraft.grammars.spellings.slots import Slot
from typedraft.grammars.spellings.table import GUESS, Meaning, Option, Rival, Table

_BARE = re.compile(rf"[-{MINUS}]?\.?\d+(?:[{SEPARATORS}]\d+)*(?:[eE][+-]?\d+)?")
_BARE_AT_END = re.compile(rf"[-{MINUS}.\d][{SEPARATORS}\deE+-]*\s*\Z")
_QUOTED = re.compile(r'(?<![^">\n])[^"<>\n]*')
"""From where some syntax opens a string to where one closes it."""
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_FIGURES = re.compile(r"-?\d[\d:TZ .+-]*")
_VALUE_CHARS = 300


@dataclass
class Edit:
    start: int
    end: int
    options: tuple[Option, ...]
    """The first is the one that is written."""
    certainty: float
    slot: Slot
    rivals: tuple[Rival, ...] = ()
    """The text's values that it may be a slip for."""

    @property
    def is_open(self) -> bool:
        return len(self.options) > 1 or bool(self.rivals)


class Conversion:
    """Of one output."""

    def __init__(self, grammar: OpenGrammar, tables: Mapping[Slot, Table]) -> None:
        self._grammar, self._tables = grammar, tables
        self._texts = sorted({text for table in tables.values() for text in table.meanings})
        self._whole = ""
        self._start()

    def _start(self) -> None:
        self._probe = self._grammar.new_probe()
        self._is_lost = False
        self._followed = self._searched = 0
        self.edits: list[Edit] = []

    def so_far(self, text: str) -> str:
        """As much as is certain: it ends before a value that is not whole, or that is open.
        Each `text` goes on from the one before."""
        end = self._start_of_open_value(text)
        self._read(text, end)
        undecided = (edit.start for edit in self.edits if edit.is_open)
        return self.applied(text[: next(undecided, max(end, self._searched))])

    def whole(self, text: str) -> str:
        """It may be asked again with another ending, and then keeps the readings it has settled."""
        if text != self._whole:
            settled = {(edit.start, edit.end): edit for edit in self.edits}
            self._start()
            self._read(text, len(text))
            self.edits = [settled.get((edit.start, edit.end), edit) for edit in self.edits]
            self._whole = text
            # A model that has written two of a spelling's groups took them for separate numbers.
            numbers = set(_BARE.findall(_STRING.sub(" ", text)))
            for edit in self.edits:
                edit.rivals = tuple(x for x in edit.rivals if len(numbers & {*x.groups}) < 2)
        return self.applied(text)

    def applied(self, text: str) -> str:
        pieces, at = [], 0
        for edit in self.edits:
            if edit.end <= len(text):
                pieces += [text[at : edit.start], edit.options[0].form]
                at = edit.end
        return "".join([*pieces, text[at:]])

    def written_offset(self, offset: int) -> int:
        """From a place in the converted text to the same place in the model's."""
        for edit in self.edits:
            if offset <= edit.start:
                break
            offset = max(offset + edit.end - edit.start - len(edit.options[0].form), edit.start)
        return offset

    def _start_of_open_value(self, text: str) -> int:
        first = max(len(text) - _VALUE_CHARS, self._searched)
        bare = _BARE_AT_END.search(text, first)
        for quoted in _QUOTED.finditer(text, first):
            if quoted.end() == len(text):
                following = self._texts[bisect_left(self._texts, quoted[0]) :][:1]
                if _FIGURES.fullmatch(quoted[0]) or any(x.startswith(quoted[0]) for x in following):
                    return min(quoted.start(), bare.start() if bare else len(text))
        return bare.start() if bare else len(text)

    def _read(self, text: str, end: int) -> None:
        for start, written, name in sorted(self._candidates(text, end)):
            if start >= self._followed and self._follow(text[self._followed : start]):
                self._followed = start
                if self._grammar.is_open(name, self._probe):
                    self._edit(text, start, written, name)
        self._searched = max(end, self._searched)

    def _candidates(self, text: str, end: int) -> Iterator[tuple[int, str, str]]:
        bare, quoted = ([*each.finditer(text, self._searched)] for each in (_BARE, _QUOTED))
        for name, opening in self._grammar.openings.items():
            for found in quoted if opening.after else bare:
                is_whole = found.start() < end and text.startswith(opening.after[:1], found.end())
                table = self._tables[opening.slot]
                if is_whole and (found[0] in table.meanings or table.rivals_of(found[0])):
                    yield found.start(), found[0], name

    def _edit(self, text: str, start: int, written: str, name: str) -> None:
        opening, end = self._grammar.openings[name], start + len(written)
        table = self._tables[opening.slot]
        meaning = table.meanings.get(written, Meaning((Option(written),), 1.0))
        rivals = table.rivals_of(written) if meaning.options[0].form == written else ()
        items = written.replace(",", ", ")
        if opening.after:
            if takes(self._probe, written + opening.after) and not opening.slot.masks(written):
                return  # in a union, a plain string takes it as it is
        elif "," in written and text[end:].lstrip().startswith("]"):
            # A list that has no other comma is read as JSON reads it, if the schema allows that.
            is_alone = text[:start].rstrip().endswith("[")
            fitting = [each for each in (written, items) if takes(self._probe, each + "]")]
            if is_alone and fitting:
                meaning = Meaning((Option(fitting[0]),), GUESS)
        self.edits.append(Edit(start, end, *meaning, opening.slot, rivals))
        form = meaning.options[0].form
        # A copy may have more digits than the masks allow.
        self._follow(form if takes(self._probe, form) else MARKER.format(name))
        self._followed = end

    def _follow(self, text: str) -> bool:
        """Only a scripted reply can leave the grammar."""
        data = text.encode(errors="replace")
        self._is_lost = self._is_lost or not all(map(self._probe.consume, data))
        return not self._is_lost
