"""Mistral: Llama with a sliding window."""

from typedraft.engine.models.config import Config, read_model, read_window
from typedraft.engine.models.families import Family, llama
from typedraft.engine.models.spec import LayerSpec


def layer(config: Config, index: int) -> LayerSpec:
    return llama.layer(config, index, window=read_window(config, index))


MISTRAL = Family(lambda config: read_model(config, layer))
