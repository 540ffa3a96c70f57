"""What a model may ask of its kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import (
    Any,
    Generic,
    Literal,
    NamedTuple,
    Protocol,
    TypeAlias,
    TypeVar,
    runtime_checkable,
)

import numpy as np
from numpy.typing import NDArray

from typedraft.decoding.bitmask import Bitmask
from typedraft.engine.kernels.stored import Array, LowRank, Stored

Ints: TypeAlias = NDArray[np.int32]
Precision: TypeAlias = Literal["exact", "fast", "int8", "int5", "int4"]
"""float32 arithmetic on the weights as they are; integer arithmetic where it is faster; or float
weights rounded to so many bits."""
Activation: TypeAlias = Literal[
    "identity", "silu", "gelu", "sigmoid", "exact_gelu", "squared_relu", "clamped"
]
"""GELU is by tanh. "clamped" is gpt-oss's gate, which only experts have."""
Vector: TypeAlias = Any
"""float32 values, where the kernels can read them."""
Pages: TypeAlias = Any
"""The kernels' own kind of matrix, for a cache. It can be sliced."""

Activations = TypeVar("Activations")
Matrix = TypeVar("Matrix")


@dataclass(frozen=True)
class Batch:
    """The spans of one step, flattened."""

    token_ids: Ints
    positions: Ints
    """A span's tokens take places in its blocks that count on from its first position. Each sees
    the places before its position, and its own. Only for a leaf are the two not the same."""
    slots: Ints
    """Where each token's key and value go: block * block_size + offset."""
    query_starts: Ints
    """Span i is tokens query_starts[i] to query_starts[i + 1]."""
    block_tables: Ints
    logit_rows: Ints
    """The tokens after which logits are wanted."""
    masks: Bitmask
    """For each logit row, the tokens that it allows."""
    scans: Ints
    """If the model has recurrent states, for each span: the slot of its saved state or -1, how many
    tokens that state holds, and how many it is to hold after the step."""
    adapters: Ints
    """For each token, the index of its adapter, or -1."""
    horizons: Ints | None = None
    """For each token, the last position that it sees, if some see ahead within a picture."""
    rope_positions: Ints | None = None
    """For each token, its position on each of RoPE's three axes, if those are not all its own."""
    picture_indices: Ints | None = None
    """For each token, its row of `picture_rows`, or -1."""
    picture_rows: NDArray[np.float32] | None = None
    """[rows, parts, hidden size]"""

    @property
    def is_text(self) -> bool:
        return self.picture_rows is None and self.rope_positions is None and self.horizons is None


@dataclass(frozen=True)
class Norm:
    """RMS normalisation."""

    weight: Vector
    epsilon: float
    groups: int = 1
    """So many parts of a row are normed apart. Only `add` takes more than one."""


@dataclass(frozen=True)
class LayerNorm:
    weight: Vector
    bias: Vector
    epsilon: float


@dataclass(frozen=True)
class Linear(Generic[Matrix]):
    matrix: Matrix
    bias: Vector | None = None
    loras: Any = None
    """From `pack_loras`. Each row's own adapter adds to its sums, before any activation."""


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

    value_norm: Norm | None = None
    shares_keys: bool = False
    """Whether the input has only queries, and another layer fills the cache."""
    growth: tuple[float, int] | None = None
    """(rate, period): a query is multiplied by 1 + rate * log(1 + position // period)."""
    growth_offset: int = 0
    """Added to the position there."""
    chunk: int | None = None
    """A query sees only its own chunk of so many positions."""
    sinks: Vector | None = None
    """For each head, a score that takes a share of the weights, and has no value."""

    @property
    def score_scale(self) -> float:
        return self.scale or self.head_dim**-0.5

    @property
    def epsilon(self) -> float:
        return self.query_norm.epsilon if self.query_norm else 0.0

    def block_size(self, cache: Pages) -> int:
        return int(cache.shape[1]) // (2 * self.kv_heads * self.head_dim)


@dataclass(frozen=True)
class Recurrence:
    """A gated delta net. With `skips` it is Mamba-2, whose C, B and x are query, key and value."""

    taps: Vector
    """Of a causal convolution over queries, keys and values: [taps, channels], the oldest first."""
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: bool
    """Whether value head h reads key head h % key_heads, and not h // their ratio."""
    decay_rates: Vector
    time_bias: Vector
    norm: Norm | None
    """Of each head's output."""
    bias: Vector | None = None
    """Of the convolution."""
    skips: Vector | None = None
    """For each head, the share of its value that goes straight to its output."""


@dataclass(frozen=True)
class Routing:
    """How the chosen experts are weighed."""

    sigmoid: bool = False
    """Whether each expert is scored by itself, and not by a softmax."""
    renormalise: bool = True
    """Whether their weights are divided by their sum and `epsilon`."""
    epsilon: float = 0.0
    weighs_inputs: bool = False
    """And not the results."""


@dataclass(frozen=True)
class Experts(Generic[Matrix]):
    gate_up: Sequence[Matrix]
    down: Sequence[Matrix]
    chosen: int
    routing: Routing
    activation: Activation
    scales: Vector | None = None
    """Of each expert's weight."""
    choice_bias: Vector | None = None
    """Added to the scores for choosing, and not for weighing."""
    gated: bool = True
    """Otherwise `gate_up` is only the layer before the activation."""
    limit: float = 0.0
    """Of a clamped gate."""
    gate_up_biases: Vector | None = None
    down_biases: Vector | None = None
    """Both with a row for each expert."""


