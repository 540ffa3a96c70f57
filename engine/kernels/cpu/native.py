"""The native CPU kernels.

`compile` runs the model once and records its operations. A step replays the record in one call, so
it neither runs Python nor waits for the GIL between layers.
"""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from typedraft.decoding.errors import ModelError
from typedraft.engine.kernels.cpu import abi
from typedraft.engine.kernels.cpu.abi import PANEL, Format, Kind
from typedraft.engine.kernels.cpu.packing import Packed, Packer, gated_order
from typedraft.engine.kernels.cpu.recording import Buffer, Exchange, Recording
from typedraft.engine.kernels.interface import (
    Activation,
    Attention,
    Batch,
    Experts,
    Forward,
    LayerNorm,
    Linear,
    Norm,
    Outputs,
    Precision,
    Recurrence,
)
from typedraft.engine.kernels.stored import FLOAT_TYPES, Array, LowRank, Stored
from typedraft.engine.memory import untouched_zeros


class NativeKernels:
    device = "cpu"
    is_asynchronous = False
    weight_bytes = None
    _recording: Recording

    def __init__(self, instruction_set: str, threads: int, cache_dtype: str = "float32") -> None:
        self.name, self.cache_dtype = instruction_set, cache_dtype
        self._library = abi.load(instruction_set)
        self._context = self._library.td_open(threads)
        self._close = weakref.finalize(self, _close, self._library, self._context, os.getpid())
        self._close.atexit = False  # the engine's thread may be in the middle of a step
        self._packer = Packer(instruction_set, self._library, self._context)

    def vector(self, values: Array) -> Array:
        """With zeros after it, since the kernels read whole panels."""
        return np.pad(values.astype(np.float32).ravel(), (0, PANEL))[:-PANEL].reshape(values.shape)

    def pages(self, shape: tuple[int, int], dtype: str) -> Array:
        return untouched_zeros(shape, FLOAT_TYPES[dtype])

    def pack(self, weights: Sequence[Stored], precision: Precision) -> Packed:
        return self._packer.pack(weights, precision)

    def pack_gated(self, gate: Stored, up: Stored, precision: Precision) -> Packed:
        return self._packer.pack_gated(gate, up, precision)

    def pack_loras(
        self, matrix: Packed, changes: Sequence[Sequence[LowRank]], *, gated: bool, exact: bool
    ) -> object:
        return self._packer.pack_loras(matrix, changes, gated=gated, exact=exact)

    def compile(self, model: Callable[[], Outputs[Buffer]], max_tokens: int) -> Forward:
        recording = self._recording = Recording(max_tokens)
        outputs = model()
        del self._recording
        cuts = [0, *(exchange.ops_before for exchange in recording.exchanges), len(recording.ops)]
        parts = [(abi.Op * (b - a))(*recording.ops[a:b]) for a, b in pairwise(cuts)]

        def forward(batch: Batch) -> Outputs[NDArray[np.float32]]:
            tokens, logit_count = len(batch.token_ids), len(batch.logit_rows)
            assert tokens <= max_tokens and self._close.alive
            native = abi.Batch(
                tokens,
                len(batch.block_tables),
                logit_count,
                batch.block_tables.shape[1],
                batch.masks.shape[1],
                **{name: x.ctypes.data for name, x in vars(batch).items() if x is not None},
            )
            for ops, (_, x, selected, work) in zip(parts, recording.exchanges, strict=False):
                self._library.td_run(self._context, ops, len(ops), native)
                _share(x[: logit_count if selected else tokens], work)
            self._library.td_run(self._context, parts[-1], len(parts[-1]), native)
            return outputs.map(
                lambda x: x.memory[: logit_count if x.selected else tokens, : x.width]
            )

        return forward

    def embed(self, table: Packed) -> Buffer:
        return self._recording.add(Kind.EMBED, table.parts[0].inputs, packed=table)

    def rotary(
        self, frequencies: Array, magnitude: float = 1.0, axes: Array | None = None
    ) -> Buffer:
        pointer = self._recording.pointer
        fields: dict[str, Any] = {"frequencies": pointer(frequencies), "axes": pointer(axes)}
        return self._recording.add(Kind.ROTARY, 2 * len(frequencies), scale=magnitude, **fields)

    def pictures(self, x: Buffer, part: int, parts: int) -> Buffer:
        op = abi.Op(kind=Kind.PICTURES, selected=x.selected, input=x.rows(), part=part, parts=parts)
        self._recording.ops.append(op)
        return x

    def layer_norm(self, x: Buffer, norm: LayerNorm) -> Buffer:
        return self._recording.add(Kind.LAYER_NORM, x.width, x, norm=norm, bias=norm.bias)

    def activated(
        self, x: Buffer, layer: Linear[Packed], norm: Norm | None, activation: Activation
    ) -> Buffer:
        return self._product(Kind.LINEAR, x, layer, norm=norm, activation=activation)

    def linear(
        self,
        x: Buffer,
        layer: Linear[Packed],
        *,
        norm: Norm | None = None,
        residual: Buffer | None = None,
    ) -> Buffer:
        return self._product(Kind.LINEAR, x, layer, norm=norm, extra=residual)

    def gated(
        self, x: Buffer, layer: Linear[Packed], norm: Norm, activation: Activation = "silu"
    ) -> Buffer:
        return self._product(Kind.GATED, x, layer, norm=norm, activation=activation)

    def add(
        self,
        x: Buffer,
        *,
        norm: Norm | None = None,
        scale: float = 1.0,
        residual: Buffer | None = None,
    ) -> Buffer:
        fields: dict[str, Any] = {"scale": scale, "groups": norm.groups if norm else 1}
        return self._recording.add(Kind.ADD, x.width, x, norm=norm, extra=residual, **fields)

    def multiply(self, x: Buffer, gate: Buffer, activation: Activation) -> Buffer:
        return self._recording.add(Kind.MULTIPLY, x.width, x, extra=gate, activation=activation)

    def experts(self, x: Buffer, logits: Buffer, experts: Experts[Packed], norm: Norm) -> Buffer:
        routing, pointer = experts.routing, self._recording.pointer
        inner = experts.gate_up_biases
        if inner is not None and experts.gated:
            inner = inner[:, gated_order(inner.shape[1] // 2)]
        routed = abi.Experts(
            self._matrices(experts.gate_up),
            self._matrices(experts.down),
            *(len(experts.down), experts.chosen, experts.gated),
            *(routing.sigmoid, routing.renormalise, routing.weighs_inputs, routing.epsilon),
            *(pointer(experts.scales), pointer(experts.choice_bias)),
            *(self._biases(inner), self._biases(experts.down_biases)),
        )
        fields: dict[str, Any] = {"activation": experts.activation, "scale": experts.limit}
        fields["experts"] = routed
        return self._recording.add(Kind.EXPERTS, x.width, x, norm=norm, extra=logits, **fields)

    def attention(
        self, qkv: Buffer, angles: Buffer | None, cache: Array, spec: Attention
    ) -> Buffer:
        if spec.head_dim > abi.MAX_HEAD_DIM:
            raise ModelError(f"head_dim {spec.head_dim} is above the limit, {abi.MAX_HEAD_DIM}.")
        norms = (spec.query_norm, spec.key_norm, spec.value_norm)
        attention = abi.Attention(
            *(spec.heads, spec.kv_heads, spec.head_dim, spec.window or 0, spec.chunk or 0),
            spec.shares_keys,
            *(spec.score_scale, spec.softcap or 0, *(spec.growth or (0, 1)), spec.growth_offset),
            *(self._recording.pointer(norm.weight) if norm else None for norm in norms),
            self._recording.pointer(spec.sinks),
        )
        return self._recording.add(
            Kind.ATTENTION,
            spec.heads * spec.head_dim,
            qkv,
            extra=angles,
            cache=self._cache(cache, 2 * spec.kv_heads * spec.head_dim),
            attention=attention,
            epsilon=spec.epsilon,
        )

    def convolve(self, x: Buffer, taps: Array, cache: Array) -> Buffer:
        recurrence = abi.Recurrence(self._recording.pointer(taps), len(taps))
        return self._recording.add(
            Kind.CONVOLVE, x.width, x, cache=self._cache(cache, x.width), recurrence=recurrence
        )

    def scan(
        self, qkv: Buffer, gates: Buffer, cache: Array, states: Array, net: Recurrence
    ) -> Buffer:
        pointer = self._recording.pointer
        recurrence = abi.Recurrence(
            *(pointer(net.taps), len(net.taps)),
            *(net.key_heads, net.value_heads, net.key_dim, net.value_dim, net.tiled),
            *(pointer(net.decay_rates), pointer(net.time_bias), pointer(net.skips)),
            *(pointer(states), states.strides[0] // states.itemsize),
        )
        return self._recording.add(
            Kind.SCAN,
            net.value_heads * net.value_dim,
            qkv,
            norm=net.norm,
            bias=net.bias,
            extra=gates,
            activation="silu",
            cache=self._cache(cache, qkv.width + gates.width),
            recurrence=recurrence,
        )

    def select(self, x: Buffer) -> Buffer:
        return self._recording.add(Kind.SELECT, x.width, x)

    def head(
        self, x: Buffer, layer: Linear[Packed], norm: Norm, softcap: float | None = None
    ) -> Buffer:
        return self._product(Kind.HEAD, x, layer, norm=norm, scale=softcap or 0)

    def empty(self, width: int) -> Buffer:
        return self._recording.buffer(width, selected=False)

    def given(self, rows: NDArray[np.float32], width: int) -> Buffer:
        self._recording.referents.append(rows)
        return Buffer(rows, width, selected=False)

    def exchange(self, x: Buffer, work: Callable[[Any], object]) -> Buffer:
        rows = x.memory[:, : x.width]
        self._recording.exchanges.append(Exchange(len(self._recording.ops), rows, x.selected, work))
        return x

    def close(self) -> None:
        self._close()

    def _product(self, kind: Kind, x: Buffer, layer: Linear[Packed], **fields: Any) -> Buffer:
        fields |= {"packed": layer.matrix, "bias": layer.bias, "loras": layer.loras}
        return self._recording.add(kind, layer.matrix.width, x, **fields)

    def _cache(self, pages: Array, token_width: int) -> abi.Cache:
        return abi.Cache(
            self._recording.pointer(pages),
            Format[pages.dtype.name.upper()],
            pages.strides[0] // pages.itemsize,
            pages.shape[1] // token_width,
        )

    def _biases(self, rows: Array | None) -> ctypes.Array[ctypes.c_void_p] | None:
        if rows is None:
            return None
        pointers = [self._recording.pointer(self.vector(row)) for row in rows]
        self._recording.referents.append(biases := (ctypes.c_void_p * len(rows))(*pointers))
        return biases

    def _matrices(self, experts: Sequence[Packed]) -> ctypes.Array[abi.Matrix]:
        panels = [expert.parts[0] for expert in experts]
        if len({each.format for each in panels}) > 1:
            raise ModelError("The experts of one layer must all have weights of one type.")
        matrices = (abi.Matrix * len(panels))(*(each.matrix for each in panels))
        self._recording.referents += [panels, matrices]
        return matrices


def _share(rows: NDArray[np.float32], work: Callable[[Any], object]) -> None:
    import torch

    if len(rows):
        work(torch.from_numpy(shared := np.ascontiguousarray(rows)))
        rows[:] = shared


def _close(library: Any, context: int, process: int) -> None:
    if os.getpid() == process:  # a forked child has no threads to join
        library.td_close(context)
