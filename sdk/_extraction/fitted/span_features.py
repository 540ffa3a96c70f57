"""Describes the stretches of a text by their looks and their surroundings, for a tagger.

A text of n words has about n * MAX_WORDS stretches. So most features belong to a word: as the first
of a stretch, as its last, or as one within it. A feature is a hash of what it says. Adapters store
these hashes, so they must not change.
"""

import re
import zlib
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from typedraft.grammars.verbatim import Passage

Hashes: TypeAlias = NDArray[np.uint32]
Indices: TypeAlias = NDArray[np.intp]
Scalar = TypeVar("Scalar", bound=np.generic)

MAX_WORDS = 16
LABEL_WORDS, TRAILING_WORDS = 5, 2
"""So many words of letters before and after a stretch count in any order, at any distance."""
MANY_LINES, MANY_TIMES = 4, 5
MIXER = np.uint32(0x9E3779B1)


class Features(NamedTuple):
    """Each has a row for each word, and `whole` for each stretch."""

    first: Hashes
    last: Hashes
    within: Hashes
    whole: Hashes


class Stretches:
    """Those of up to MAX_WORDS that cut no bracket open. A sign or a line break is a word too."""

    def __init__(self, text: str) -> None:
        atoms = Passage(text).words
        placed = zip(atoms, accumulate(map(len, atoms)), strict=True)
        kept = [(atom, end) for atom, end in placed if atom.strip() or "\n" in atom]
        words = [atom.strip() or "\n" for atom, _ in kept]
        starts = np.array([end - len(atom) for atom, end in kept], np.intp)
        ends = np.array([end for _, end in kept], np.intp)
        self.first_words, self.last_words = _pairs(words)
        self.starts, self.ends = starts[self.first_words], ends[self.last_words]
        is_glued = starts == _shifted(ends, -1)
        self.features = _features(words, is_glued, self.first_words, self.last_words)


def _pairs(words: Sequence[str]) -> tuple[Indices, Indices]:
    first, extra = np.divmod(np.arange(len(words) * MAX_WORDS), MAX_WORDS)
    fits = first + extra < len(words)
    first, last = first[fits], (first + extra)[fits]
    is_break = np.array([word == "\n" for word in words], bool)
    depth = np.cumsum([0, *((word in "([{") - (word in ")]}") for word in words)])
    is_whole = ~is_break[first] & ~is_break[last] & (depth[first] == depth[last + 1])
    return first[is_whole], last[is_whole]


def _features(
    words: Sequence[str], is_glued: NDArray[np.bool_], first: Indices, last: Indices
) -> Features:
    spellings = _hashed(re.sub(r"\d", "0", word.casefold()) for word in words)
    shapes = _hashed(map(_shape, words))
    spaced_shapes = _both(shapes, is_glued.astype(np.uint32))
    openings = _hashed(word[:3].casefold() for word in words)
    endings = _hashed(word[-3:].casefold() for word in words)

    def edge(outwards: int) -> list[Hashes]:
        next_word, second_word = (_shifted(spellings, n * outwards) for n in (1, 2))
        next_shape = _shifted(spaced_shapes, outwards)
        return [
            *(spellings, shapes, spaced_shapes, openings, endings),
            *(next_word, next_shape, second_word),
            _both(next_word, second_word),
            _both(next_word, shapes),
            _both(next_shape, shapes),
            _both(next_shape, _shifted(shapes, 2 * outwards)),
            _both(_shifted(spellings, -outwards), shapes),
        ]

    is_letters = np.array([word.isalpha() for word in words], bool)
    label = _earlier(spellings, is_letters, LABEL_WORDS)
    trailing = [x[::-1] for x in _earlier(spellings[::-1], is_letters[::-1], TRAILING_WORDS)]
    line = np.cumsum([word == "\n" for word in words], dtype=np.intp)
    eighth = 8 * np.arange(len(words)) // max(len(words), 1) * (line >= MANY_LINES)
    opening = [*edge(-1), np.log2(1 + line), eighth, label[0], _both(label[0], label[1])]
    _, which, times = np.unique(
        _joined(_hashed(words), first, last), return_inverse=True, return_counts=True
    )
    whole = [
        last - first,
        line[last] - line[first],
        np.minimum(times[which], MANY_TIMES),
        _joined(shapes, first, last),
        _joined(spellings, first, last),
        _both(_shifted(spellings, -1)[first], _shifted(spellings, 1)[last]),
    ]
    return Features(
        np.column_stack([*_ordered("first", opening), *_unordered("label", label)]),
        np.column_stack([*_ordered("last", edge(1)), *_unordered("trailing", trailing)]),
        np.column_stack(_ordered("within", [spellings, spaced_shapes])),
        np.column_stack(_ordered("whole", whole)),
    )


def _shape(word: str) -> str:
    """That of Rome is Aa, that of 2024 is 0000, and that of a sign is itself."""
    kinds = (
        "0" if c.isdigit() else "A" if c.isupper() else "a" if c.isalpha() else c for c in word
    )
    return re.sub(r"(?<=0000)0+|(?<=A)A+|(?<=a)a+", "", "".join(kinds))


def _hashed(strings: Iterable[str]) -> Hashes:
    return np.array([zlib.crc32(each.encode(errors="replace")) for each in strings], np.uint32)


def _both(one: Hashes, other: Hashes) -> Hashes:
    return one * MIXER + other


def _ordered(role: str, columns: Sequence[NDArray[np.generic]]) -> list[Hashes]:
    """The same word in another role or column is another feature."""
    tags = _hashed(f"{role} {index}" for index in range(len(columns)))
    return [_both(each.astype(np.uint32), tag) for each, tag in zip(columns, tags, strict=True)]


def _unordered(role: str, columns: Sequence[Hashes]) -> list[Hashes]:
    return [_both(each, _hashed([role])) for each in columns]


def _shifted(values: NDArray[Scalar], by: int) -> NDArray[Scalar]:
    """Each word gets the value of the one so many on, or 0 past the text's edge."""
    return np.pad(values, abs(by))[abs(by) + by :][: len(values)]


def _earlier(values: Hashes, counts: NDArray[np.bool_], number: int) -> list[Hashes]:
    """Of the earlier words that count: the value of the nearest, of the second nearest, and on."""
    padded = np.pad(values[counts], (number, 0))
    earlier: Indices = np.cumsum(counts) - counts
    return [padded[earlier + number - back] for back in range(1, number + 1)]


def _joined(values: Hashes, first: Indices, last: Indices) -> Hashes:
    joined = np.zeros(len(first), np.uint32)
    for offset in range(MAX_WORDS):
        goes_on = first + offset <= last
        joined[goes_on] = _both(joined[goes_on], values[first[goes_on] + offset])
    return joined