class Outputs(NamedTuple, Generic[Activations]):
    """Of a forward pass. They are valid until the next."""

    logits: Activations
    """A row for each logit row, -inf where masked."""
    hidden_states: tuple[Activations, ...] = ()
    """The input of each layer that is tapped, with a row for each token."""

    def map(self, convert: Callable[[Activations], Any]) -> "Outputs[Any]":
        return Outputs(convert(self.logits), tuple(map(convert, self.hidden_states)))


Forward: TypeAlias = Callable[[Batch], Outputs[NDArray[np.float32]]]


class Kernels(Protocol[Matrix, Activations]):
    """Operations on the current batch. A kernel set raises `ModelError` on what it lacks."""

    name: str
    device: Any
    """As torch names it."""
    cache_dtype: str
    is_asynchronous: bool
    """Whether a step runs beside the host, in memory that is set aside for it."""

    @property
    def weight_bytes(self) -> int | None:
        """Of each weight. None where `pack` picks a format, whose result can be kept on disk."""

    def vector(self, values: Array) -> Vector: ...

    def pages(self, shape: tuple[int, int], dtype: str) -> Pages: ...

    def pack(self, weights: Sequence[Stored], precision: Precision) -> Matrix:
        """Takes [outputs, inputs] weights into the kernels' own layout, their outputs in a row."""

    def pack_gated(self, gate: Stored, up: Stored, precision: Precision) -> Matrix: ...

    def pack_loras(
        self, matrix: Matrix, changes: Sequence[Sequence[LowRank]], *, gated: bool, exact: bool
    ) -> Any:
        """For each adapter, its change to each of the weights that `matrix` was packed from."""

    def embed(self, table: Matrix) -> Activations: ...

    def rotary(
        self, frequencies: Vector, magnitude: float = 1.0, axes: Vector | None = None
    ) -> Activations:
        """The cosines, then the sines, of each token's position times `frequencies`. `axes` says
        which of its `rope_positions` each frequency takes."""

    def pictures(self, x: Activations, part: int, parts: int) -> Activations:
        """For a picture's tokens, part 0 of `picture_rows` replaces x, and a later one is added.
        It may change x in place."""

    def layer_norm(self, x: Activations, norm: LayerNorm) -> Activations: ...

    def linear(
        self,
        x: Activations,
        layer: Linear[Matrix],
        *,
        norm: Norm | None = None,
        residual: Activations | None = None,
    ) -> Activations: ...

    def activated(
        self, x: Activations, layer: Linear[Matrix], norm: Norm | None, activation: Activation
    ) -> Activations:
        """activation(layer(norm(x)))"""

    def gated(
        self, x: Activations, layer: Linear[Matrix], norm: Norm, activation: Activation = "silu"
    ) -> Activations:
        """activation(gate(norm(x))) * up(norm(x))"""

    def add(
        self,
        x: Activations,
        *,
        norm: Norm | None = None,
        scale: float = 1.0,
        residual: Activations | None = None,
    ) -> Activations:
        """residual + scale * norm(x)"""

    def multiply(self, x: Activations, gate: Activations, activation: Activation) -> Activations:
        """x * activation(gate). The gate may have one column."""

    def experts(
        self, x: Activations, logits: Activations, experts: Experts[Matrix], norm: Norm
    ) -> Activations:
        """The weighted sum of the gated MLPs that each row's `logits` choose."""

    def attention(
        self, qkv: Activations, angles: Activations | None, cache: Pages, spec: Attention
    ) -> Activations:
        """Turns as many dimensions as there are `angles`, writes the keys and values of all spans,
        and attends.

        `cache` is [blocks, kv_heads * 2 * block_size * head_dim], ordered as suits the kernels.
        """

    def convolve(self, x: Activations, taps: Vector, cache: Pages) -> Activations:
        """Each column over the latest tokens. `cache` is [blocks, block_size * width]."""

    def scan(
        self, qkv: Activations, gates: Activations, cache: Pages, states: Pages, net: Recurrence
    ) -> Activations:
        """`gates` has each head's write strength if it is a delta net, and then its time step.
        `cache` pages both inputs, and `states` has a row for each slot."""

    def select(self, x: Activations) -> Activations:
        """Keeps the logit rows. After its first use in a pass, linear layers get only such rows."""

    def head(
        self, x: Activations, layer: Linear[Matrix], norm: Norm, softcap: float | None = None
    ) -> Activations:
        """Logits of selected rows, masked."""

    def empty(self, width: int) -> Activations:
        """A row for each token, for `exchange` to fill."""

    def exchange(self, x: Activations, work: Callable[[Any], object]) -> Activations:
        """Lets `work` read and overwrite x as a contiguous torch tensor, for other ranks."""

    def close(self) -> None: ...


@runtime_checkable
class CpuKernels(Kernels[Matrix, Activations], Protocol):
    """Kernels whose logits reach the host whole. Only a compiled model may call them."""

    def compile(self, model: Callable[[], Outputs[Activations]], max_tokens: int) -> Forward: ...

    def given(self, rows: NDArray[np.float32], width: int) -> Activations:
        """A row for each token, which the caller fills before each pass. It is padded past
        `width`."""


AnyKernels: TypeAlias = Kernels[Any, Any]
