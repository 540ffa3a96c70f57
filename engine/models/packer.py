"""Reads named weights into the kernels' own forms, one matrix at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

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
from typedraft.engine.models.weights.source import Weights


@dataclass(frozen=True)
class WeightPacker:
    weights: Weights
    kernels: AnyKernels
    precision: Precision
    dtype: str | None = None
    """What float weights are rounded to. By default they keep the checkpoint's type."""
    fetch: Callable[[str, Callable[[], Any]], Any] = lambda name, make: make()
    """Makes a packed matrix, unless one of that name is at hand."""

    def values(self, name: str, *shape: int) -> Array:
        return dense(self._finite(name, self.weights.tensor(name, *shape))).astype(np.float32)

    def vector(self, name: str, *shape: int) -> Vector:
        return self.kernels.vector(self.values(name, *shape))

    def matrix(self, name: str, outputs: int, inputs: int) -> Stored:
        return self.weights.tensor(f"{name}.weight", outputs, inputs)

    def pack(
        self, name: str, read: Callable[[], list[Stored]], precision: Precision | None = None
    ) -> Any:
        precision = precision or self.precision
        return self.fetch(
            f"{name} {precision}", lambda: self.kernels.pack(self._ready(name, read()), precision)
        )

    def pack_gated(self, name: str, read: Callable[[], list[Stored]]) -> Any:
        def make() -> Any:
            gate, up = self._ready(name, read())
            return self.kernels.pack_gated(gate, up, self.precision)

        return self.fetch(f"{name} gated {self.precision}", make)

    def linear(
        self, outputs: Mapping[str, int], inputs: int, precision: Precision | None = None
    ) -> Linear[Any]:
        """The named layers side by side, each with its number of outputs."""
        matrix = self.pack(
            ", ".join(outputs),
            lambda: [self.matrix(name, width, inputs) for name, width in outputs.items()],
            precision,
        )
        if not any(f"{name}.bias" in self.weights for name in outputs):
            return Linear(matrix)
        biases = [self.values(f"{name}.bias", width) for name, width in outputs.items()]
        return Linear(matrix, self.kernels.vector(np.concatenate(biases)))

    def gated(self, mlp: str, width: int, inputs: int) -> Any:
        names = (f"{mlp}.gate_proj", f"{mlp}.up_proj")
        return self.pack_gated(
            ", ".join(names), lambda: [self.matrix(n, width, inputs) for n in names]
        )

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
