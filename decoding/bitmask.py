"""Sets of token ids, one bit each. Masks are shared freely, so they are never changed in place."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Bitmask: TypeAlias = NDArray[np.uint32]


def word_count(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def from_ids(ids: Iterable[int], vocab_size: int) -> Bitmask:
    flags = np.zeros(word_count(vocab_size) * 32, np.bool_)
    flags[list(ids)] = True
    return np.packbits(flags, bitorder="little").view(np.uint32)


def from_flags(flags: NDArray[np.bool_]) -> Bitmask:
    return np.packbits(np.pad(flags, (0, -len(flags) % 32)), bitorder="little").view(np.uint32)


def to_flags(mask: Bitmask) -> NDArray[np.bool_]:
    return np.unpackbits(mask.view(np.uint8), axis=-1, bitorder="little").view(np.bool_)


def to_ids(mask: Bitmask) -> list[int]:
    words = np.flatnonzero(mask)
    bits = np.flatnonzero(to_flags(mask[words]))
    ids: list[int] = (words[bits >> 5] * 32 + (bits & 31)).tolist()
    return ids


def allows(mask: Bitmask, token: int) -> bool:
    return 0 <= token < len(mask) * 32 and bool(mask.item(token >> 5) >> (token & 31) & 1)
