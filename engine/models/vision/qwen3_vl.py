"""Qwen3-VL and Qwen3.5: a picture is one tile of about its own shape. Its patches have RoPE by row
and column, and Qwen3-VL also hands on some of the middle layers' states."""

from typing import Any

import numpy as np

from typedraft.engine.models.layers import Rows
from typedraft.engine.models.packer import WeightPacker
from typedraft.engine.models.vision import Tiles, Tower
from typedraft.engine.models.vision.base import BaseVision
from typedraft.engine.models.vision.encoder import EncoderLoader, Floats, LayerNames, Program

NAMES = LayerNames("norm1", ("attn.qkv",), "attn.proj", "norm2", "mlp.linear_fc1", "mlp.linear_fc2")
MOST_PATCHES = 4096
"""A larger picture is scaled down. Attention's work grows with the square of this, and no step
can split it."""


class FamilyVision(BaseVision):
    placeholder = token = "<|image_pad|>"
    first_weight, prefixes = "patch_embed.proj.weight", ("model.visual", "visual")

    def processor_name(self) -> str:
        return "Qwen2VLImageProcessorPil"

    def cut(self, picture: Any) -> Tiles:
        vision, size = self.config.vision_config, self.processor.size
        most = min(size["longest_edge"], MOST_PATCHES * vision.patch_size**2)
        areas = {"shortest_edge": min(size["shortest_edge"], most // 2), "longest_edge": most}
        found = self.processed(picture, size=areas)
        _, rows, columns = (int(x) // vision.spatial_merge_size for x in found["image_grid_thw"][0])
        patches = np.asarray(found["pixel_values"]).astype(np.uint8)
        patches = patches.reshape(1, len(patches), 3, -1)
        return Tiles(patches, (rows, columns), self.token * (rows * columns))

    def tower(self, packer: WeightPacker) -> Tower:
        vision, k, prefix = self.config.vision_config, packer.kernels, self.prefix
        width, merged = vision.hidden_size, vision.spatial_merge_size
        loader, patch = EncoderLoader(packer, width, 1e-6), vision.patch_size
        shape = 3, vision.temporal_patch_size, patch, patch
        embedding = loader.patch_embedding(f"{prefix}.patch_embed.proj", *shape)
        table = packer.values(f"{prefix}.pos_embed.weight", vision.num_position_embeddings, width)
        half = width // vision.num_heads // 2
        theta = vision.rope_parameters["rope_theta"]
        frequencies = np.tile(theta ** -(np.arange(0, half, 2) / half), 2)
        rope = k.vector(frequencies), k.vector(np.repeat([1, 2], half // 2))
        tapped = vision.deepstack_visual_indexes if self.config.model_type == "qwen3_vl" else ()
        prefixes = [f"{prefix}.blocks.{n}" for n in range(vision.depth)]
        layers = loader.layers(
            prefixes, NAMES, vision, vision.num_heads, MOST_PATCHES, rope, tapped
        )
        norm = loader.norm(f"{prefix}.merger.norm")

        def model(patches: Rows, positions: Rows) -> list[Rows]:
            last, *middle = layers(k.linear(patches, embedding, residual=positions))
            return [k.layer_norm(last, norm), *middle]

        encode = Program(packer, [int(np.prod(shape)), width], MOST_PATCHES, model)
        names = ["merger", *(f"deepstack_merger_list.{n}" for n in range(len(tapped)))]
        mergers = [self._merger(loader, name) for name in names]

        def rows(picture: bytes, tile: int) -> Floats:
            grid = self.tiles(picture).grid
            places = _places(*grid, merged)
            positions = _interpolated(table, places[:, 1:], np.array(grid) * merged)
            states = encode(self.normalised(picture, tile), positions, rope_positions=places)
            squares = (x.reshape(-1, width * merged**2) for x in states)
            return np.stack([merge(x)[0] for merge, x in zip(mergers, squares, strict=True)], 1)

        return rows

    def _merger(self, loader: EncoderLoader, name: str) -> Program:
        """The last layer's states are normed before they are gathered, and the others after."""
        vision, k = self.config.vision_config, loader.packer.kernels
        width, prefix = vision.hidden_size * vision.spatial_merge_size**2, f"{self.prefix}.{name}"
        norm = None if name == "merger" else loader.norm(f"{prefix}.norm", width)
        up = loader.linear(f"{prefix}.linear_fc1", width, width)
        down = loader.linear(f"{prefix}.linear_fc2", vision.out_hidden_size, width)

        def model(x: Rows) -> list[Rows]:
            x = k.layer_norm(x, norm) if norm else x
            return [k.linear(k.activated(x, up, None, "exact_gelu"), down)]

        return Program(loader.packer, [width], MOST_PATCHES, model)


def _places(rows: int, columns: int, merged: int) -> Any:
    """Each patch's time, row and column. Those that make one token lie together."""
    grid = np.indices((1, rows * merged, columns * merged), np.int32)
    squares = grid.reshape(3, rows, merged, columns, merged).transpose(1, 3, 2, 4, 0)
    return np.ascontiguousarray(squares.reshape(-1, 3))


def _interpolated(table: Floats, places: Any, sizes: Any) -> Floats:
    """The learnt square of positions, stretched over the picture from corner to corner."""
    side = round(len(table) ** 0.5)
    exact = places * (side - 1) / np.maximum(sizes - 1, 1)
    low = exact.astype(int)
    corners = [(low, 1 - (exact - low)), (np.minimum(low + 1, side - 1), exact - low)]
    rows = np.zeros((len(places), table.shape[1]), np.float32)
    for down, down_share in corners:
        for across, across_share in corners:
            share = (down_share[:, 0] * across_share[:, 1]).astype(np.float32)
            rows += table[down[:, 0] * side + across[:, 1]] * share[:, None]
    return rows
