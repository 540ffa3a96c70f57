"""gpt-oss: attention sinks, and experts with biases and a clamped gate, stored in MXFP4."""

import re
from dataclasses import dataclass

import numpy as np

from typedraft.engine.kernels.stored import Array, Quantized, Stored, dense
from typedraft.engine.models.config import Config, read_model, read_window
from typedraft.engine.models.families import Family, llama
from typedraft.engine.models.spec import (
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    UnsupportedError,
)
from typedraft.engine.models.weights.source import Weights
from typedraft.engine.models.weights.transforms import EXPERT, Renamed, UnstackedByColumns

STEEPNESS = 1.702
"""Of the gate's sigmoid, which the kernels have built in."""
BLOCK = 32


def layer(config: Config, index: int) -> LayerSpec:
    if config.swiglu_alpha != STEEPNESS:
        raise UnsupportedError
    experts = ExpertsSpec(
        config.num_local_experts,
        config.num_experts_per_tok,
        config.intermediate_size,
        has_biases=True,
        limit=config.swiglu_limit,
    )
    attention = llama.attention(config, window=read_window(config, index), sinks=True)
    return LayerSpec(index, attention, MlpSpec(0, "clamped", experts))


@dataclass(frozen=True)
class Interleaved:
    """A checkpoint's biases and MXFP4 weights, in which each gate is followed by what it gates."""

    source: Weights
    spec: ModelSpec

    def __contains__(self, name: str) -> bool:
        return name in self.source

    def tensor(self, name: str, *shape: int) -> Stored:
        bias = re.fullmatch(r"(.*\.experts)\.(gate|up)_proj_bias", name)
        if bias and name not in self.source:
            both = self.source.tensor(f"{bias[1]}.gate_up_proj_bias", shape[0], 2 * shape[1])
            return dense(both)[:, int(bias[2] == "up") :: 2]
        found = EXPERT.fullmatch(name)
        if not found or f"{found[1]}.down_proj_blocks" not in self.source:
            return self.source.tensor(name, *shape)
        (outputs, inputs), step = shape, 1 if found[3] == "down" else 2
        stack = f"{found[1]}.{'down' if step == 1 else 'gate_up'}_proj"
        size = self.spec.expert_count, step * outputs, inputs // BLOCK
        rows = int(found[2]), slice(int(found[3] == "up"), None, step)
        codes = dense(self.source.tensor(f"{stack}_blocks", *size, BLOCK // 2))[rows]
        return as_blocks(codes, dense(self.source.tensor(f"{stack}_scales", *size))[rows])


def as_blocks(codes: Array, exponents: Array) -> Quantized:
    """A checkpoint's byte has two neighbours. GGUF's has weight i of a block, and weight i + 16."""
    first, second = codes[..., :8], codes[..., 8:]
    blocks = np.empty((*exponents.shape, 17), np.uint8)
    blocks[..., 0] = exponents
    blocks[..., 1::2] = first & 15 | second << 4
    blocks[..., 2::2] = first >> 4 | second & 0xF0
    return Quantized("MXFP4", blocks, BLOCK)


def weights(source: Weights, spec: ModelSpec) -> Weights:
    source = Renamed(source, {"mlp.gate.": "mlp.router."})
    return Interleaved(UnstackedByColumns(source, spec, interleaved=True), spec)


GPT_OSS = Family(
    lambda config: read_model(config, layer),
    weights,
    {"swiglu_alpha": STEEPNESS},
    outgrows_float16=True,
    quantization="mxfp4",
)
