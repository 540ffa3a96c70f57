"""What a model may ask of its kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from typedraft.decoding.bitmask import Bitmask

Ints: TypeAlias = NDArray[np.int32]
Precision: TypeAlias = Literal["exact", "fast", "int8"]
"""float32 arithmetic on the weights as they are; 16-bit arithmetic where it is faster; int8."""

Activations = TypeVar("Activations")
Matrix = TypeVar("Matrix")


@dataclass(frozen=True)
class Batch:
    """The spans of one step, flattened."""

    token_ids: Ints
    positions: Ints
    slots: Ints
    """Where each token's key and value go: block * block_size + offset."""
    query_starts: Ints
    """Span i is tokens query_starts[i] to query_starts[i + 1]."""
    block_tables: Ints
    logit_rows: Ints
    """The tokens after which logits are wanted."""
    masks: Bitmask
    """For each logit row, the tokens that it allows."""


@dataclass(frozen=True)
class Norm:
    """RMS normalisation, with a float32 weight."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class Linear(Generic[Matrix]):
    matrix: Matrix
    bias: Tensor | None = None


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    scale: float | None = None
    softcap: float | None = None
    """Scores become softcap * tanh(score / softcap)."""

    @property
    def score_scale(self) -> float:
        return self.scale or self.head_dim**-0.5

    def block_size(self, cache: Tensor) -> int:
        return cache.shape[1] // (2 * self.kv_heads * self.head_dim)


Forward: TypeAlias = Callable[[Batch], NDArray[np.float32]]
"""Returns a row of logits for each logit row, -inf where masked, valid until the next call."""


class Kernels(Protocol[Matrix, Activations]):
    """Operations on the current batch. A kernel set raises `ModelError` on what it lacks."""

    name: str
    device: torch.device
    dtype: torch.dtype
    """Of activations and of the KV cache."""

    def vector(self, values: Tensor) -> Tensor:
        """A float32 copy, where the kernels can read it."""

    def pack(self, weight: Tensor, precision: Precision) -> Matrix:
        """Takes an [outputs, inputs] weight into the kernels' own layout."""

    def pack_gated(self, gate: Tensor, up: Tensor, precision: Precision) -> Matrix: ...

    def embed(self, table: Matrix) -> Activations: ...

    def rotary(self, frequencies: Tensor) -> Activations:
        """The cosines, then the sines, of each token's position times `frequencies`."""

    def linear(
        self,
        x: Activations,
        layer: Linear[Matrix],
        *,
        norm: Norm | None = None,
        residual: Activations | None = None,
    ) -> Activations: ...

    def gated(self, x: Activations, matrix: Matrix, norm: Norm) -> Activations:
        """silu(gate(norm(x))) * up(norm(x))"""

    def attention(
        self, qkv: Activations, angles: Activations | None, cache: Tensor, spec: Attention
    ) -> Activations:
        """Applies RoPE if there are `angles`, writes the keys and values of all spans, and attends.

        `cache` is [blocks, kv_heads * 2 * block_size * head_dim], ordered as suits the kernels.
        """

    def select(self, x: Activations) -> Activations:
        """Keeps the logit rows."""

    def head(self, x: Activations, matrix: Matrix, norm: Norm) -> Activations:
        """Logits of selected rows, masked."""

    def empty(self, width: int) -> Activations:
        """A row for each token, for `exchange` to fill."""

    def exchange(self, x: Activations, work: Callable[[Tensor], object]) -> Activations:
        """Lets `work` read and overwrite x as a contiguous tensor, to share it with other ranks."""

    def close(self) -> None: ...


@runtime_checkable
class CpuKernels(Kernels[Matrix, Activations], Protocol):
    """Kernels whose logits reach the host whole. Only a compiled model may call them."""

    def compile(self, model: Callable[[], Activations], max_tokens: int) -> Forward: ...


AnyKernels: TypeAlias = Kernels[Any, Any]
