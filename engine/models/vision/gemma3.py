"""Gemma 3: a picture is one square tile, whose patches are averaged down to its tokens."""

import math
from typing import Any

from typedraft.engine.kernels.interface import Linear, Norm
from typedraft.engine.models.packer import WeightPacker
from typedraft.engine.models.vision import Tiles, Tower, siglip
from typedraft.engine.models.vision.base import BaseVision, as_patches, in_squares
from typedraft.engine.models.vision.encoder import Floats, Program


class FamilyVision(BaseVision):
    placeholder, token = "<start_of_image>", "<image_soft_token>"
    first_weight = siglip.FIRST_WEIGHT
    prefixes = tuple(f"{a}vision_tower{b}" for a in ("", "model.") for b in (".vision_model", ""))

    @property
    def _tokens_a_side(self) -> int:
        return math.isqrt(self.config.mm_tokens_per_image)

    def processor_name(self) -> str:
        return "Gemma3ImageProcessorPil"

    def cut(self, picture: Any) -> Tiles:
        pixels = self.processed(picture, do_pan_and_scan=False)["pixel_values"]
        side = self._tokens_a_side
        text = f"\n\n{self.placeholder}{self.token * side**2}<end_of_image>\n\n"
        return Tiles(as_patches(pixels, self.config.vision_config.patch_size), (side, side), text)

    def tower(self, packer: WeightPacker) -> Tower:
        vision, k, side = self.config.vision_config, packer.kernels, self._tokens_a_side
        encode, width = siglip.load_siglip(packer, self.prefix, vision), vision.hidden_size
        name = f"{self.prefix.partition('vision_tower')[0]}multi_modal_projector"
        weight = packer.values(f"{name}.mm_soft_emb_norm.weight", width) + 1
        norm = Norm(k.vector(weight), vision.layer_norm_eps)
        shape = width, self.config.text_config.hidden_size
        matrix = packer.values(f"{name}.mm_input_projection_weight", *shape).T
        layer = Linear(packer.table(name, lambda _: [matrix], "sensitive"))
        project = Program(packer, [width], side**2, lambda x: [k.linear(x, layer, norm=norm)])
        pooled = vision.image_size // vision.patch_size // side

        def rows(picture: bytes, tile: int) -> Floats:
            means = in_squares(encode(self.normalised(picture, tile)), pooled).mean(1)
            return project(means)[0][:, None].copy()

        return rows
