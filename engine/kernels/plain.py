"""The kernels in plain torch: the oracle for the others, and the fallback without a compiler."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from typedraft.decoding import bitmask
from typedraft.decoding.errors import ConfigError
from typedraft.engine.kernels.interface import Attention, Batch, Forward, Linear, Norm, Precision


def _normalise(x: Tensor, norm: Norm | None) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.epsilon) if norm else x


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, -1)
    low, high = heads.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


class TorchKernels:
    name = "torch"
    _batch: Batch

    def pack(self, weight: Tensor, precision: Precision) -> Tensor:
        if precision == "int8":
            raise ConfigError(
                'quantization="int8" needs the native kernels. '
                "Install a C++ compiler and reinstall typedraft."
            )
        return weight.to(torch.float32, copy=True)

    def pack_gated(self, gate: Tensor, up: Tensor, precision: Precision) -> Tensor:
        return self.pack(torch.cat([gate, up]), precision)

    def compile(self, model: Callable[[], Tensor], max_tokens: int) -> Forward:
        def forward(batch: Batch) -> NDArray[np.float32]:
            self._batch = batch
            with torch.no_grad():
                return model().numpy()

        return forward

    def embed(self, table: Tensor) -> Tensor:
        return table[torch.from_numpy(self._batch.token_ids)]

    def rotary(self, frequencies: Tensor) -> Tensor:
        angles = torch.from_numpy(self._batch.positions).float()[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], -1)

    def linear(
        self,
        x: Tensor,
        layer: Linear[Tensor],
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        y = functional.linear(_normalise(x, norm), layer.matrix, layer.bias)
        return y if residual is None else residual + y

    def gated(self, x: Tensor, matrix: Tensor, norm: Norm) -> Tensor:
        gate, up = functional.linear(_normalise(x, norm), matrix).chunk(2, -1)
        return functional.silu(gate) * up

    def attention(self, qkv: Tensor, angles: Tensor, cache: Tensor, spec: Attention) -> Tensor:
        batch, dim = self._batch, spec.head_dim
        size = cache.shape[-1] // dim
        heads = qkv.view(len(qkv), -1, dim)
        queries, keys, values = torch.split(heads, [spec.heads, spec.kv_heads, spec.kv_heads], 1)
        queries = _rotate(_normalise(queries, spec.query_norm), angles)
        # Both as [blocks, block_size, kv_heads, head_dim].
        key_cache = torch.unflatten(cache[:, :, 0], -1, (dim, size)).permute(0, 3, 1, 2)
        value_cache = torch.unflatten(cache[:, :, 1], -1, (size, dim)).permute(0, 2, 1, 3)
        slots = torch.from_numpy(batch.slots)
        key_cache[slots // size, slots % size] = _rotate(_normalise(keys, spec.key_norm), angles)
        value_cache[slots // size, slots % size] = values

        outputs = []
        for table, (start, end) in zip(
            torch.from_numpy(batch.block_tables), pairwise(batch.query_starts), strict=True
        ):
            seen = torch.arange(int(batch.positions[end - 1]) + 1)
            distance = torch.from_numpy(batch.positions[start:end])[:, None] - seen
            where = table[seen // size], seen % size
            attended = functional.scaled_dot_product_attention(
                queries[start:end].transpose(0, 1),
                key_cache[where].transpose(0, 1),
                value_cache[where].transpose(0, 1),
                (distance >= 0) & (distance < (spec.window or len(seen))),
                enable_gqa=True,
            )
            outputs.append(attended.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def select(self, x: Tensor) -> Tensor:
        return x[torch.from_numpy(self._batch.logit_rows)]

    def head(self, x: Tensor, matrix: Tensor, norm: Norm) -> Tensor:
        allowed = torch.from_numpy(bitmask.to_flags(self._batch.masks)[:, : len(matrix)])
        return functional.linear(_normalise(x, norm), matrix).masked_fill(~allowed, -torch.inf)

    def close(self) -> None:
        pass
