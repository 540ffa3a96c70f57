"""A model's config, and the fields that all families have in common."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from typedraft.engine.kernels.interface import Activation
from typedraft.engine.models.spec import AttentionSpec, LayerSpec, ModelSpec, UnsupportedError

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu_pytorch_tanh": "gelu",
    "relu2": "squared_relu",
}


class Config:
    """A text model's config, with its fields as attributes.

    transformers takes seconds to import, so it is asked only for a field that `values` lacks.
    """

    def __init__(
        self, values: Mapping[str, Any], complete: Callable[[], Any], wanted_context: int | None
    ) -> None:
        self.values, self._complete, self.wanted_context = values, complete, wanted_context

    def __getattr__(self, name: str) -> Any:
        return self.values[name] if name in self.values else self.completed(name)

    def completed(self, name: str) -> Any:
        """As transformers has it, even if `values` has it too."""
        return getattr(self._complete(), name)


def with_rope_parameters(values: Mapping[str, Any]) -> dict[str, Any]:
    """Gathers the RoPE fields of older configs. Where they leave a doubt, transformers is asked."""
    given = dict(values.get("rope_scaling") or values.get("rope_parameters") or {})
    others = {name: value for name, value in values.items() if name != "rope_parameters"}
    if by_layer_type := [each for each in given.values() if isinstance(each, dict)]:
        is_whole = all(each.keys() >= {"rope_type", "rope_theta"} for each in by_layer_type)
        return {**others, "rope_parameters": given} if is_whole else others
    for name in ("rope_theta", "partial_rotary_factor"):
        if values.get(name) is not None:
            given.setdefault(name, values[name])
    original = "original_max_position_embeddings"
    given.setdefault("rope_type", given.get("type", "default"))
    if original in values and given["rope_type"] != "default":
        given[original] = values[original]
    is_plain = given["rope_type"] in ("default", "linear")
    is_whole = "rope_theta" in given and (is_plain or original in given)
    if is_whole and "gemma3" not in values["model_type"]:  # which has two RoPEs
        return {**others, "rope_parameters": given}
    return others


def read_model(
    config: Config, layer: Callable[[Config, int], LayerSpec], **fields: Any
) -> ModelSpec:
    """`fields` has those of `ModelSpec` that are not Llama's."""
    if "epsilon" not in fields:
        fields["epsilon"] = config.rms_norm_eps
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        context=read_context(config),
        layers=tuple(layer(config, index) for index in range(config.num_hidden_layers)),
        last_layer=config.num_hidden_layers - 1,
        tied=getattr(config, "tie_word_embeddings", False),
        **fields,
    )


def read_context(config: Config) -> int:
    """LongRoPE has other frequencies for a long context, and takes them only if one is wanted."""
    context: int = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return context
    short: int = rope.get("original_max_position_embeddings", context)
    return context if (config.wanted_context or 0) > short else short


def read_heads(config: Config) -> AttentionSpec:
    heads = config.num_attention_heads
    return AttentionSpec(
        heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
    )


def read_window(config: Config, index: int) -> int | None:
    """Where a config lists no layer types, its window holds for all layers."""
    kinds = getattr(config, "layer_types", None)
    slides = not kinds or kinds[index] == "sliding_attention"
    return (getattr(config, "sliding_window", None) or None) if slides else None


def read_activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise UnsupportedError
    return ACTIVATIONS[name]


def check_mamba(config: Config, *, plain: bool) -> None:
    """`plain` says that it has SiLU, a bias in its convolution, and none in its linear layers."""
    low, high = config.values.get("time_step_limit") or (0, math.inf)
    if not plain or low or (isinstance(high, int | float) and high < math.inf):
        raise UnsupportedError
