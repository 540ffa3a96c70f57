"""Runs a draft model on a paged KV cache and prefix cache of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from typedraft.decoding.sampler import Logits
from typedraft.decoding.spans import Row, Span
from typedraft.draft_models.walk import Walk
from typedraft.engine.core.block_pool import BlockPool, BlockTable
from typedraft.engine.executors.local import LocalExecutor
from typedraft.engine.executors.translation import SameTokens


@dataclass
class PagedDraftRunner:
    executor: LocalExecutor
    pool: BlockPool
    translation: SameTokens
    max_length: int
    max_tokens: int
    name: str = "draft_model"
    _tables: dict[int, BlockTable] = field(default_factory=dict)

    def backlog(self, walk: Walk) -> int:
        context, table = self.translation.context(walk), self._tables.get(walk.request)
        if table is None:  # the prefix cache usually holds what the target's held
            return max(1, min(len(context.tokens), self.max_length) - context.cached)
        return max(1, len(context.tokens) - table.computed)

    def next_logits(self, walks: Sequence[Walk]) -> list[Logits | None]:
        found: dict[Walk, Logits] = {}
        todo = [walk for walk in walks if self._make_room(walk)]
        while todo:  # more than once only for prompts that exceed the token budget
            spans: dict[Walk, Span] = {}
            budget = self.max_tokens
            for walk in todo:
                if budget:
                    span = spans[walk] = self._span(walk, budget)
                    budget -= span.end - span.start
            rows = iter(self.executor.logits([*spans.values()]))
            for walk, span in spans.items():
                table = self._tables[walk.request]
                table.computed = span.end
                self.pool.publish(table, span.tokens, min(span.end, span.committed))
                if span.rows:
                    found[walk] = self.translation.logits(walk, next(rows))
            todo = [walk for walk in todo if walk not in found]
        return [found.get(walk) for walk in walks]

    def rewind(self, request: int, length: int) -> None:
        length = self.translation.rewind(request, length)
        if table := self._tables.get(request):
            self.pool.shrink(table, length)

    def release(self, request: int) -> None:
        self.translation.release(request)
        if table := self._tables.pop(request, None):
            self.pool.shrink(table, 0)

    def close(self) -> None:
        self.executor.close()

    def _make_room(self, walk: Walk) -> bool:
        (tokens, committed, _), table = (
            self.translation.context(walk),
            self._tables.get(walk.request),
        )
        unread = tokens[table.computed if table else 0 :]
        if (
            not 0 < len(tokens) <= self.max_length
            or max(unread, default=0) >= self.executor.vocab_size
        ):
            return False
        if table is None:
            table = BlockTable(walk.namespace)
            if not self.pool.admit(table, tokens[:committed]):
                return False
            self._tables[walk.request] = table
        return self.pool.grow(table, len(tokens))

    def _span(self, walk: Walk, budget: int) -> Span:
        (tokens, committed, _), table = self.translation.context(walk), self._tables[walk.request]
        start = min(table.computed, len(tokens) - 1)
        end = min(len(tokens), start + budget)
        rows = [Row(end, self.translation.mask(walk))] if end == len(tokens) else []
        return Span(tokens, start, end, table.blocks, walk.sampler, rows, walk.request, committed)
