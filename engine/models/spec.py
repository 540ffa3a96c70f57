"""The shape of a Llama-family model, from its config.json."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from typedraft.decoding.errors import ModelError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    epsilon: float
    tied: bool
    windows: tuple[int | None, ...]
    """Each layer's sliding window."""
    frequencies: Tensor

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def kv_bytes_per_token(self) -> int:
        return self.layers * self.kv_heads * 2 * self.head_dim * 4

    @property
    def attention_parity(self) -> int:
        """The context length at which a token's attention takes as many multiplications as its
        linear layers."""
        width = self.heads * self.head_dim
        columns = 2 * width + 2 * self.kv_heads * self.head_dim + 3 * self.intermediate
        return self.hidden * columns // (2 * width)


def read_spec(name: str, raw: dict[str, Any]) -> ModelSpec:
    """Refuses whatever the model definition would compute wrongly."""
    from transformers import AutoConfig

    def refuse(reason: str) -> ModelError:
        return ModelError(f"Cannot run {name!r}: {reason}.")

    if (family := raw.get("model_type")) not in FAMILIES:
        raise refuse(f"its model_type is {family!r}, and typedraft runs {', '.join(FAMILIES)}")
    if raw.get("quantization_config"):
        raise refuse('it is quantized. Load the ordinary checkpoint with quantization="int8"')
    try:
        config = AutoConfig.for_model(**raw)
    except Exception as error:
        raise refuse(f"its config.json is invalid ({error})") from error
    if config.hidden_act != "silu":
        raise refuse(f"its activation is {config.hidden_act!r}, not 'silu'")
    if raw.get("mlp_bias") or raw.get("rope_interleaved"):
        raise refuse("mlp_bias and rope_interleaved are not supported")
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if heads % kv_heads or head_dim % 2:
        raise refuse(f"{heads} heads of size {head_dim} cannot share {kv_heads} KV heads")
    rope = config.rope_parameters
    if rope["rope_type"] not in ("default", "linear", "llama3"):
        raise refuse(f"its RoPE scaling, {rope['rope_type']!r}, is not supported")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise refuse("partial rotary embeddings are not supported")

    window = None if family == "llama" else config.sliding_window
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=config.max_position_embeddings,
        epsilon=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
        frequencies=_frequencies(rope, head_dim),
    )


def _frequencies(rope: dict[str, Any], head_dim: int) -> Tensor:
    base: Tensor = 1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if rope["rope_type"] == "default":
        return base
    slowed: Tensor = base / rope["factor"]
    if rope["rope_type"] == "linear":
        return slowed
    # Llama 3 slows the waves that turn less than `low` times in the original context, keeps those
    # that turn more than `high` times, and blends between.
    turns = rope["original_max_position_embeddings"] * base / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return torch.lerp(slowed, base, ((turns - low) / (high - low)).clamp(0, 1))
