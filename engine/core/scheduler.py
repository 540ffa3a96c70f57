"""Decides which tokens each step computes. Plain Python over plain data: no torch, no model."""

import bisect
from dataclasses import dataclass
from operator import attrgetter
from typing import Generic, TypeVar

from typedraft.engine.core.block_pool import BlockPool, BlockTable


@dataclass(eq=False)
class Scheduled:
    """What the scheduler knows of a sequence."""

    tokens: list[int]
    """The prompt and the committed output. Only ever appended to."""
    rank: tuple[int, int]
    """Priority, then arrival. The lowest is served first and preempted last."""
    table: BlockTable
    cached_tokens: int | None = None
    """Found in the prefix cache at the first admission."""

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.table.computed


Item = TypeVar("Item", bound=Scheduled)
_rank = attrgetter("rank")


class Scheduler(Generic[Item]):
    """Every sequence that is added must fit in the pool alone, at its full length."""

    def __init__(
        self, pool: BlockPool, max_seqs: int, token_budget: int, *, whole_tiles: bool = False
    ) -> None:
        """With `whole_tiles`, no chunk ends within a picture's tile, which must fit the budget."""
        self.pool = pool
        self._whole_tiles = whole_tiles
        self._has_tile = self._is_cut = False
        """Of the step being planned. It has at most one tile, which bounds the tower's work."""
        self.token_budget = token_budget
        self._max_seqs = min(max_seqs, token_budget)
        self.running: list[Item] = []
        self.waiting: list[Item] = []
        self.preemptions = 0

    def add(self, sequence: Item) -> None:
        bisect.insort(self.waiting, sequence, key=_rank)

    def remove(self, sequence: Item) -> None:
        (self.running if sequence.table.blocks else self.waiting).remove(sequence)
        self.pool.shrink(sequence.table, 0)

    def schedule(self) -> list[tuple[Item, int]]:
        """The sequences of the next step, each with how many of its pending tokens to compute."""
        preempted = self._make_room()
        self._admit_urgent()
        step: list[tuple[Item, int]] = []
        budget = self.token_budget
        self._has_tile = self._is_cut = False
        ready = [sequence for sequence in self.running if sequence.pending]
        for index, sequence in enumerate(ready):
            # A token is kept for each later one, so that a long prompt stalls no stream.
            budget -= self._plan(step, sequence, budget, kept=len(ready) - 1 - index)
        while (
            self.waiting
            and budget
            and not (preempted or self._is_cut)
            and self._admit(sequence := self.waiting[0])
        ):
            budget -= self._plan(step, sequence, budget)
        return step

    def advance(self, sequence: Item, computed: int) -> None:
        """Records what a step computed and kept. Blocks that held a rejected draft go back."""
        sequence.table.computed = computed
        self.pool.publish(sequence.table, sequence.tokens, computed)
        self.pool.record(sequence.table, sequence.tokens)
        self.pool.shrink(sequence.table, len(sequence.tokens))

    def _make_room(self) -> bool:
        """Gives each running sequence blocks for its tokens, preempting from the back."""
        before, index = self.preemptions, 0
        while index < len(self.running):
            sequence = self.running[index]
            if self.pool.grow(sequence.table, len(sequence.tokens)):
                index += 1
                continue
            self._preempt_last()
        return self.preemptions > before

    def _admit_urgent(self) -> None:
        """One that is more urgent than a running one takes its place, if it finds no other."""
        while self.waiting and self.running and self.waiting[0].rank[0] < self.running[-1].rank[0]:
            if not self._admit(self.waiting[0]):
                self._preempt_last()

    def _admit(self, sequence: Item) -> bool:
        if len(self.running) == self._max_seqs or not self.pool.admit(
            sequence.table, sequence.tokens
        ):
            return False
        self.pool.extend_hit(sequence.table, sequence.tokens)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.table.computed
        self.waiting.remove(sequence)
        bisect.insort(self.running, sequence, key=_rank)
        return True

    def _preempt_last(self) -> None:
        victim = self.running[-1]
        self.remove(victim)
        self.add(victim)
        self.preemptions += 1

    def _plan(
        self, step: list[tuple[Item, int]], sequence: Item, budget: int, kept: int = 0
    ) -> int:
        count = min(sequence.pending, budget, max(budget - kept, 1))
        if sequence.table.pictures:
            count = self._up_to_a_tile(sequence.table, count, budget)
        if count:
            step.append((sequence, count))
        # Published before they are computed, so that requests which arrive together compute a
        # common prefix once: each layer writes all of a step's keys before it reads any.
        self.pool.publish(sequence.table, sequence.tokens, sequence.table.computed + count)
        return count

    def _up_to_a_tile(self, table: BlockTable, count: int, budget: int) -> int:
        """Ends a chunk before a tile that has no room in this step."""
        start, end = table.computed, table.computed + count
        for tile in (tile for picture in table.pictures for tile in picture.tiles):
            if tile.stop <= start or end <= tile.start:
                continue
            if self._has_tile or (self._whole_tiles and tile.stop - start > budget):
                self._is_cut = True
                return max(tile.start - start, 0)
            self._has_tile, end = True, max(end, tile.stop) if self._whole_tiles else end
        return end - start
