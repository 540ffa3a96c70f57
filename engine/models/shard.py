"""One rank's part of a model, and how its activations reach the other ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

Exchange: TypeAlias = Callable[[Tensor], object]


@dataclass(frozen=True)
class Shard:
    """A stage is a run of layers. A stage's ranks share out its KV heads and its MLP columns."""

    rank: int = 0
    ranks: int = 1
    stage: int = 0
    stages: int = 1
    receive: Exchange | None = None
    """Fills in the input of the first layer: from the stage before, or from the first rank."""
    add_up: Exchange | None = None
    """Sums over the stage's ranks."""
    send: Exchange | None = None

    @property
    def has_embedding(self) -> bool:
        return self.rank == self.stage == 0

    @property
    def has_head(self) -> bool:
        return self.rank == 0 and self.is_last

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    def layers(self, total: int) -> slice:
        return _part(total, self.stage, self.stages, 1)

    def columns(self, total: int, unit: int = 1) -> slice:
        """This rank's share of `total` things, each `unit` columns wide."""
        return _part(total, self.rank, self.ranks, unit)


def _part(total: int, index: int, parts: int, unit: int) -> slice:
    """Parts may be uneven. The first is never the larger, since it holds the embedding too."""
    return slice(total * index // parts * unit, total * (index + 1) // parts * unit)


WHOLE = Shard()
