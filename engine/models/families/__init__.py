"""One file for each family of models. CONTRIBUTING.md says how to add one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from typedraft.engine.models.config import Config
from typedraft.engine.models.decoder import DecoderLoader
from typedraft.engine.models.spec import ModelSpec
from typedraft.engine.models.weights.source import Weights


@dataclass(frozen=True)
class Family:
    spec: Callable[[Config], ModelSpec]
    """May raise `UnsupportedError`."""
    weights: Callable[[Weights, ModelSpec], Weights] = lambda weights, spec: weights
    """Presents the checkpoint under the names that the decoder reads, which are Llama's."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """transformers' own, for fields that real configs leave out. They only spare importing it."""
    outgrows_float16: bool = False
    """Whether its activations pass 65,504, so that a card without bfloat16 needs float32."""
    quantization: str | None = None
    """The `quant_method` of checkpoints that it reads as they are."""
    loader: type[DecoderLoader] = DecoderLoader
    """A subclass, if it has parts that no other family has."""
