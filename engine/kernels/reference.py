"""The kernels in plain torch: the oracle for the others, and the fallback without a compiler."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from typedraft.decoding import bitmask
from typedraft.decoding.bitmask import Bitmask
from typedraft.decoding.errors import ConfigError
from typedraft.engine.kernels.interface import Attention, Batch, Forward, Linear, Norm, Precision


class Inputs(NamedTuple):
    """A `Batch` on the kernels' device."""

    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    logit_rows: Tensor
    spans: Tensor
    """Where the spans lie among the tokens, in the form that `attention` reads."""
    block_tables: Tensor


class TorchOps:
    """The operations on tensors. Whoever runs a step sets `inputs` first."""

    name: str
    device: torch.device
    dtype: torch.dtype
    inputs: Inputs

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self.device, torch.float32, copy=True)

    def pack(self, weight: Tensor, precision: Precision) -> Tensor:
        if precision == "int8":
            raise ConfigError(
                f'quantization="int8" needs the native CPU kernels, and these are {self.name}\'s. '
                'Pass device="cpu", with typedraft installed where there is a C++ compiler.'
            )
        return weight.to(self.device, self.dtype, copy=True)

    def pack_gated(self, gate: Tensor, up: Tensor, precision: Precision) -> Tensor:
        return self.pack(torch.cat([gate, up]), precision)

    def embed(self, table: Tensor) -> Tensor:
        return functional.embedding(self.inputs.token_ids, table)

    def rotary(self, frequencies: Tensor) -> Tensor:
        angles = self.inputs.positions.float()[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], -1)

    def normalise(self, x: Tensor, norm: Norm | None) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.epsilon) if norm else x

    def linear(
        self,
        x: Tensor,
        layer: Linear[Tensor],
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        x, bias = self.normalise(x, norm), None if layer.bias is None else layer.bias.to(x.dtype)
        if residual is None:
            return functional.linear(x, layer.matrix, bias)
        return torch.addmm(residual if bias is None else residual + bias, x, layer.matrix.T)

    def gated(self, x: Tensor, matrix: Tensor, norm: Norm) -> Tensor:
        gate, up = functional.linear(self.normalise(x, norm), matrix).chunk(2, -1)
        return functional.silu(gate) * up

    def attention(
        self, qkv: Tensor, angles: Tensor | None, cache: Tensor, spec: Attention
    ) -> Tensor:
        inputs, dim, size = self.inputs, spec.head_dim, spec.block_size(cache)
        cache = torch.unflatten(cache, 1, (spec.kv_heads, 2, -1))
        heads = qkv.view(len(qkv), -1, dim)
        queries, keys, values = torch.split(heads, [spec.heads, spec.kv_heads, spec.kv_heads], 1)
        queries = _rotate(self.normalise(queries, spec.query_norm), angles)
        # Both as [blocks, block_size, kv_heads, head_dim]. Keys are stored transposed.
        key_cache = torch.unflatten(cache[:, :, 0], -1, (dim, size)).permute(0, 3, 1, 2)
        value_cache = torch.unflatten(cache[:, :, 1], -1, (size, dim)).permute(0, 2, 1, 3)
        where = inputs.slots // size, inputs.slots % size
        key_cache[where] = _rotate(self.normalise(keys, spec.key_norm), angles)
        value_cache[where] = values

        outputs = []
        for table, (start, end) in zip(
            inputs.block_tables, pairwise(inputs.spans.tolist()), strict=True
        ):
            seen = torch.arange(int(inputs.positions[end - 1]) + 1)
            distance = inputs.positions[start:end, None] - seen
            visible = (distance >= 0) & (distance < (spec.window or len(seen)))
            where = table[seen // size], seen % size
            grouped = torch.unflatten(queries[start:end], 1, (spec.kv_heads, -1))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, key_cache[where])
            scores *= spec.score_scale
            if spec.softcap:
                scores = spec.softcap * (scores / spec.softcap).tanh()
            weights = scores.masked_fill_(~visible, -torch.inf).softmax(-1)
            outputs.append(torch.einsum("hgqk,khd->qhgd", weights, value_cache[where]).flatten(1))
        return torch.cat(outputs)

    def select(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.inputs.logit_rows)

    def head(self, x: Tensor, matrix: Tensor, norm: Norm) -> Tensor:
        return self.masked(functional.linear(self.normalise(x, norm), matrix))

    def masked(self, logits: Tensor) -> Tensor:
        """Unchanged, where the executor applies the masks after the forward pass."""
        return logits

    def empty(self, width: int) -> Tensor:
        return torch.empty(len(self.inputs.token_ids), width, dtype=self.dtype, device=self.device)

    def exchange(self, x: Tensor, work: Callable[[Tensor], object]) -> Tensor:
        if len(x := x.contiguous()):
            work(x)
        return x

    def close(self) -> None:
        pass


class TorchKernels(TorchOps):
    name = "torch"
    device, dtype = torch.device("cpu"), torch.float32

    def compile(self, model: Callable[[], Tensor], max_tokens: int) -> Forward:
        def forward(batch: Batch) -> NDArray[np.float32]:
            arrays = (batch.token_ids, batch.positions, batch.slots, batch.logit_rows)
            arrays_of_spans = (batch.query_starts, batch.block_tables)
            self.inputs = Inputs(*map(torch.from_numpy, (*arrays, *arrays_of_spans)))
            self._masks: Bitmask = batch.masks
            with torch.no_grad():
                return model().numpy()

        return forward

    def masked(self, logits: Tensor) -> Tensor:
        allowed = torch.from_numpy(bitmask.to_flags(self._masks)[:, : logits.shape[1]])
        return logits.masked_fill(~allowed, -torch.inf)


def _rotate(heads: Tensor, angles: Tensor | None) -> Tensor:
    if angles is None:
        return heads
    cos, sin = angles[:, None].chunk(2, -1)
    low, high = heads.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
