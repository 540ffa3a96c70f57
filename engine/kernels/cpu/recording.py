"""A forward pass as a list of native operations, much as a CUDA graph is captured."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from typedraft.engine.kernels.cpu import abi
from typedraft.engine.kernels.cpu.abi import PANEL, Kind
from typedraft.engine.kernels.cpu.lora import Factors, as_natives
from typedraft.engine.kernels.cpu.packing import Packed
from typedraft.engine.kernels.interface import LayerNorm, Norm
from typedraft.engine.kernels.stored import Array
from typedraft.engine.memory import untouched_zeros


@dataclass(frozen=True, eq=False)
class Buffer:
    """Stands for activations while a model is recorded. Its memory is reused once it is dropped."""

    memory: NDArray[np.float32]
    width: int
    selected: bool

    def rows(self, first_column: int = 0) -> abi.Rows:
        data = self.memory[:, first_column:].ctypes.data
        return abi.Rows(data, self.memory.shape[1], self.width - first_column)


class Exchange(NamedTuple):
    ops_before: int
    rows: NDArray[np.float32]
    selected: bool
    work: Callable[[Any], object]


class Recording:
    """The operations of one forward pass, and everything that they point to."""

    def __init__(self, max_tokens: int) -> None:
        self.ops: list[abi.Op] = []
        self.exchanges: list[Exchange] = []
        self.referents: list[object] = []
        self._max_tokens = max_tokens
        self._spare: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)

    def add(
        self,
        kind: Kind,
        width: int,
        x: Buffer | None = None,
        *,
        packed: Packed | None = None,
        norm: Norm | LayerNorm | None = None,
        extra: Buffer | None = None,
        bias: Array | None = None,
        loras: Sequence[Sequence[Factors]] | None = None,
        activation: str = "identity",
        **fields: Any,
    ) -> Buffer:
        output, column = self.buffer(width, kind == Kind.SELECT or bool(x and x.selected)), 0
        for index, part in enumerate(packed.parts if packed else [None]):
            op = abi.Op(kind=kind, selected=output.selected, output=output.rows(column), **fields)
            op.activation = abi.ACTIVATIONS.index(activation)
            if x:
                op.input = x.rows()
            if extra:
                op.extra = extra.rows(column)
            if bias is not None:
                op.bias = self.pointer(bias[column:])
            if norm:
                op.norm, op.epsilon = self.pointer(norm.weight), norm.epsilon
            if loras:
                op.loras = natives = as_natives(loras[index])
                self.referents += [natives, loras]
            if part:
                op.matrix, column = part.matrix, column + part.outputs
                self.referents.append(part)
            self.ops.append(op)
        return output

    def pointer(self, array: Array | None) -> int | None:
        if array is None:
            return None
        assert array.strides[-1] == array.itemsize
        self.referents.append(array)
        return array.ctypes.data

    def buffer(self, width: int, selected: bool) -> Buffer:
        # Whole panels, plus a cache line so that one column's rows spread over the cache's sets.
        stride = width + -width % PANEL + 16
        spare = self._spare[stride]
        if not spare:
            spare.append(untouched_zeros((self._max_tokens, stride), np.float32))
            self.referents.append(spare[0])
        buffer = Buffer(spare.pop(), width, selected)
        weakref.finalize(buffer, spare.append, buffer.memory)
        return buffer
