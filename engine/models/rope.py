"""Rotary position embeddings, from a config's `rope_parameters`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from typedraft.engine.kernels.stored import Array
from typedraft.engine.models.config import Config, read_context
from typedraft.engine.models.spec import Rope, UnsupportedError

Parameters: TypeAlias = Mapping[str, Any]
ORIGINAL = "original_max_position_embeddings"


def read_rope(config: Config, parameters: Parameters, dimensions: int) -> Rope:
    """`dimensions` is how many of a head's it turns."""
    if dimensions % 2:
        raise UnsupportedError
    exponents = np.arange(0, dimensions, 2, dtype=np.float32) / dimensions
    # Rounded to float32 where transformers rounds.
    base = 1 / (float(parameters["rope_theta"]) ** exponents.astype(float)).astype(np.float32)
    factor, magnitude = parameters.get("factor"), parameters.get("attention_factor")
    if factor is None and ORIGINAL in parameters:
        factor = config.max_position_embeddings / parameters[ORIGINAL]
    match parameters["rope_type"]:
        case "default":
            frequencies = base
        case "linear":
            frequencies = base / factor
        case "proportional":
            turned = int(parameters.get("partial_rotary_factor", 1) * dimensions // 2)
            frequencies = base / (factor or 1) * (np.arange(len(base)) < turned)
        case "llama3":
            frequencies = _llama3(base, parameters)
        case "yarn" if factor:
            frequencies = _yarn(base, factor, parameters)
            magnitude = magnitude or _yarn_magnitude(factor, parameters)
        case "longrope" if factor:
            is_long = read_context(config) > parameters[ORIGINAL]
            frequencies = base / parameters["long_factor" if is_long else "short_factor"]
            stretch = math.log(max(factor, 1)) / math.log(parameters[ORIGINAL])
            magnitude = magnitude or math.sqrt(1 + stretch)
        case _:
            raise UnsupportedError
    divisors = parameters.get("divisors", 1)  # a GGUF file has these in place of a formula
    frequencies = (frequencies / divisors).astype(np.float32)
    return Rope(tuple(frequencies.tolist()), magnitude or 1.0)


def with_picture_axes(rope: Rope, sections: Sequence[int]) -> Rope:
    """Qwen deals the frequencies out to time, rows and columns in turn, as far as `sections` go."""
    dealt = range(len(rope.frequencies))
    return replace(rope, axes=tuple(i % 3 if i < 3 * sections[i % 3] else 0 for i in dealt))


def _llama3(base: Array, parameters: Parameters) -> Array:
    """Slows the waves that turn less than `low` times in the original context, keeps those that
    turn more than `high` times, and blends between."""
    turns = parameters[ORIGINAL] * base / (2 * math.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    return _blend(base, parameters["factor"], slowed=(high - turns) / (high - low or 1e-9))


def _yarn(base: Array, factor: float, parameters: Parameters) -> Array:
    """As `_llama3`, but the blend is linear in the index of the wave."""

    def index_of(turns: float) -> float:
        waves = math.log(parameters[ORIGINAL] / (2 * math.pi * turns))
        return len(base) * waves / math.log(parameters["rope_theta"])

    first = index_of(parameters.get("beta_fast") or 32)
    last = index_of(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(base) - 1)
    return _blend(base, factor, slowed=(np.arange(len(base)) - first) / (last - first or 0.001))


def _yarn_magnitude(factor: float, parameters: Parameters) -> float:
    stretch = 0.1 * math.log(max(factor, 1))
    above, below = parameters.get("mscale"), parameters.get("mscale_all_dim")
    return (1 + above * stretch) / (1 + below * stretch) if above and below else 1 + stretch


def _blend(base: Array, factor: float, slowed: Array) -> Array:
    blended: Array = base + (base / factor - base) * slowed.clip(0, 1)
    return blended
