"""The parts of a decoder, with their weights, written once for all kernel sets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from torch import Tensor

from typedraft.engine.kernels.interface import AnyKernels, Attention, Linear, Norm

Rows: TypeAlias = Any
"""Activations in the kernels' own form: [tokens, width]."""


@dataclass
class Pass:
    """What the layers of one forward pass share."""

    kernels: AnyKernels
    caches: dict[int, Tensor]
    """By the layer's index."""
    _angles: dict[Tensor, Rows] = field(default_factory=dict)

    def angles(self, frequencies: Tensor) -> Rows:
        if frequencies not in self._angles:
            self._angles[frequencies] = self.kernels.rotary(frequencies)
        return self._angles[frequencies]


Part: TypeAlias = Callable[[Pass, Rows], Rows]
Output: TypeAlias = Callable[[Pass, Rows, Rows | None], Rows]
"""Brings rows back to the hidden size, and adds them to a residual if it is given one."""


@dataclass(frozen=True)
class Projection:
    linear: Linear[Any]

    def __call__(self, step: Pass, x: Rows, residual: Rows | None) -> Rows:
        return step.kernels.linear(x, self.linear, residual=residual)


@dataclass(frozen=True)
class Residual:
    """x + output(inner(x))"""

    inner: Part
    output: Output
    selects: bool = False
    """Whether no later part mixes tokens, so that only the logit rows need go on."""

    def __call__(self, step: Pass, x: Rows) -> Rows:
        update = self.inner(step, x)
        if self.selects:
            x, update = step.kernels.select(x), step.kernels.select(update)
        return self.output(step, update, x)


@dataclass(frozen=True)
class SelfAttention:
    norm: Norm
    qkv: Linear[Any]
    attention: Attention
    frequencies: Tensor | None
    layer: int

    def __call__(self, step: Pass, x: Rows) -> Rows:
        qkv = step.kernels.linear(x, self.qkv, norm=self.norm)
        angles = None if self.frequencies is None else step.angles(self.frequencies)
        return step.kernels.attention(qkv, angles, step.caches[self.layer], self.attention)


@dataclass(frozen=True)
class GatedMlp:
    norm: Norm
    gate_up: Any

    def __call__(self, step: Pass, x: Rows) -> Rows:
        return step.kernels.gated(x, self.gate_up, self.norm)


@dataclass(frozen=True)
class Head:
    norm: Norm
    matrix: Any

    def __call__(self, step: Pass, x: Rows) -> Rows:
        return step.kernels.head(x, self.matrix, self.norm)
