"""Idefics3 and SmolVLM: a picture is a grid of tiles, and then once more whole."""

from typing import Any

import torch

from typedraft.engine.models.packer import WeightPacker
from typedraft.engine.models.vision import Tiles, Tower, siglip
from typedraft.engine.models.vision.base import BaseVision, as_patches, in_squares
from typedraft.engine.models.vision.encoder import Floats, Program

EDGE = "<fake_token_around_image>"


class FamilyVision(BaseVision):
    placeholder = token = "<image>"
    first_weight, prefixes = siglip.FIRST_WEIGHT, ("model.vision_model",)

    @property
    def _patches_a_side(self) -> int:
        vision = self.config.vision_config
        return int(vision.image_size // vision.patch_size)

    def processor_name(self) -> str:
        return (
            f"{'SmolVLM' if self.config.model_type == 'smolvlm' else 'Idefics3'}ImageProcessorPil"
        )

    def cut(self, picture: Any) -> Tiles:
        found = self.processed(picture, return_row_col_info=True, do_pad=False)
        side = self._patches_a_side // self.config.scale_factor
        rows, columns, tile = found["rows"][0][0], found["cols"][0][0], self.token * side**2
        lines = (
            "".join(f"{EDGE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        )
        text = "".join(f"{line}\n" for line in lines) + "\n" * bool(rows)
        patches = as_patches(found["pixel_values"][0], self.config.vision_config.patch_size)
        return Tiles(patches, (side, side), f"{text}{EDGE}<global-img>{tile}{EDGE}")

    def tower(self, packer: WeightPacker) -> Tower:
        config, side = self.config, self._patches_a_side
        encode = siglip.load_siglip(packer, self.prefix, config.vision_config, _position_ids(side))
        width = config.vision_config.hidden_size * config.scale_factor**2
        name = "model.connector.modality_projection.proj"
        layer = packer.linear({name: config.text_config.hidden_size}, width, "sensitive")
        project = Program(packer, [width], side**2, lambda x: [packer.kernels.linear(x, layer)])

        def rows(picture: bytes, tile: int) -> Floats:
            squares = in_squares(encode(self.normalised(picture, tile)), config.scale_factor)
            return project(squares.reshape(-1, width))[0][:, None].copy()

        return rows


def _position_ids(side: int) -> Any:
    """It finds a patch's place by comparing fractions, so rounding may shift some by one."""
    fractions = torch.arange(side, dtype=torch.float32) * (1 / torch.tensor(side))
    places = torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True)
    return (places[:, None] * side + places).ravel().numpy()
