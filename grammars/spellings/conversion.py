"""Turns the spellings in an output into standard forms, while it grows or when it is whole.

It knows no syntax. It follows the output through the constraint's own grammar, which says whether a
spelling stands in a slot, or in a plain string that must stay as it is.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal

from typedraft.grammars.spellings.grammar import MARKER, OpenGrammar, takes
from typedraft.grammars.spellings.slots import MOST_DIGITS, Opening, Slot, is_rounded
from typedraft.grammars.spellings.table import GUESS, Meaning, Option, Table

_BARE_START = re.compile(r"(?:\A|(?<=[:=,\[\s>]))(?<!\d,)\S")
_BARE_END = re.compile(r"(?<=\S)(?=\s*(?:,(?!\d)|[\]})<]|\Z))|(?<=\d)(?=,)")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:[eE][+-]?\d\d?)?")
_QUOTED = re.compile(r'(?<![^">\n])[^"<>\n]*')
"""From where some syntax opens a string to where one closes it."""
_FIGURES = re.compile(r"-?\d[\deE:TZ .+-]*")
_VALUE_CHARS = 3 * MOST_DIGITS


@dataclass
class Edit:
    start: int
    end: int
    options: tuple[Option, ...]
    """The first is the one that is written. With none, the value is known to be wrong."""
    certainty: float
    written: str
    opening: Opening

    @property
    def span(self) -> tuple[int, int]:
        """What `text` takes the place of."""
        quotes = int(self.opening.standard is not None)
        return self.start - quotes, self.end + quotes

    @property
    def text(self) -> str:
        if not self.options:
            return self.written
        form, decimality = self.options[0].form, self.opening.slot.decimality
        is_quoted = decimality == "yes" or (decimality == "maybe" and is_rounded(form))
        quote = self.opening.quote * is_quoted
        return quote + form + quote


class Conversion:
    """Of one output."""

    def __init__(
        self, grammar: OpenGrammar, tables: Mapping[Slot, Table], quotes_numbers: bool
    ) -> None:
        self._grammar, self._tables, self._quotes_numbers = grammar, tables, quotes_numbers
        self._texts = sorted({text for table in {*tables.values()} for text in table.meanings})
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
        undecided = (
            x.span[0] for x in self.edits if len(x.options) != 1 or x.span[1] > self._searched
        )
        return self.applied(text[: next(undecided, self._searched)])

    def whole(self, text: str) -> str:
        """It may be asked again with another ending, and then keeps the readings it has settled."""
        if text != self._whole:
            settled = {(edit.start, edit.end): edit for edit in self.edits}
            self._start()
            self._read(text, len(text))
            self.edits = [settled.get((edit.start, edit.end), edit) for edit in self.edits]
            self._whole = text
        return self.applied(text)

    def applied(self, text: str) -> str:
        pieces, at = [], 0
        for edit in self.edits:
            if edit.span[1] <= len(text):
                pieces += [text[at : edit.span[0]], edit.text]
                at = edit.span[1]
        return "".join([*pieces, text[at:]])

    def written_offset(self, offset: int) -> int:
        """From a place in the converted text to the same place in the model's."""
        for edit in self.edits:
            start, end = edit.span
            if offset <= start:
                break
            offset = max(offset + end - start - len(edit.text), start)
        return offset

    def _start_of_open_value(self, text: str) -> int:
        first = max(len(text) - _VALUE_CHARS, self._searched)
        quoted = (x for x in _QUOTED.finditer(text, first) if x.end() == len(text))
        for start in sorted(x.start() for x in (*quoted, *_BARE_START.finditer(text, first))):
            begun = text[start:].rstrip()
            following = self._texts[bisect_left(self._texts, begun) :][:1]
            is_figures = begun == "-" or _FIGURES.fullmatch(begun.removesuffix(","))
            if is_figures or any(x.startswith(begun) for x in following):
                return start - (self._quotes_numbers and text.endswith('"', 0, start))
        return len(text)

    def _read(self, text: str, end: int) -> None:
        for start, _, written, name in sorted(self._candidates(text, end)):
            if start >= self._followed and self._follow(text[self._followed : start]):
                self._followed = start
                if self._grammar.is_open(name, self._probe):
                    self._edit(text, start, written, name)
        self._searched = max(end, self._searched)

    def _candidates(self, text: str, end: int) -> Iterator[tuple[int, int, str, str]]:
        """Each with its start, and with what sorts the longest first."""
        quoted = [x.span() for x in _QUOTED.finditer(text, self._searched)]
        ends = [x.start() for x in _BARE_END.finditer(text, self._searched)]
        bare = [
            (start, last)
            for start in (x.start() for x in _BARE_START.finditer(text, self._searched))
            for last in ends[bisect_left(ends, start + 1) : bisect_left(ends, start + _VALUE_CHARS)]
            if self._is_known(text[start:last])
        ]
        for name, opening in self._grammar.openings.items():
            for start, last in quoted if opening.after else bare:
                is_whole = start < end and text.startswith(opening.after[:1], last)
                if is_whole and self._meaning(text[start:last], opening):
                    yield start, -last, text[start:last], name

    def _is_known(self, written: str) -> bool:
        is_spelled = written in self._texts[bisect_left(self._texts, written) :][:1]
        return is_spelled or bool(_NUMBER.fullmatch(written))

    def _meaning(self, written: str, opening: Opening) -> Meaning | None:
        meaning = self._tables[opening.slot].meaning_of(written)
        if meaning is None and _NUMBER.fullmatch(written):
            if opening.slot.decimality != "no":
                return Meaning((Option(format(Decimal(written), "f")),))
            return Meaning((Option(written),)) if opening.standard else None
        return meaning

    def _edit(self, text: str, start: int, written: str, name: str) -> None:
        opening, end = self._grammar.openings[name], start + len(written)
        meaning = self._meaning(written, opening)
        assert meaning
        if opening.after:
            is_number = opening.slot.decimality != "no" and not written.isdigit()
            if opening.standard and takes(self._probe, written + opening.after):
                return  # it is one of a union's listed strings
            is_plain = takes(self._probe, written + opening.after) and not is_number
            if is_plain and not opening.slot.masks(written):
                return  # in a union, a plain string takes it as it is
        elif "," in written and text[end:].lstrip().startswith("]"):
            # A list that has no other comma is read as JSON reads it, if the schema allows that.
            is_alone = text[:start].rstrip().endswith("[")
            items = written.replace(",", ", ")
            fitting = [each for each in (written, items) if takes(self._probe, each + "]")]
            if is_alone and fitting:
                quote = opening.quote * (opening.slot.decimality == "yes")
                quoted = re.sub(r", ?", rf"{quote}\g<0>{quote}", fitting[0])
                meaning = Meaning((Option(quoted),), GUESS)
        self.edits.append(Edit(start, end, *meaning, written, opening))
        form = meaning.options[0].form if meaning.options else written
        # A copy may have more digits than the masks allow.
        is_plain = not opening.standard and takes(self._probe, form)
        self._follow(form if is_plain else MARKER.format(name))
        self._followed = end

    def _follow(self, text: str) -> bool:
        """Only a scripted reply can leave the grammar."""
        data = text.encode(errors="replace")
        self._is_lost = self._is_lost or not all(map(self._probe.consume, data))
        return not self._is_lost
