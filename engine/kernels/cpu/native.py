"""The native CPU kernels.

`compile` runs the model once and records its operations, much as a CUDA graph is captured. A step
replays the record in one call, so it neither runs Python nor waits for the GIL between layers.
"""

import os
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from typedraft.decoding.errors import ModelError
from typedraft.engine.kernels.cpu import abi
from typedraft.engine.kernels.cpu.abi import PANEL, Format, Kind
from typedraft.engine.kernels.interface import Attention, Batch, Forward, Linear, Norm, Precision
from typedraft.engine.memory import Arena, untouched_zeros

FLOAT_FORMATS = {
    torch.float32: Format.FLOAT32,
    torch.float16: Format.FLOAT16,
    torch.bfloat16: Format.BFLOAT16,
}


@dataclass(frozen=True)
class Packed:
    matrix: abi.Matrix
    memory: NDArray[np.uint8]
    width: int
    """Columns of the layer's result."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """Stands for activations while a model is recorded. Its memory is reused once it is dropped."""

    memory: NDArray[np.float32]
    width: int
    selected: bool

    @property
    def rows(self) -> abi.Rows:
        return abi.Rows(self.memory.ctypes.data, self.memory.shape[1])


class Recording:
    """The operations of one forward pass, and everything that they point to."""

    def __init__(self, max_tokens: int) -> None:
        self.ops: list[abi.Op] = []
        self.exchanges: list[tuple[int, Tensor, bool, Callable[[Tensor], object]]] = []
        """Each with the number of operations before it, and whether it has only logit rows."""
        self._max_tokens = max_tokens
        self._referents: list[object] = []
        self._spare: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)

    def add(
        self,
        kind: Kind,
        width: int,
        x: Buffer | None = None,
        *,
        packed: Packed | None = None,
        norm: Norm | None = None,
        extra: Buffer | None = None,
        **fields: Any,
    ) -> Buffer:
        output = self.buffer(width, kind == Kind.SELECT or bool(x and x.selected))
        op = abi.Op(kind=kind, selected=output.selected, output=output.rows, **fields)
        if x:
            op.input = x.rows
        if extra:
            op.extra = extra.rows
        if norm:
            op.norm, op.epsilon = self.pointer(norm.weight), norm.epsilon
        if packed:
            op.matrix = packed.matrix
            self._referents.append(packed)
        self.ops.append(op)
        return output

    def pointer(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        assert tensor.dtype == torch.float32 and tensor.stride(-1) == 1
        self._referents.append(tensor)
        return tensor.data_ptr()

    def buffer(self, width: int, selected: bool) -> Buffer:
        # Whole panels, plus a cache line so that one column's rows spread over the cache's sets.
        stride = width + -width % PANEL + 16
        spare = self._spare[stride]
        if not spare:
            spare.append(untouched_zeros((self._max_tokens, stride), np.float32))
            self._referents.append(spare[0])
        buffer = Buffer(spare.pop(), width, selected)
        weakref.finalize(buffer, spare.append, buffer.memory)
        return buffer


class NativeKernels:
    device, dtype = torch.device("cpu"), torch.float32
    _recording: Recording

    def __init__(self, instruction_set: str, threads: int) -> None:
        self.name = instruction_set
        self._library = abi.load(instruction_set)
        self._context = self._library.td_open(threads)
        self._close = weakref.finalize(self, _close, self._library, self._context, os.getpid())
        self._close.atexit = False  # the engine's thread may be in the middle of a step
        self._arena = Arena()

    def vector(self, values: Tensor) -> Tensor:
        return values.to(torch.float32, copy=True)

    def pack(self, weight: Tensor, precision: Precision) -> Packed:
        weight = weight.contiguous()
        source = abi.Matrix(weight.data_ptr(), FLOAT_FORMATS[weight.dtype], *weight.shape)
        matrix = abi.Matrix(None, self._format(weight.dtype, precision), *weight.shape)
        memory = self._arena.take(self._library.td_packed_bytes(matrix))
        matrix.data = memory.ctypes.data
        self._library.td_pack(self._context, source, matrix)
        return Packed(matrix, memory, len(weight))

    def _format(self, dtype: torch.dtype, precision: Precision) -> Format:
        if precision == "int8":
            return Format.FIXED8
        # The portable build has no int16 dot product, so floats are faster there.
        if precision == "fast" and dtype == torch.bfloat16 and self.name != "portable":
            return Format.FIXED12
        return FLOAT_FORMATS[dtype]

    def pack_gated(self, gate: Tensor, up: Tensor, precision: Precision) -> Packed:
        half, (width, inputs) = PANEL // 2, gate.shape
        if padding := -width % half:
            gate, up = (functional.pad(weight, (0, 0, 0, padding)) for weight in (gate, up))
        interleaved = torch.cat([gate.reshape(-1, half, inputs), up.reshape(-1, half, inputs)], 1)
        packed = self.pack(interleaved.view(-1, inputs), precision)
        return Packed(packed.matrix, packed.memory, width)

    def compile(self, model: Callable[[], Buffer], max_tokens: int) -> Forward:
        recording = self._recording = Recording(max_tokens)
        result = model()
        del self._recording
        cuts = [0, *(exchange[0] for exchange in recording.exchanges), len(recording.ops)]
        parts = [(abi.Op * (b - a))(*recording.ops[a:b]) for a, b in pairwise(cuts)]

        def forward(batch: Batch) -> NDArray[np.float32]:
            tokens, logit_count = len(batch.token_ids), len(batch.logit_rows)
            assert tokens <= max_tokens and self._close.alive
            native = abi.Batch(
                tokens,
                len(batch.block_tables),
                logit_count,
                batch.block_tables.shape[1],
                batch.masks.shape[1],
                **{name: array.ctypes.data for name, array in vars(batch).items()},
            )
            for ops, (_, x, selected, work) in zip(parts, recording.exchanges, strict=False):
                self._library.td_run(self._context, ops, len(ops), native)
                if len(rows := x[: logit_count if selected else tokens]):
                    work(shared := rows.contiguous())
                    rows.copy_(shared)
            self._library.td_run(self._context, parts[-1], len(parts[-1]), native)
            return result.memory[: logit_count if result.selected else tokens, : result.width]

        return forward

    def embed(self, table: Packed) -> Buffer:
        return self._recording.add(Kind.EMBED, table.matrix.inputs, packed=table)

    def rotary(self, frequencies: Tensor) -> Buffer:
        dim = 2 * len(frequencies)
        return self._recording.add(
            Kind.ROTARY,
            dim,
            frequencies=self._recording.pointer(frequencies),
            attention=abi.Attention(head_dim=dim),
        )

    def linear(
        self,
        x: Buffer,
        layer: Linear[Packed],
        *,
        norm: Norm | None = None,
        residual: Buffer | None = None,
    ) -> Buffer:
        width = layer.matrix.width
        bias = None if layer.bias is None else functional.pad(layer.bias, (0, -width % PANEL))
        return self._recording.add(
            Kind.LINEAR,
            width,
            x,
            packed=layer.matrix,
            norm=norm,
            extra=residual,
            bias=self._recording.pointer(bias),
        )

    def gated(self, x: Buffer, matrix: Packed, norm: Norm) -> Buffer:
        return self._recording.add(Kind.GATED, matrix.width, x, packed=matrix, norm=norm)

    def attention(
        self, qkv: Buffer, angles: Buffer | None, cache: Tensor, spec: Attention
    ) -> Buffer:
        if spec.head_dim > abi.MAX_HEAD_DIM:
            raise ModelError(f"head_dim {spec.head_dim} is above the limit, {abi.MAX_HEAD_DIM}.")
        pointer, norms = self._recording.pointer, (spec.query_norm, spec.key_norm)
        attention = abi.Attention(
            pointer(cache),
            cache.stride(0),
            spec.block_size(cache),
            spec.heads,
            spec.kv_heads,
            spec.head_dim,
            spec.window or 0,
            spec.score_scale,
            spec.softcap or 0,
            *(pointer(norm.weight) if norm else None for norm in norms),
        )
        return self._recording.add(
            Kind.ATTENTION,
            spec.heads * spec.head_dim,
            qkv,
            extra=angles,
            attention=attention,
            epsilon=spec.key_norm.epsilon if spec.key_norm else 0,
        )

    def select(self, x: Buffer) -> Buffer:
        return self._recording.add(Kind.SELECT, x.width, x)

    def head(self, x: Buffer, matrix: Packed, norm: Norm) -> Buffer:
        return self._recording.add(Kind.HEAD, matrix.width, x, packed=matrix, norm=norm)

    def empty(self, width: int) -> Buffer:
        return self._recording.buffer(width, selected=False)

    def exchange(self, x: Buffer, work: Callable[[Tensor], object]) -> Buffer:
        rows = torch.from_numpy(x.memory)[:, : x.width]
        self._recording.exchanges.append((len(self._recording.ops), rows, x.selected, work))
        return x

    def close(self) -> None:
        self._close()


def _close(library: Any, context: int, process: int) -> None:
    if os.getpid() == process:  # a forked child has no threads to join
        library.td_close(context)
