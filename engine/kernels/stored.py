"""Weights as a file holds them: arrays of floats, or GGUF's quantized blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}


@dataclass(frozen=True)
class Quantized:
    """A matrix. Each row is a run of blocks, so rows can be picked without changing a weight."""

    kind: str
    """GGUF's name for the type, such as Q4_K."""
    blocks: NDArray[np.uint8]
    """[outputs, blocks in a row, bytes in a block]"""
    block_inputs: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.blocks), self.blocks.shape[1] * self.block_inputs

    def __getitem__(self, rows: slice | Array) -> "Quantized":
        return replace(self, blocks=self.blocks[rows])


@dataclass(frozen=True)
class LowRank:
    """The matrix `up @ down`. Its rows and columns can be picked like an array's."""

    up: Array
    down: Array

    @classmethod
    def zero(cls, outputs: int, inputs: int) -> "LowRank":
        return cls(np.zeros((outputs, 0), np.float32), np.zeros((0, inputs), np.float32))

    @classmethod
    def stacked(cls, parts: Sequence["LowRank"]) -> "LowRank":
        """With the rows of all. Parts that were cut from one matrix share its ranks."""
        downs = {part.down.tobytes(): part.down for part in parts}
        up = [
            [
                x.up if x.down.tobytes() == key else np.zeros((len(x.up), len(down)), np.float32)
                for key, down in downs.items()
            ]
            for x in parts
        ]
        return cls(np.block(up), np.concatenate([*downs.values()]))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.up), self.down.shape[1]

    def __getitem__(self, index: Any) -> "LowRank":
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        return LowRank(self.up[rows], self.down[:, columns])


Stored: TypeAlias = Array | Quantized


def dense(weights: Stored) -> Array:
    if not isinstance(weights, Quantized):
        return weights
    import gguf

    rows = np.ascontiguousarray(weights.blocks).reshape(len(weights.blocks), -1)
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[weights.kind])


def type_name(weights: Stored) -> str:
    return weights.kind if isinstance(weights, Quantized) else weights.dtype.name


def columns(weights: Stored, start: int, count: int) -> Stored:
    if isinstance(weights, Quantized) and not (
        start % (size := weights.block_inputs) or count % size
    ):
        return replace(weights, blocks=weights.blocks[:, start // size : (start + count) // size])
    return dense(weights)[:, start : start + count]


def stacked(parts: Sequence[Stored]) -> Stored:
    """One matrix with the rows of all. Parts of different types become float32."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if len({*map(type_name, parts)}) > 1:
        return np.concatenate([dense(part).astype(np.float32) for part in parts])
    if isinstance(first, Quantized):
        blocks = [part.blocks for part in parts if isinstance(part, Quantized)]
        return replace(first, blocks=np.concatenate(blocks))
    return np.concatenate([*map(dense, parts)])


def is_finite(weights: Stored) -> bool:
    """By the exponents' bits, since numpy is slow on 16-bit floats."""
    if isinstance(weights, Quantized):
        return True  # a bad scale makes the logits nan, which sampling reports
    bits, infinity = f"{weights.itemsize}", np.array(np.inf, weights.dtype)
    positive = weights.view("i" + bits).max(initial=0) < infinity.view("i" + bits)
    return bool(positive and weights.view("u" + bits).max(initial=0) < (-infinity).view("u" + bits))
