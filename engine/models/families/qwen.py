"""Qwen2 and 2.5 have biases, which the decoder finds by itself. Qwen3 norms queries and keys."""

from typedraft.engine.models.config import Config, read_model, read_window
from typedraft.engine.models.families import Family, llama
from typedraft.engine.models.spec import LayerSpec


def qwen2_layer(config: Config, index: int) -> LayerSpec:
    return llama.layer(config, index, window=read_window(config, index))


def qwen3_layer(config: Config, index: int) -> LayerSpec:
    return llama.layer(config, index, window=read_window(config, index), qk_norm=True)


QWEN2 = Family(lambda config: read_model(config, qwen2_layer))
QWEN3 = Family(lambda config: read_model(config, qwen3_layer))
