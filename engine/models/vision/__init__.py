"""Models that see. A family's own file is imported only once a picture arrives."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from typedraft.decoding.errors import ConfigError
from typedraft.engine.models.packer import WeightPacker
from typedraft.engine.models.spec import ModelSpec
from typedraft.engine.models.weights.checkpoint import Checkpoint
from typedraft.engine.models.weights.files import ModelFiles

FILES = {
    "gemma3": "gemma3",
    "idefics3": "idefics3",
    "qwen3_5": "qwen3_vl",
    "qwen3_5_moe": "qwen3_vl",
    "qwen3_vl": "qwen3_vl",
    "smolvlm": "idefics3",
}
"""By `model_type`. Each has a subclass of `BaseVision` named `FamilyVision`."""

Tower: TypeAlias = Callable[[bytes, int], NDArray[np.float32]]
"""From a picture and the number of one of its tiles to that tile's [rows, parts, hidden size]."""


class Tiles(NamedTuple):
    """A picture, cut and scaled as the model needs it."""

    patches: NDArray[np.uint8]
    """[tiles, patches, colours, values]"""
    grid: tuple[int, int]
    """The rows and columns of each tile's tokens."""
    text: str
    """What stands for it in the prompt."""


class Vision(Protocol):
    placeholder: str
    """What the chat template writes for a picture."""
    token: str
    """What stands at each of a picture's rows."""

    def tiles(self, picture: bytes) -> Tiles: ...

    def tower(self, packer: WeightPacker) -> Tower: ...


def with_sight(spec: ModelSpec, config: Mapping[str, Any]) -> ModelSpec:
    if (kind := config.get("model_type")) not in FILES:
        return spec
    deeper = (config.get("vision_config") or {}).get("deepstack_visual_indexes") or ()
    parts = 1 + len(deeper) * (kind == "qwen3_vl")
    return replace(spec, picture_parts=parts, sees_ahead=kind == "gemma3")


def open_vision(files: ModelFiles, spec: ModelSpec) -> Vision:
    if spec.picture_parts and isinstance(files, Checkpoint):
        family = importlib.import_module(f"{__name__}.{FILES[files.config['model_type']]}")
        vision: Vision = family.FamilyVision(files)
        return vision
    if not isinstance(files, Checkpoint):
        cause = "a GGUF file's projector (mmproj) is not read. Load the model's checkpoint"
    elif "vision_config" in files.config:
        cause = f"typedraft reads only the text of a {files.config.get('model_type')} model"
    else:
        cause = "it is a model for text alone"
    raise ConfigError(
        f"{files.name!r} cannot be shown a picture: {cause}. "
        "SmolVLM, Idefics3, Gemma 3, Qwen3-VL and Qwen3.5 can see."
    )
