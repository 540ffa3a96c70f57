"""Runs a draft head beside its target, in the target's own blocks.

    slot r of the target     feature r, kept after every step
    slot r of the head       keys and values from feature r and token r + 1, made when it is asked

So a prefix hit or a preemption needs no bookkeeping. Where the target has not got to yet, as for
forced tokens and for guesses, the head goes on from the features that it has predicted itself.
A head with no keys of its own reads the target's, and needs only the last feature.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from typedraft.decoding import bitmask
from typedraft.decoding.bitmask import Bitmask
from typedraft.decoding.sampler import Logits
from typedraft.decoding.spans import Row, Span, Verdict
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.draft_models.walk import Walk
from typedraft.engine.executors.cpu import CpuExecutor
from typedraft.engine.executors.likely import likely_mask
from typedraft.engine.executors.local import LocalExecutor
from typedraft.engine.memory import untouched_zeros
from typedraft.engine.models.heads import DraftHead

MOST_UNSEEN = 8
"""Tokens that the target has yet to compute. After more, the head is too far from real features."""
PADDING = 64
OnStep = Callable[[Sequence[Span], tuple[NDArray[np.float32], ...]], None]


@dataclass(frozen=True)
class Watched:
    """An executor whose hidden states are looked at after each step."""

    executor: LocalExecutor
    on_step: OnStep

    def execute(self, spans: list[Span], meanwhile: Callable[[], None]) -> list[Verdict]:
        verdicts = self.executor.execute(spans, meanwhile)
        self.on_step(spans, self.executor.hidden_states)
        return verdicts

    def close(self) -> None:
        self.executor.close()


@dataclass
class _Place:
    """How far the head has got with one walk."""

    row: int
    predicted: NDArray[np.float32] | None = None


class HeadRunner:
    def __init__(
        self,
        name: str,
        head: DraftHead,
        vocabulary: Vocabulary,
        blocks: int,
        block_size: int,
        max_tokens: int,
    ) -> None:
        self.name, self._head, self._vocabulary = name, head, vocabulary
        self._size, self._max_tokens, width = block_size, max_tokens, head.spec.hidden_size
        head.features.append(untouched_zeros((max_tokens, width + PADDING), np.float32))
        self._executor = CpuExecutor(head, blocks, block_size, max_tokens)
        self._features = untouched_zeros((blocks * block_size, width), np.float32)
        self._followers = untouched_zeros((blocks * block_size,), np.int32)
        """For each slot, 1 more than the token that the head has read beside its feature, or 0."""
        self._places: WeakKeyDictionary[Walk, _Place] = WeakKeyDictionary()

    def on_step(self, spans: Sequence[Span], states: tuple[NDArray[np.float32], ...]) -> None:
        size, slots = self._size, []
        for span in spans:
            if span.copy_from is not None:
                to, start = span.blocks[span.start // size] * size, span.copy_from * size
                self._features[to : to + size] = self._features[start : start + size]
                self._followers[to : to + size] = 0
            places = range(span.start, span.start + span.size)
            slots += [span.blocks[at // size] * size + at % size for at in places]
        self._features[slots], self._followers[slots] = states[0], 0

    def backlog(self, walk: Walk) -> int | None:
        return (
            max(len(walk.tokens) - 1 - self._place(walk).row, 1) if self._can_guess(walk) else None
        )

    def next_logits(self, walks: Sequence[Walk]) -> list[Logits | None]:
        found: dict[Walk, Logits] = {}
        todo = [walk for walk in walks if self._can_guess(walk)]
        while todo:
            spans: dict[Walk, Span] = {}
            filled = 0
            for walk in todo:
                if filled < self._max_tokens:
                    span = spans[walk] = self._feed(walk, filled)
                    filled += span.end - span.start
            batch = [*spans.values()]
            logits, [features] = self._executor.logits(batch), self._executor.hidden_states
            rows = iter(zip(logits, self._executor.row_order, strict=True))
            for walk, span in spans.items():
                place = self._places[walk]
                if span.rows:
                    own, index = next(rows)
                    place.predicted = features[index].copy()
                    if place.row == len(walk.tokens) - 1:
                        found[walk] = self._for_target(own)
            todo = [walk for walk in todo if walk not in found]
        return [found.get(walk) for walk in walks]

    def rewind(self, request: int, length: int) -> None:
        pass

    def release(self, request: int) -> None:
        pass

    def close(self) -> None:
        self._executor.close()

    def _can_guess(self, walk: Walk) -> bool:
        return walk.computed > 0 and walk.committed - walk.computed <= MOST_UNSEEN

    def _place(self, walk: Walk) -> _Place:
        """At first, the first row that it has not read. The last real one gives a prediction, and
        so is always read."""
        if walk not in self._places:
            read = self._followers[self._slots(walk, 0, walk.computed)]
            lacking = read != np.array(walk.tokens[1 : walk.computed + 1]) + 1
            lacking &= bool(self._head.spec.cache_width)
            lacking[-1] = True
            self._places[walk] = _Place(int(lacking.argmax()))
        return self._places[walk]

    def _feed(self, walk: Walk, filled: int) -> Span:
        """Real features as far as they go, or else one predicted one."""
        place, given = self._place(walk), self._head.features[0][filled:, : self._features.shape[1]]
        start = place.row
        end = min(max(walk.computed, start + 1), start + len(given))
        slots = self._slots(walk, start, end)
        if start < walk.computed:
            given[: end - start] = self._features[slots]
            self._followers[slots] = np.array(walk.tokens[start + 1 : end + 1]) + 1
        else:
            given[0] = place.predicted
        place.row, tokens, mask = end, walk.tokens[1:], self._mask(walk, end)
        if not self._head.spec.cache_width:  # it stays at the last of the target's keys
            tokens[walk.computed - 1] = tokens[start]
            start, end = walk.computed - 1, walk.computed
        rows = [Row(end, mask)] if end >= walk.computed else []
        return Span(tokens, start, end, walk.blocks, walk.sampler, rows)

    def _slots(self, walk: Walk, start: int, end: int) -> NDArray[np.intp]:
        blocks, offsets = np.divmod(np.arange(start, end), self._size)
        slots: NDArray[np.intp] = np.array(walk.blocks)[blocks] * self._size + offsets
        return slots

    def _mask(self, walk: Walk, end: int) -> Bitmask:
        if end < len(walk.tokens) - 1:  # the next token is known, and only its feature is wanted
            return bitmask.from_ids((), self._head.spec.vocab_size)
        allowed, ids = walk.rows[-1].allowed, self._head.target_ids
        if ids is None:
            return likely_mask(allowed, walk.tokens, self._vocabulary)
        return bitmask.from_flags(bitmask.to_flags(allowed)[ids])

    def _for_target(self, own: Logits) -> Logits:
        if self._head.target_ids is None:
            return own.copy()
        logits = np.full(self._vocabulary.size, -np.inf, np.float32)
        logits[self._head.target_ids] = own
        return logits
