"""Runs a draft model on a paged KV cache and prefix cache of its own."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from typedraft.decoding import bitmask
from typedraft.decoding.sampler import Logits
from typedraft.decoding.spans import Row, Span
from typedraft.draft_models.walk import Walk
from typedraft.engine.core.block_pool import BlockPool, BlockTable
from typedraft.engine.executors.local import LocalExecutor
from typedraft.engine.memory import Scalar


class PagedDraftRunner:
    def __init__(
        self, executor: LocalExecutor, pool: BlockPool, context: int, max_tokens: int
    ) -> None:
        self._executor, self._pool = executor, pool
        self._context, self._max_tokens = context, max_tokens
        self._tables: dict[int, BlockTable] = {}

    def backlog(self, walk: Walk) -> int:
        table = self._tables.get(walk.request)
        if table is None:  # the prefix cache usually holds what the target's held
            return max(1, min(len(walk.tokens), self._context) - walk.cached)
        return max(1, len(walk.tokens) - table.computed)

    def next_logits(self, walks: Sequence[Walk]) -> list[Logits | None]:
        found: dict[Walk, Logits] = {}
        todo = [walk for walk in walks if self._make_room(walk)]
        while todo:  # more than once only for prompts that exceed the token budget
            spans: dict[Walk, Span] = {}
            budget = self._max_tokens
            for walk in todo:
                if budget:
                    span = spans[walk] = self._span(walk, budget)
                    budget -= span.end - span.start
            rows = iter(self._executor.logits([*spans.values()]))
            for walk, span in spans.items():
                table = self._tables[walk.request]
                table.computed = span.end
                self._pool.publish(table, walk.tokens, min(span.end, walk.committed))
                if span.rows:
                    found[walk] = _resized(next(rows), walk.cursor.vocabulary.size, -np.inf)
            todo = [walk for walk in todo if walk not in found]
        return [found.get(walk) for walk in walks]

    def rewind(self, request: int, length: int) -> None:
        if table := self._tables.get(request):
            self._pool.shrink(table, length)

    def release(self, request: int) -> None:
        if table := self._tables.pop(request, None):
            self._pool.shrink(table, 0)

    def _make_room(self, walk: Walk) -> bool:
        table = self._tables.get(walk.request)
        unread = walk.tokens[table.computed if table else 0 :]
        if len(walk.tokens) > self._context or max(unread, default=0) >= self._executor.vocab_size:
            return False
        if table is None:
            table = BlockTable(walk.sampler.params.cache_salt)
            if not self._pool.admit(table, walk.tokens[: walk.committed]):
                return False
            self._tables[walk.request] = table
        return self._pool.grow(table, len(walk.tokens))

    def _span(self, walk: Walk, budget: int) -> Span:
        table = self._tables[walk.request]
        start = min(table.computed, len(walk.tokens) - 1)
        end = min(len(walk.tokens), start + budget)
        mask = _resized(walk.rows[-1].mask, bitmask.word_count(self._executor.vocab_size), 0)
        rows = [Row(end, mask)] if end == len(walk.tokens) else []
        return Span(walk.tokens, start, end, table.blocks, walk.sampler, rows)


def _resized(array: NDArray[Scalar], size: int, filler: float) -> NDArray[Scalar]:
    """A copy, cut or filled, since the two models may pad their vocabularies differently."""
    resized = np.full(size, filler, array.dtype)
    resized[: len(array)] = array[:size]
    return resized
