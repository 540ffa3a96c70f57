"""SigLIP's encoder, which Idefics3 and Gemma 3 share."""

from collections.abc import Callable
from typing import Any

from typedraft.engine.models.layers import Rows
from typedraft.engine.models.packer import WeightPacker
from typedraft.engine.models.vision.encoder import EncoderLoader, Floats, LayerNames, Program

FIRST_WEIGHT = "embeddings.patch_embedding.weight"
NAMES = LayerNames(
    "layer_norm1",
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.out_proj",
    "layer_norm2",
    "mlp.fc1",
    "mlp.fc2",
)


def load_siglip(
    packer: WeightPacker, prefix: str, config: Any, position_ids: Any = slice(None)
) -> Callable[[Floats], Floats]:
    """From a tile's patches to a row for each."""
    k, width, size = packer.kernels, config.hidden_size, config.patch_size
    count, loader = (
        (config.image_size // size) ** 2,
        EncoderLoader(packer, width, config.layer_norm_eps),
    )
    embedding = loader.patch_embedding(f"{prefix}.embeddings.patch_embedding", 3, size, size)
    table = packer.values(f"{prefix}.embeddings.position_embedding.weight", count, width)
    prefixes = [f"{prefix}.encoder.layers.{n}" for n in range(config.num_hidden_layers)]
    layers = loader.layers(prefixes, NAMES, config, config.num_attention_heads, count)
    norm = loader.norm(f"{prefix}.post_layernorm")

    def model(patches: Rows, positions: Rows) -> list[Rows]:
        return [k.layer_norm(layers(k.linear(patches, embedding, residual=positions))[0], norm)]

    program = Program(packer, [3 * size * size, width], count, model)
    return lambda patches: program(patches, table[position_ids])[0]
