"""The frequencies of rotary position embeddings, from a config's `rope_parameters`."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from typedraft.engine.models.spec import Rope, UnsupportedError

Parameters: TypeAlias = Mapping[str, Any]


def read_rope(parameters: Parameters, head_dim: int) -> Rope:
    scaling = SCALINGS.get(parameters["rope_type"])
    if scaling is None or parameters.get("partial_rotary_factor", 1) != 1 or head_dim % 2:
        raise UnsupportedError
    exponents = torch.arange(0, head_dim, 2).float() / head_dim
    frequencies = scaling(1 / parameters["rope_theta"] ** exponents, parameters)
    return Rope(tuple(frequencies.tolist()))


def _llama3(base: Tensor, parameters: Parameters) -> Tensor:
    """Slows the waves that turn less than `low` times in the original context, keeps those that
    turn more than `high` times, and blends between."""
    turns = parameters["original_max_position_embeddings"] * base / (2 * math.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    return torch.lerp(base / parameters["factor"], base, ((turns - low) / (high - low)).clamp(0, 1))


SCALINGS: dict[str, Callable[[Tensor, Parameters], Tensor]] = {
    "default": lambda base, parameters: base,
    "linear": lambda base, parameters: base / parameters["factor"],
    "llama3": _llama3,
}
