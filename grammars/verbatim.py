"""Verbatim strings: the text that they are held to, and where in it they stand."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import regex

from typedraft.grammars import expr as e
from typedraft.grammars.json_text import leaves

VERBATIM = "verbatim"
"""The `format` of such a string."""

_UNSPACED = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
UNSPACED_CLASS = "".join(rf"\p{{scx={name}}}" for name in _UNSPACED)
_LETTER = rf"[\w--[{UNSPACED_CLASS}]]\p{{M}}*"
_WORD = regex.compile(rf"(?V1)(?:{_LETTER})+|\X")
_PREFIXES = [
    regex.compile("".join(rf"((?:{each})\p{{M}}*)?" for each in prefixes) + r"(?=\w{2})")
    for prefixes in (
        ("[\u0648\u0641]", "[\u0628\u0643\u0644]", "\u0627\u0644|(?<=\u0644)\u0644"),
        ("\u05d5", "\u05e9", "[\u05d1\u05db\u05dc\u05de]", "\u05d4"),
    )
]
"""Arabic and Hebrew write a conjunction, a preposition and the article as one word with a name."""
_SYLLABLES = regex.compile(r"\p{sc=Hangul}|\P{sc=Hangul}+")
"""Korean writes a particle as one word with the name before it."""
_NOT_BLANK = ~e.one_of(filter(str.isspace, map(chr, range(0x3001))))
TRIMMED = e.seq(_NOT_BLANK, e.optional(e.seq(e.ANY_TEXT, _NOT_BLANK)))
"""Any text that is not empty, and has no blank at either end."""


class Passage:
    """The text of one request. A stretch of it is a run of atoms, with no blank at either end."""

    def __init__(self, text: str, found: Iterable[tuple[int, int]] = ()) -> None:
        """Stretches that have been `found` need no search, which a long text would make slow."""
        self.text = text
        self._found = {text[start:end] for start, end in found}

    @cached_property
    def atoms(self) -> list[str]:
        """The words, but for those of a script in which a value may be part of one."""
        return [atom for word in self.words for atom in _atoms_of(word)]

    @cached_property
    def words(self) -> list[str]:
        """Whole words, and otherwise single characters as a reader sees them."""
        return _WORD.findall(self.text)

    def is_stretch(self, start: int, end: int) -> bool:
        is_trimmed = start < end and not (
            self.text[start].isspace() or self.text[end - 1].isspace()
        )
        return is_trimmed and start in self._edges and end in self._ends

    def starts_of(self, value: str) -> Iterator[int]:
        """Each offset at which `value` is a stretch."""
        start = self.text.find(value) if value and value == value.strip() else -1
        while start >= 0:
            if start in self._edges and start + len(value) in self._ends:
                yield start
            start = self.text.find(value, start + 1)

    def has(self, value: str) -> bool:
        return value in self._found or next(self.starts_of(value), None) is not None

    @cached_property
    def _edges(self) -> set[int]:
        return set(accumulate(map(len, self.atoms), initial=0))

    @cached_property
    def _ends(self) -> set[int]:
        """No value ends with the prefix of another word."""
        pieces = (
            x
            for word in self.words
            for x in ([word] if word.isascii() else _SYLLABLES.findall(word))
        )
        return set(accumulate(map(len, pieces)))


def _atoms_of(word: str) -> list[str]:
    if word.isascii():
        return [word]
    for found in (pattern.match(word) for pattern in _PREFIXES):
        if found and found[0]:
            return [*filter(None, found.groups()), word[found.end() :]]
    return _SYLLABLES.findall(word)


@dataclass
class Copies:
    """What validation has found to be verbatim."""

    passage: Passage
    by_pointer: dict[str, str] = field(default_factory=dict)
    """In the order of the JSON that was parsed last."""
    _passed: dict[int, str] = field(default_factory=dict)

    def check(self, value: str) -> bool:
        self._passed[id(value)] = value  # a validator does not say where a value stands
        return self.passage.has(value)

    def note(self, parsed: Any) -> None:
        self.by_pointer = {
            pointer: value
            for pointer, value in leaves(parsed)
            if id(value) in self._passed and self.passage.has(value)
        }


_copies: ContextVar[Copies | None] = ContextVar("copies", default=None)


@contextlib.contextmanager
def held_to(passage: Passage) -> Iterator[Copies]:
    """Inside, validation demands that verbatim strings are stretches of `passage`."""
    token = _copies.set(copies := Copies(passage))
    try:
        yield copies
    finally:
        _copies.reset(token)


def is_verbatim(value: str) -> bool:
    """With no text at hand, whether it could be a stretch of one."""
    copies = _copies.get()
    return copies.check(value) if copies else bool(value) and value == value.strip()


def note_parsed(value: Any) -> None:
    if copies := _copies.get():
        copies.note(value)
