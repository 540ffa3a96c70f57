"""From a config's `model_type` to its family, or else to transformers' own code."""

import contextlib
from dataclasses import replace

from typedraft.decoding.errors import ModelError
from typedraft.engine.models.config import (
    Config,
    read_heads,
    read_model,
    read_window,
    with_rope_parameters,
)
from typedraft.engine.models.families import (
    Family,
    gemma,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    llama4,
    mistral,
    nemotron_h,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
)
from typedraft.engine.models.spec import LayerSpec, MlpSpec, ModelSpec, UnsupportedError, refusal
from typedraft.engine.models.vision import with_sight
from typedraft.engine.models.weights.files import ModelFiles

FAMILIES: dict[str, Family] = {
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma4.GEMMA4,
    "gemma4_unified_text": gemma4.GEMMA4_UNIFIED,
    "gpt_oss": gpt_oss.GPT_OSS,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "granitemoehybrid": granite.GRANITE4,
    "lfm2": lfm2.LFM2,
    "lfm2_moe": lfm2.LFM2_MOE,
    "llama": llama.LLAMA,
    "llama4_text": llama4.LLAMA4,
    "ministral3": mistral.MINISTRAL3,
    "mistral": mistral.MISTRAL,
    "mixtral": mistral.MIXTRAL,
    "nemotron_h": nemotron_h.NEMOTRON_H,
    "phi3": phi3.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_vl_text": qwen.QWEN3_VL,
    "smollm3": smollm3.SMOLLM3,
}
MULTIMODAL = (
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "idefics3",
    "llama4",
    "mistral3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "smolvlm",
)
"""These pass text to their text model unchanged."""


def identify(
    files: ModelFiles, wanted_context: int | None = None
) -> tuple[Family | None, ModelSpec]:
    """With no family, the spec says only what the cache must hold."""
    try:
        with contextlib.suppress(UnsupportedError):
            return _with_family(files, wanted_context)
        return None, _without_family(files)
    except ModelError:
        raise
    except Exception as error:  # transformers' configs raise errors of their own
        raise ModelError(f"The config of {files.name!r} is invalid: {error!r}") from error


def _with_family(files: ModelFiles, wanted_context: int | None) -> tuple[Family, ModelSpec]:
    values = files.config
    if values.get("model_type") in MULTIMODAL:  # an output head in the weights still counts
        values = {**values.get("text_config", {}), "tie_word_embeddings": True}
    family = FAMILIES.get(values.get("model_type", ""))
    quantized = files.config.get("quantization_config")
    if family is None or (quantized and quantized.get("quant_method", "") != family.quantization):
        raise UnsupportedError
    values = {**family.defaults, **with_rope_parameters(values)}
    spec = family.spec(Config(values, lambda: files.model_config.get_text_config(), wanted_context))
    _check_heads(files.name, spec)
    return family, with_sight(spec, files.config)


def _without_family(files: ModelFiles) -> ModelSpec:
    """Refuses what transformers' code would not compute rightly on a paged cache."""
    name, whole = files.name, files.model_config
    config = Config({}, whole.get_text_config, None)
    if whole.model_type == "gpt_oss":
        raise refusal(name, "it differs from gpt-oss in its RoPE, its gate or its quantization")
    if getattr(whole, "quantization_config", None):
        raise refusal(
            name,
            "it is quantized in a way that typedraft does not read. "
            'Load a GGUF file, or the ordinary checkpoint with quantization="int4"',
        )
    if whole.is_encoder_decoder:
        raise refusal(name, "it is an encoder-decoder model, and typedraft runs decoder-only ones")
    if not isinstance(getattr(config, "num_attention_heads", None), int):
        raise refusal(
            name, "it has no attention heads. Of Mamba models, Granite 4 and Nemotron-H run"
        )
    if not getattr(config, "max_position_embeddings", None):
        raise refusal(name, "its positions are neither learnt nor rotary (ALiBi is not supported)")
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {"sliding_attention", "full_attention"}:
        kind = "Mamba" if hasattr(config, "mamba_d_state") else min(others)
        raise refusal(name, f"its {kind} layers are not supported")
    spec = read_model(config, _unknown_layer, epsilon=0)
    _check_heads(name, spec)
    return spec


def _check_heads(name: str, spec: ModelSpec) -> None:
    for each in spec.attentions:
        if each.heads % each.kv_heads:
            raise refusal(name, f"{each.heads} heads cannot share {each.kv_heads} KV heads")


def _unknown_layer(config: Config, index: int) -> LayerSpec:
    window = None if config.model_type == "llama" else read_window(config, index)
    width = getattr(config, "intermediate_size", None)
    mlp = MlpSpec(width if isinstance(width, int) else 4 * config.hidden_size)
    return LayerSpec(index, replace(read_heads(config), window=window), mlp)
