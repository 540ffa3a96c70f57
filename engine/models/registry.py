"""From a config's `model_type` to its family, or else to transformers' own code."""

import contextlib
from dataclasses import replace
from typing import Any

from typedraft.engine.models.config import Config, read_heads, read_model, read_window
from typedraft.engine.models.families import Family, llama, mistral, qwen, smollm3
from typedraft.engine.models.spec import LayerSpec, MlpSpec, ModelSpec, UnsupportedError, refusal

FAMILIES: dict[str, Family] = {
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "smollm3": smollm3.SMOLLM3,
}


def identify(name: str, whole: Any) -> tuple[Family | None, ModelSpec]:
    """Takes transformers' config. With no family, the spec says only what the cache must hold."""
    config = whole.get_text_config()
    _check_decoder(name, whole, config)
    if family := FAMILIES.get(whole.model_type):
        with contextlib.suppress(UnsupportedError):
            return family, family.spec(config)
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {"sliding_attention", "full_attention"}:
        raise refusal(name, f"its {min(others)} layers are not supported")
    return None, read_model(config, _unknown_layer)


def _check_decoder(name: str, whole: Any, config: Config) -> None:
    """Refuses what neither a family nor transformers' code would compute rightly."""
    if getattr(whole, "quantization_config", None):
        raise refusal(
            name, 'it is quantized. Load the ordinary checkpoint with quantization="int8"'
        )
    if whole.is_encoder_decoder:
        raise refusal(name, "it is an encoder-decoder model, and typedraft runs decoder-only ones")
    if not isinstance(getattr(config, "num_attention_heads", None), int):
        raise refusal(
            name, "it has no attention heads. State-space models have no KV cache to page"
        )
    attention = read_heads(config)
    if attention.heads % attention.kv_heads:
        raise refusal(name, f"{attention.heads} heads cannot share {attention.kv_heads} KV heads")
    if not getattr(config, "max_position_embeddings", None):
        raise refusal(name, "its positions are neither learnt nor rotary (ALiBi is not supported)")


def _unknown_layer(config: Config, index: int) -> LayerSpec:
    window = None if config.model_type == "llama" else read_window(config, index)
    width = getattr(config, "intermediate_size", None)
    mlp = MlpSpec(width if isinstance(width, int) else 4 * config.hidden_size)
    return LayerSpec(index, replace(read_heads(config), window=window), mlp)
