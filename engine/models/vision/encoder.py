"""A vision transformer on any CPU kernel set. Its patches all attend to each other."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from typedraft.decoding.errors import ModelError
from typedraft.engine.kernels.interface import (
    Activation,
    Attention,
    Batch,
    CpuKernels,
    Ints,
    LayerNorm,
    Linear,
    Outputs,
    Vector,
)
from typedraft.engine.kernels.stored import dense
from typedraft.engine.memory import untouched_zeros
from typedraft.engine.models.layers import Rows
from typedraft.engine.models.packer import WeightPacker

Floats: TypeAlias = NDArray[np.float32]

ACTIVATIONS: dict[str, Activation] = {"gelu_pytorch_tanh": "gelu", "gelu": "exact_gelu"}
BLOCK_SIZE = 16
PADDING = 64


class Program:
    """A pass over rows that the host gives. What it returns is valid until its next call."""

    def __init__(
        self,
        packer: WeightPacker,
        widths: Sequence[int],
        most_rows: int,
        model: Callable[..., Sequence[Rows]],
    ) -> None:
        kernels = packer.kernels
        assert isinstance(kernels, CpuKernels)
        inputs = [untouched_zeros((most_rows, width + PADDING), np.float32) for width in widths]

        def outputs() -> Outputs[Rows]:
            first, *others = model(*map(kernels.given, inputs, widths))
            return Outputs(first, tuple(others))

        self._inputs, self._forward = inputs, kernels.compile(outputs, most_rows)

    def __call__(self, *given: Floats, rope_positions: Ints | None = None) -> list[Floats]:
        count = len(given[0])
        for rows, values in zip(self._inputs, given, strict=True):
            rows[:count, : values.shape[1]] = values
        places, none = np.arange(count, dtype=np.int32), np.empty(0, np.int32)
        batch = Batch(
            token_ids=places,
            positions=places,
            slots=places,
            query_starts=np.array([0, count], np.int32),
            block_tables=places[None, : -(-count // BLOCK_SIZE)],
            logit_rows=none,
            masks=np.empty((0, 0), np.uint32),
            scans=none,
            adapters=np.full(count, -1, np.int32),
            horizons=np.full(count, count - 1, np.int32),
            rope_positions=rope_positions,
        )
        first, others = self._forward(batch)
        return [first, *others]


class LayerNames(NamedTuple):
    """Of one layer's parts, in a family's checkpoints."""

    before_attention: str
    qkv: tuple[str, ...]
    output: str
    before_mlp: str
    up: str
    down: str


@dataclass(frozen=True)
class EncoderLoader:
    packer: WeightPacker
    width: int
    epsilon: float

    def norm(self, name: str, width: int | None = None) -> LayerNorm:
        parts = (self.packer.vector(f"{name}.{x}", width or self.width) for x in ("weight", "bias"))
        return LayerNorm(next(parts), next(parts), self.epsilon)

    def linear(self, name: str, outputs: int, inputs: int) -> Linear[Any]:
        """A tower suffers more from few bits than the text model does."""
        return self.packer.linear({name: outputs}, inputs, "sensitive")

    def patch_embedding(self, name: str, *shape: int) -> Linear[Any]:
        """`shape` is that of one patch."""
        packer = self.packer

        def read(_: object) -> list[Any]:
            weights = packer.weights.tensor(f"{name}.weight", self.width, *shape)
            return [dense(weights).reshape(self.width, -1)]

        return Linear(packer.table(name, read, "gate"), packer.vector(f"{name}.bias", self.width))

    def layers(
        self,
        prefixes: Sequence[str],
        names: LayerNames,
        config: Any,
        heads: int,
        most_rows: int,
        rope: tuple[Vector, Vector] | None = None,
        tapped: Collection[int] = (),
    ) -> Callable[[Rows], list[Rows]]:
        """It gives the last layer's output, and then that of each one that is `tapped`.

        `rope` has the frequencies, and the axis of each.
        """
        if config.hidden_act not in ACTIVATIONS:
            raise ModelError(f"A vision tower with {config.hidden_act} is not supported.")
        k, width, inner = self.packer.kernels, self.width, config.intermediate_size
        attention, part = Attention(heads, heads, width // heads), 3 * width // len(names.qkv)
        # No layer reads another's keys, so all of them use the same pages.
        pages = k.pages((-(-most_rows // BLOCK_SIZE), 2 * BLOCK_SIZE * width), "float32")
        weights = [
            (
                self.norm(f"{x}.{names.before_attention}"),
                self.packer.linear({f"{x}.{name}": part for name in names.qkv}, width, "sensitive"),
                self.linear(f"{x}.{names.output}", width, width),
                self.norm(f"{x}.{names.before_mlp}"),
                self.linear(f"{x}.{names.up}", inner, width),
                self.linear(f"{x}.{names.down}", width, inner),
            )
            for x in prefixes
        ]

        def run(x: Rows) -> list[Rows]:
            angles, taps = k.rotary(rope[0], axes=rope[1]) if rope else None, []
            for index, (first_norm, qkv, output, second_norm, up, down) in enumerate(weights):
                mixed = k.attention(
                    k.linear(k.layer_norm(x, first_norm), qkv), angles, pages, attention
                )
                x = k.linear(mixed, output, residual=x)
                raised = k.activated(
                    k.layer_norm(x, second_norm), up, None, ACTIVATIONS[config.hidden_act]
                )
                x = k.linear(raised, down, residual=x)
                taps += [x] * (index in tapped)
            return [x, *taps]

        return run
