"""The parts of a decoder, with their weights, written once for all kernel sets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from typedraft.engine.kernels.interface import (
    Activation,
    AnyKernels,
    Attention,
    Experts,
    Linear,
    Norm,
    Pages,
    Recurrence,
    Vector,
)

Rows: TypeAlias = Any
"""Activations in the kernels' own form: [tokens, width]."""


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Vector
    magnitude: float
    axes: Vector | None = None


@dataclass
class Pass:
    """What the layers of one forward pass share."""

    kernels: AnyKernels
    caches: dict[int, Pages]
    states: dict[int, Pages]
    """Both by the layer's index."""
    embeddings: Rows
    hidden_states: list[Rows] = field(default_factory=list)
    known_angles: dict[Rotary, Rows] = field(default_factory=dict)

    def angles(self, rotary: Rotary) -> Rows:
        if rotary not in self.known_angles:
            self.known_angles[rotary] = self.kernels.rotary(
                rotary.frequencies, rotary.magnitude, rotary.axes
            )
        return self.known_angles[rotary]


Part: TypeAlias = Callable[[Pass, Rows], Rows]
Output: TypeAlias = Callable[[Pass, Rows, Rows | None], Rows]
"""Brings rows back to the hidden size, and adds them to a residual if it is given one."""


@dataclass(frozen=True)
class Projection:
    linear: Linear[Any]

    def __call__(self, step: Pass, x: Rows, residual: Rows | None) -> Rows:
        return step.kernels.linear(x, self.linear, residual=residual)


def unprojected(step: Pass, x: Rows, residual: Rows | None) -> Rows:
    return x if residual is None else step.kernels.add(x, residual=residual)


@dataclass(frozen=True)
class Residual:
    """x + scale * norm(output(inner(x)))"""

    inner: Part
    output: Output
    norm: Norm | None = None
    scale: float = 1.0
    selects: bool = False
    """Whether no later part mixes tokens, so that only the logit rows need go on."""

    def __call__(self, step: Pass, x: Rows) -> Rows:
        update = self.inner(step, x)
        if self.selects:
            x, update = step.kernels.select(x), step.kernels.select(update)
        if self.norm is None and self.scale == 1:
            return self.output(step, update, x)
        update = self.output(step, update, None)
        return step.kernels.add(update, norm=self.norm, scale=self.scale, residual=x)


def select(step: Pass, x: Rows) -> Rows:
    return step.kernels.select(x)


def tap(step: Pass, x: Rows) -> Rows:
    step.hidden_states.append(x)
    return x


@dataclass(frozen=True)
class Pictures:
    part: int
    parts: int

    def __call__(self, step: Pass, x: Rows) -> Rows:
        return step.kernels.pictures(x, self.part, self.parts)


@dataclass(frozen=True)
class SelfAttention:
    norm: Norm
    qkv: Linear[Any]
    attention: Attention
    rotary: Rotary | None
    cache_layer: int
    gate: Linear[Any] | None

    def __call__(self, step: Pass, x: Rows) -> Rows:
        k = step.kernels
        qkv = k.linear(x, self.qkv, norm=self.norm)
        angles = step.angles(self.rotary) if self.rotary else None
        attended = k.attention(qkv, angles, step.caches[self.cache_layer], self.attention)
        if self.gate is None:
            return attended
        return k.multiply(attended, k.linear(x, self.gate, norm=self.norm), "sigmoid")


@dataclass(frozen=True)
class ShortConvolution:
    norm: Norm
    gated_input: Linear[Any]
    output_gate: Linear[Any]
    taps: Vector
    layer: int

    def __call__(self, step: Pass, x: Rows) -> Rows:
        k = step.kernels
        inputs = k.gated(x, self.gated_input, self.norm, "identity")
        mixed = k.convolve(inputs, self.taps, step.caches[self.layer])
        return k.multiply(mixed, k.linear(x, self.output_gate, norm=self.norm), "identity")


@dataclass(frozen=True)
class Recurrent:
    """A gated delta net, or Mamba-2."""

    norm: Norm
    qkv: Linear[Any]
    gates: Linear[Any]
    output_gate: Linear[Any]
    net: Recurrence
    layer: int
    output_norm: Norm | None = None

    def __call__(self, step: Pass, x: Rows) -> Rows:
        k = step.kernels
        qkv, gates = (k.linear(x, each, norm=self.norm) for each in (self.qkv, self.gates))
        read = k.scan(qkv, gates, step.caches[self.layer], step.states[self.layer], self.net)
        gated = k.multiply(read, k.linear(x, self.output_gate, norm=self.norm), "silu")
        return k.add(gated, norm=self.output_norm) if self.output_norm else gated


@dataclass(frozen=True)
class Mlp:
    norm: Norm
    gate_up: Linear[Any]
    activation: Activation
    gated: bool = True

    def __call__(self, step: Pass, x: Rows) -> Rows:
        product = step.kernels.gated if self.gated else step.kernels.activated
        return product(x, self.gate_up, self.norm, self.activation)


@dataclass(frozen=True)
class RoutedExperts:
    norm: Norm
    router_norm: Norm
    router: Linear[Any]
    experts: Experts[Any]

    def __call__(self, step: Pass, x: Rows) -> Rows:
        logits = step.kernels.linear(x, self.router, norm=self.router_norm)
        return step.kernels.experts(x, logits, self.experts, self.norm)


@dataclass(frozen=True)
class SharedAndRouted:
    """An MLP that every token passes, beside experts. It has a gate, or each of the two a norm."""

    shared: Mlp
    down: Linear[Any]
    routed: RoutedExperts
    gate: Linear[Any] | None = None
    shared_norm: Norm | None = None
    routed_norm: Norm | None = None

    def __call__(self, step: Pass, x: Rows) -> Rows:
        k = step.kernels
        shared = k.add(k.linear(self.shared(step, x), self.down), norm=self.shared_norm)
        if self.gate:
            shared = k.multiply(shared, k.linear(x, self.gate, norm=self.shared.norm), "sigmoid")
        return k.add(self.routed(step, x), norm=self.routed_norm, residual=shared)


@dataclass(frozen=True)
class Head:
    norm: Norm
    linear: Linear[Any]
    softcap: float | None

    def __call__(self, step: Pass, x: Rows) -> Rows:
        return step.kernels.head(x, self.linear, self.norm, self.softcap)
