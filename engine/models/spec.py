"""The shape of a model, from its config.json, and which code runs it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from typedraft.decoding.errors import ModelError
from typedraft.engine.models.shard import Shard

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
    frequencies: Tensor | None
    """Of RoPE on the tuned path. None for a model that runs on transformers' code."""

    def part(self, shard: Shard) -> "ModelSpec":
        kv_heads = len(range(self.kv_heads)[shard.columns(self.kv_heads)])
        return replace(
            self,
            heads=self.heads // self.kv_heads * kv_heads,
            kv_heads=kv_heads,
            intermediate=len(range(self.intermediate)[shard.columns(self.intermediate)]),
            windows=self.windows[shard.layers(self.layers)],
        )

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def kv_values_per_token(self) -> int:
        return self.layers * self.kv_heads * 2 * self.head_dim

    @property
    def attention_parity(self) -> int:
        """The context length at which a token's attention takes as many multiplications as its
        linear layers."""
        width = self.heads * self.head_dim
        columns = 2 * width + 2 * self.kv_heads * self.head_dim + 3 * self.intermediate
        return self.hidden * columns // (2 * width)


def refusal(name: str, reason: str) -> ModelError:
    return ModelError(f"Cannot run {name!r}: {reason}.")


def read_spec(name: str, whole: Any) -> ModelSpec:
    """Takes transformers' config. Refuses what neither path would compute rightly."""
    config = whole.get_text_config()
    if getattr(whole, "quantization_config", None):
        raise refusal(
            name, 'it is quantized. Load the ordinary checkpoint with quantization="int8"'
        )
    if whole.is_encoder_decoder:
        raise refusal(name, "it is an encoder-decoder model, and typedraft runs decoder-only ones")
    if not isinstance(heads := getattr(config, "num_attention_heads", None), int):
        raise refusal(
            name, "it has no attention heads. State-space models have no KV cache to page"
        )
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if others := set(kinds) - {"sliding_attention", "full_attention"}:
        raise refusal(name, f"its {min(others)} layers are not supported")
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if heads % kv_heads:
        raise refusal(name, f"{heads} heads cannot share {kv_heads} KV heads")
    if not (context := getattr(config, "max_position_embeddings", None)):
        raise refusal(name, "its positions are neither learnt nor rotary (ALiBi is not supported)")
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this, the whole batch would switch frequencies
        context = rope.get("original_max_position_embeddings", context)
    window = None if config.model_type == "llama" else getattr(config, "sliding_window", None)
    tuned = (
        whole.model_type in FAMILIES
        and config.hidden_act == "silu"
        and not getattr(config, "mlp_bias", False)
        and rope["rope_type"] in ("default", "linear", "llama3")
        and rope.get("partial_rotary_factor", 1) == 1
        and head_dim % 2 == 0
    )
    intermediate = getattr(config, "intermediate_size", None)
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=intermediate if isinstance(intermediate, int) else 4 * config.hidden_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=context,
        epsilon=getattr(config, "rms_norm_eps", 0),
        tied=getattr(whole, "tie_word_embeddings", False),
        windows=tuple((window or None) if kind == "sliding_attention" else None for kind in kinds),
        frequencies=_frequencies(rope, head_dim) if tuned else None,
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
