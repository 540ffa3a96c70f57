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
_JOINING = ("Hangul", "Arabic", "Hebrew")
"""These scripts write a particle, an article or a preposition as one word with a name."""
_UNSPACED_CLASS = "".join(rf"\p{{scx={name}}}" for name in _UNSPACED)
_JOINING_CLASS = "".join(rf"[\p{{sc={name}}}&&\p{{L}}]" for name in _JOINING)
_WORD = regex.compile(rf"(?V1)(?:[\w--[{_UNSPACED_CLASS}]]\p{{M}}*)+|\X")
_ATOM = regex.compile(rf"(?V1)(?:[\w--[{_UNSPACED_CLASS}{_JOINING_CLASS}]]\p{{M}}*)+|\X")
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
        return _ATOM.findall(self.text)

    @cached_property
    def words(self) -> list[str]:
        """Whole words, and otherwise single characters as a reader sees them."""
        return _WORD.findall(self.text)

    def is_stretch(self, start: int, end: int) -> bool:
        is_trimmed = start < end and not (
            self.text[start].isspace() or self.text[end - 1].isspace()
        )
        return is_trimmed and start in self._edges and end in self._edges

    def starts_of(self, value: str) -> Iterator[int]:
        """Each offset at which `value` is a stretch."""
        start = self.text.find(value) if value and value == value.strip() else -1
        while start >= 0:
            if start in self._edges and start + len(value) in self._edges:
                yield start
            start = self.text.find(value, start + 1)

    def has(self, value: str) -> bool:
        return value in self._found or next(self.starts_of(value), None) is not None

    @cached_property
    def _edges(self) -> set[int]:
        return set(accumulate(map(len, self.atoms), initial=0))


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
