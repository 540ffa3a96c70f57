"""Reads named weights into the kernels' own forms, one matrix at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from typedraft.decoding.errors import ModelError
from typedraft.engine.kernels.interface import AnyKernels, Linear, Precision, Vector
from typedraft.engine.kernels.stored import (
    FLOAT_TYPES,
    Array,
    Quantized,
    Stored,
    dense,
    is_finite,
)
from typedraft.engine.models.precision import PRECISIONS, Role
from typedraft.engine.models.weights.source import Weights

Read: TypeAlias = Callable[[Callable[[str, int, int], Any]], list[Any]]
"""Makes a layer's matrices from those of a source, each by its name, outputs and inputs."""


def stack_of(outputs: Mapping[str, int], inputs: int) -> tuple[str, Read]:
    return ", ".join(outputs), lambda matrix: [matrix(n, outputs[n], inputs) for n in outputs]


@dataclass(frozen=True)
class WeightPacker:
    weights: Weights
    kernels: AnyKernels
    precision: Precision
    dtype: str | None = None
    """What float weights are rounded to. By default they keep the checkpoint's type."""
    fetch: Callable[[str, Callable[[], Any]], Any] = lambda name, make: make()
    """Makes a packed matrix, unless one of that name is at hand."""
    changes: Mapping[str, Weights] = field(default_factory=dict)
    """Of each adapter that is not merged. Their matrices are `LowRank`."""

    def values(self, name: str, *shape: int) -> Array:
        return dense(self._finite(name, self.weights.tensor(name, *shape))).astype(np.float32)

    def vector(self, name: str, *shape: int) -> Vector:
        return self.kernels.vector(self.values(name, *shape))

    def matrix(self, name: str, outputs: int, inputs: int) -> Stored:
        return self.weights.tensor(f"{name}.weight", outputs, inputs)

    def table(self, name: str, read: Read, role: Role = "body") -> Any:
        """A matrix by itself: one that is looked up, or an expert's."""
        precision = PRECISIONS[self.precision][role]
        return self.fetch(
            f"{name} {precision}",
            lambda: self.kernels.pack(self._ready(name, read(self.matrix)), precision),
        )

    def gated_table(self, name: str, read: Read) -> Any:
        def make() -> Any:
            gate, up = self._ready(name, read(self.matrix))
            return self.kernels.pack_gated(gate, up, self.precision)

        return self.fetch(f"{name} gated {self.precision}", make)

    def layer(self, name: str, read: Read, role: Role = "body") -> Linear[Any]:
        return self.adapted(self.table(name, read, role), read)

    def gated_layer(self, name: str, read: Read) -> Linear[Any]:
        return self.adapted(self.gated_table(name, read), read, gated=True)

    def adapted(self, matrix: Any, read: Read, *, gated: bool = False) -> Linear[Any]:
        changes = [read(replace(self, weights=each).matrix) for each in self.changes.values()]
        if not any(len(part.down) for parts in changes for part in parts):
            return Linear(matrix)
        exact = self.precision == "exact"
        return Linear(
            matrix, loras=self.kernels.pack_loras(matrix, changes, gated=gated, exact=exact)
        )

    def linear(self, outputs: Mapping[str, int], inputs: int, role: Role = "body") -> Linear[Any]:
        """The named layers side by side, each with its number of outputs."""
        layer = self.layer(*stack_of(outputs, inputs), role)
        if not any(f"{name}.bias" in self.weights for name in outputs):
            return layer
        biases = [self.values(f"{name}.bias", width) for name, width in outputs.items()]
        return replace(layer, bias=self.kernels.vector(np.concatenate(biases)))

    def _ready(self, name: str, parts: list[Stored]) -> list[Stored]:
        return [
            self._finite(
                name,
                part
                if self.dtype is None or isinstance(part, Quantized)
                else part.astype(FLOAT_TYPES[self.dtype], copy=False),
            )
            for part in parts
        ]

    def _finite(self, name: str, weights: Stored) -> Stored:
        if not is_finite(weights):  # integer kernels would turn these into ordinary numbers
            raise ModelError(f"{name} holds nan or inf. The model's weights are damaged.")
        return weights
