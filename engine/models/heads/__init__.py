"""Draft heads: a layer or a few that read the target's states, and guess the token after the
next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from typedraft.engine.kernels.interface import AnyKernels, Linear, Outputs, Pages
from typedraft.engine.kernels.stored import dense
from typedraft.engine.models.decoder import Decoder
from typedraft.engine.models.layers import Pass, Rows
from typedraft.engine.models.packer import WeightPacker
from typedraft.engine.models.spec import ModelSpec


@dataclass(frozen=True)
class DraftHead:
    """Its row for a position has that position's feature and the token that follows. It gives the
    logits of the token after that, and a guess at the next feature."""

    spec: ModelSpec
    kernels: AnyKernels
    embedding: Any
    fuse: Callable[[Sequence[Rows]], Rows]
    """From the target's tapped states to the feature."""
    layer: Callable[[Pass, Rows], Outputs[Rows]]
    target_ids: NDArray[np.intp] | None
    """Of each of its logits, if it has a vocabulary of its own."""
    features: list[NDArray[np.float32]] = field(default_factory=list)
    """Holds the one array that its runner fills before each pass."""
    target_caches: dict[int, Pages] = field(default_factory=dict)
    """By layer, for a head that has no keys of its own."""
    fits_a_graph: bool = False
    adapters: tuple[str, ...] = ()
    open_tower: None = None

    def forward(self, cache: Pages, states: Pages) -> Outputs[Rows]:
        kernels: Any = self.kernels
        caches = self.spec.split_cache(cache) if self.spec.cache_width else self.target_caches
        step = Pass(kernels, caches, {}, kernels.embed(self.embedding))
        return self.layer(step, kernels.given(self.features[0], self.spec.hidden_size))


class HeadLoader(Protocol):
    """A head that is known to suit its target, before any weights are read."""

    name: str
    """Of the method, as `stats()` has it."""

    @property
    def taps(self) -> tuple[int, ...]:
        """The layers whose input it reads. One past the last stands for that one's output."""

    def load(self, target: Decoder, packer: WeightPacker) -> DraftHead:
        """`packer` has the target's weights."""


@dataclass(frozen=True)
class Fusing:
    """A target whose only hidden states are a head's features."""

    target: Decoder
    fuse: Callable[[Sequence[Rows]], Rows]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)

    def forward(self, cache: Pages, states: Pages) -> Outputs[Rows]:
        logits, tapped = self.target.forward(cache, states)
        return Outputs(logits, (self.fuse(tapped),))


def by_inputs(
    packer: WeightPacker, outputs: dict[str, int], width: int, count: int
) -> list[Linear[Any]]:
    """Layers that read `count` rows side by side, as one for each of them. Their results add up."""
    whole = np.vstack([dense(packer.matrix(name, n, count * width)) for name, n in outputs.items()])
    parts = enumerate(np.split(whole, count, axis=1))
    name = ", ".join(outputs)
    layers = [Linear(packer.table(f"{name} {n}", _just(x), "sensitive")) for n, x in parts]
    if not all(f"{name}.bias" in packer.weights for name in outputs):
        return layers
    bias = np.concatenate([packer.values(f"{name}.bias", n) for name, n in outputs.items()])
    return [Linear(layers[0].matrix, packer.kernels.vector(bias)), *layers[1:]]


def _just(matrix: Any) -> Callable[[Any], list[Any]]:
    return lambda _: [np.ascontiguousarray(matrix)]
