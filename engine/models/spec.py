"""What a model computes, layer by layer, with no weights."""

from dataclasses import dataclass

from torch import Tensor

from typedraft.decoding.errors import ModelError


class UnsupportedError(Exception):
    """The config asks for something that the decoder lacks, so transformers' code has to run it."""


def refusal(name: str, reason: str) -> ModelError:
    return ModelError(f"Cannot run {name!r}: {reason}.")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """In radians for each position. Each turns one pair of a head's dimensions."""


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None = None
    window: int | None = None
    qk_norm: bool = False
    scale: float | None = None
    """Of the scores. By default, 1 / sqrt(head_dim)."""
    softcap: float | None = None

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def cache_width(self) -> int:
        """The values that the paged cache holds for each token."""
        return 2 * self.key_width

    @property
    def weight_rows(self) -> int:
        """How many weights a token meets, in rows of the hidden size."""
        return 2 * self.query_width + 2 * self.key_width


@dataclass(frozen=True)
class MlpSpec:
    width: int

    @property
    def weight_rows(self) -> int:
        return 3 * self.width


@dataclass(frozen=True)
class LayerSpec:
    index: int
    """In the whole model, of which a pipeline stage has only some layers."""
    mixer: AttentionSpec
    """The part that mixes tokens."""
    mlp: MlpSpec

    @property
    def name(self) -> str:
        """What the names of its weights begin with."""
        return f"model.layers.{self.index}"


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    context: int
    layers: tuple[LayerSpec, ...]
    last_layer: int
    """The index of the whole model's last layer."""
    epsilon: float = 0.0
    tied: bool = False
    """Whether the output head is the embedding table."""
    has_embedding: bool = True
    has_head: bool = True

    @property
    def cache_width(self) -> int:
        return sum(layer.mixer.cache_width for layer in self.layers)

    def split_cache(self, cache: Tensor) -> dict[int, Tensor]:
        """From [blocks, block_size * cache_width] to each layer's columns, by its index."""
        block_size = cache.shape[1] // self.cache_width
        widths = [block_size * layer.mixer.cache_width for layer in self.layers]
        parts = cache.split_with_sizes(widths, 1)
        return {layer.index: part for layer, part in zip(self.layers, parts, strict=True)}

    @property
    def attention_parity(self) -> int:
        """The context length at which a token's attention takes as many multiplications as its
        linear layers."""
        rows = sum(layer.mixer.weight_rows + layer.mlp.weight_rows for layer in self.layers)
        per_position = sum(2 * layer.mixer.query_width for layer in self.layers)
        return self.hidden_size * rows // per_position
