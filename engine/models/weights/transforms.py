"""Sources that present another under the names and in the shapes that the decoder reads."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from typedraft.engine.kernels.stored import Array, Stored, dense
from typedraft.engine.models.spec import ModelSpec
from typedraft.engine.models.weights.source import Weights

EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


@dataclass(frozen=True)
class Renamed:
    """A name that the source lacks is tried with the replacements of `parts`."""

    source: Weights
    parts: Mapping[str, str]

    def __contains__(self, name: str) -> bool:
        return self._own(name) in self.source

    def tensor(self, name: str, *shape: int) -> Stored:
        return self.source.tensor(self._own(name), *shape)

    def _own(self, name: str) -> str:
        if name in self.source:
            return name
        return reduce(lambda text, pair: text.replace(*pair), self.parts.items(), name)


@dataclass(frozen=True)
class Mapped:
    """Changes the values of the tensors whose names have `pattern` in them."""

    source: Weights
    pattern: str
    change: Callable[[Array], Array]

    def __contains__(self, name: str) -> bool:
        return name in self.source

    def tensor(self, name: str, *shape: int) -> Stored:
        found = self.source.tensor(name, *shape)
        if re.search(self.pattern, name):
            return self.change(dense(found).astype(np.float32))
        return found


class RowsOf(NamedTuple):
    layer: str
    total: int
    rows: slice | Array


def side_by_side(fused: str, widths: Mapping[str, int]) -> dict[str, RowsOf]:
    edges, total = pairwise(accumulate(widths.values(), initial=0)), sum(widths.values())
    return {name: RowsOf(fused, total, slice(*e)) for name, e in zip(widths, edges, strict=True)}


@dataclass(frozen=True)
class Unfused:
    """Linear layers that are some of the rows of a larger one, by how their names end."""

    source: Weights
    parts: Mapping[str, RowsOf]

    def __contains__(self, name: str) -> bool:
        return self._find(name)[0] in self.source

    def tensor(self, name: str, *shape: int) -> Stored:
        fused, part = self._find(name)
        if part is None:
            return self.source.tensor(name, *shape)
        return self.source.tensor(fused, part.total, *shape[1:])[part.rows]

    def _find(self, name: str) -> tuple[str, RowsOf | None]:
        layer, _, kind = name.rpartition(".")
        for ending, part in self.parts.items():
            fused = f"{layer.removesuffix(ending)}{part.layer}.{kind}"
            if layer.endswith(f".{ending}") and (fused in self.source or name not in self.source):
                return fused, part
        return name, None


@dataclass(frozen=True)
class Unstacked:
    """Each expert's matrices, where a checkpoint has one tensor for all of a layer's."""

    source: Weights
    spec: ModelSpec

    def __contains__(self, name: str) -> bool:
        return name in self.source

    def tensor(self, name: str, *shape: int) -> Stored:
        found = EXPERT.fullmatch(name)
        if not found or f"{found[1]}.down_proj" not in self.source:
            return self.source.tensor(name, *shape)
        count = self.spec.expert_count
        prefix, expert, (rows, inputs) = found[1], int(found[2]), shape
        if (stack := f"{prefix}.{found[3]}_proj") not in self.source:
            stack, count, expert = (
                f"{prefix}.gate_up_proj",
                2 * count,
                2 * expert + (found[3] == "up"),
            )
        return self.source.tensor(stack, count * rows, inputs)[expert * rows : (expert + 1) * rows]


@dataclass(frozen=True)
class UnstackedByColumns(Unstacked):
    """The same, where a checkpoint has each expert's outputs as columns. A GGUF file has rows."""

    interleaved: bool = False
    """Whether each gate is followed by what it gates, and not all gates come first."""

    def tensor(self, name: str, *shape: int) -> Stored:
        found = EXPERT.fullmatch(name)
        if not found or f"{found[1]}.gate_up_proj" not in self.source:
            return super().tensor(name, *shape)
        (outputs, inputs), count, expert = shape, self.spec.expert_count, int(found[2])
        is_down, half = found[3] == "down", int(found[3] == "up")
        stack, total = ("down_proj", outputs) if is_down else ("gate_up_proj", 2 * outputs)
        whole = dense(self.source.tensor(f"{found[1]}.{stack}", count, inputs, total))
        if self.interleaved and not is_down:
            return whole[expert, :, half::2].T
        return whole[expert, :, half * outputs : (half + 1) * outputs].T
