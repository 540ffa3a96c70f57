"""Brings weights into the layouts that the native kernels read."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from typedraft.engine.kernels.cpu import abi
from typedraft.engine.kernels.cpu.abi import PANEL, Format
from typedraft.engine.kernels.cpu.lora import Factors, lay_out
from typedraft.engine.kernels.interface import Precision
from typedraft.engine.kernels.stored import LowRank, Quantized, Stored, dense, stacked, type_name
from typedraft.engine.memory import Arena

BYTE_PRODUCTS = ("avx512_vnni", "avx_vnni", "neon_i8mm", "neon_dot")
"""These multiply bytes twice as fast as int16s. Elsewhere 8-bit weights keep 16-bit activations."""


class Panels(NamedTuple):
    format: int
    outputs: int
    inputs: int
    memory: NDArray[np.uint8]

    @property
    def matrix(self) -> abi.Matrix:
        return abi.Matrix(self.memory.ctypes.data, self.format, self.outputs, self.inputs)


class Packed(NamedTuple):
    parts: tuple[Panels, ...]
    """Side by side. There are several where a GGUF file has several types in one layer."""
    width: int
    """Columns of the layer's result."""


def is_kept(kind: str) -> bool:
    """Whether the kernels multiply this type of GGUF's as it is."""
    return kind in Format.__members__


def _of_stack(parts: Sequence[Stored], precision: Precision) -> Precision:
    """Quantized matrices of different types become floats when they are stacked."""
    is_mixed = len({*map(type_name, parts)}) > 1 and any(isinstance(x, Quantized) for x in parts)
    return "int8" if is_mixed and precision == "fast" else precision


def gated_order(width: int) -> NDArray[np.intp]:
    rows = np.arange(width + -width % (PANEL // 2)).clip(max=width - 1).reshape(-1, PANEL // 2)
    return np.hstack([rows, rows + width]).ravel()


class Packer:
    def __init__(self, instruction_set: str, library: ctypes.CDLL, context: Any) -> None:
        self._instruction_set, self._library, self._context = instruction_set, library, context
        self._arena = Arena()

    def pack(self, weights: Sequence[Stored], precision: Precision) -> Packed:
        is_mixed = len({*map(type_name, weights)}) > 1
        if not is_mixed or any(part.shape[0] % PANEL for part in weights):
            weights, precision = [stacked(weights)], _of_stack(weights, precision)
        parts = tuple(self._panels(part, precision) for part in weights)
        return Packed(parts, sum(part.outputs for part in parts))

    def pack_gated(self, gate: Stored, up: Stored, precision: Precision) -> Packed:
        """Each panel has gates in its first half, and what they gate in its second."""
        interleaved = stacked([gate, up])[gated_order(width := gate.shape[0])]
        return Packed((self._panels(interleaved, _of_stack([gate, up], precision)),), width)

    def pack_loras(
        self, matrix: Packed, changes: Sequence[Sequence[LowRank]], *, gated: bool, exact: bool
    ) -> list[list[Factors]]:
        """For each of the matrix's parts, for each adapter."""
        order = gated_order(matrix.width) if gated else np.arange(matrix.width)
        stacks = [LowRank.stacked(parts) for parts in changes]
        edges = pairwise(accumulate((part.outputs for part in matrix.parts), initial=0))
        return [[lay_out(x[order[a:b]], exact=exact) for x in stacks] for a, b in edges]

    def _panels(self, weights: Stored, precision: Precision) -> Panels:
        if isinstance(weights, Quantized) and (precision == "exact" or not is_kept(weights.kind)):
            weights, precision = dense(weights), "exact" if precision == "exact" else "int8"
        stored = Format[type_name(weights).upper()]
        values = np.ascontiguousarray(weights.blocks if isinstance(weights, Quantized) else weights)
        packed = stored if isinstance(weights, Quantized) else self._format(stored, precision)
        size = self._library.td_packed_bytes(abi.Matrix(None, packed, *weights.shape))
        panels = Panels(packed, weights.shape[0], weights.shape[1], self._arena.take(size))
        source = abi.Matrix(values.ctypes.data, stored, *weights.shape)
        self._library.td_pack(self._context, source, panels.matrix)
        return panels

    def _format(self, stored: Format, precision: Precision) -> Format:
        match precision:
            case "int4":
                return Format.ROTATED4
            case "int5":
                return Format.ROTATED5
            case "int8":
                return Format.ROTATED8 if self._instruction_set in BYTE_PRODUCTS else Format.FIXED8
            # Only x86 has an int16 dot product here. Without one, floats are faster.
            case "fast" if stored == Format.BFLOAT16 and self._instruction_set.startswith("avx"):
                return Format.FIXED12
        return stored
