"""SmolLM3: Llama with no RoPE in every fourth layer."""

from typedraft.engine.models.config import Config, read_model, read_window
from typedraft.engine.models.families import Family, llama
from typedraft.engine.models.spec import LayerSpec


def layer(config: Config, index: int) -> LayerSpec:
    window = read_window(config, index) if config.use_sliding_window else None
    if config.no_rope_layers[index]:  # despite its name, this marks the layers that have RoPE
        return llama.layer(config, index, window=window)
    return llama.layer(config, index, window=window, rope=None)


SMOLLM3 = Family(lambda config: read_model(config, layer), defaults=llama.DEFAULTS)
