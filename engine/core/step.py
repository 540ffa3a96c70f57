"""The engine's step: schedule, draft, forward, verify, commit. Not thread-safe: see loop.py."""

import itertools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeAlias

from typedraft.decoding.errors import RequestTimeoutError, TypedraftError
from typedraft.decoding.spans import Row, Span, Verdict
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.draft_models.speculator import Speculator
from typedraft.draft_models.walk import Walk, next_row
from typedraft.engine.core.scheduler import Scheduler
from typedraft.engine.core.scoring import Branch, Scoring
from typedraft.engine.core.sequence import FailingAlone, Sequence
from typedraft.engine.core.slow_masks import SlowMasks
from typedraft.engine.request import Acceptance, Request, Stats, Update
from typedraft.grammars.matcher import Matcher

COUNTED = ("prompt", "cached", "output", "forced", "drafted", "accepted")

Rows: TypeAlias = list[Row] | tuple[()]


class Executor(Protocol):
    def execute(self, spans: list[Span], meanwhile: Callable[[], None]) -> list[Verdict]:
        """Calls `meanwhile` once: if the host has to wait for a device, during that."""

    def close(self) -> None: ...


@dataclass(slots=True)
class _Work:
    """A sequence's part in the current step. It has rows once its pending tokens all fit, and a
    walk if it may get a draft."""

    sequence: Sequence | Branch
    start: int
    end: int
    rows: Rows = ()
    walk: Walk | None = None

    def span(self) -> Span:
        sequence, walk = self.sequence, self.walk
        if isinstance(sequence, Branch):
            return sequence.span(self.start, self.end)
        tokens, end = (walk.tokens, len(walk.tokens)) if walk else (sequence.tokens, self.end)
        return Span(
            tokens,
            self.start,
            end,
            sequence.table.blocks,
            sequence.sampler,
            self.rows,
            sequence.request.id,
            len(sequence.tokens),
            sequence.table.copy_from,
            sequence.request.prompt.namespace.adapter,
            [leaf for leaf, _ in walk.leaves.values()] if walk else (),
            sequence.table.pictures,
        )


@dataclass
class EngineCore:
    scheduler: Scheduler[Sequence | Branch]
    speculator: Speculator
    executor: Executor
    vocabulary: Vocabulary
    max_length: int
    """Of prompt and output together. It fits in the pool."""
    by_priority: bool = False
    block_bytes: int = 0
    kernels: str = ""

    def __post_init__(self) -> None:
        self._sequences: dict[int, Sequence | Scoring] = {}
        self._timed: dict[int, float] = {}
        self._arrivals = itertools.count()
        self._slow = SlowMasks()
        self._updates: list[Update] = []
        self._totals: Counter[str] = Counter()

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def add(self, sequence: Sequence | Scoring) -> None:
        request = sequence.request
        sequence.rank = (request.params.priority if self.by_priority else 0, next(self._arrivals))
        self._sequences[request.id] = sequence
        for each in sequence.next_branches() if isinstance(sequence, Scoring) else [sequence]:
            self.scheduler.add(each)
        if request.seconds_left is not None:
            self._timed[request.id] = time.monotonic() + request.seconds_left - sequence.age_seconds
        self._report(sequence)

    def abort(self, request: int, error: TypedraftError | None = None) -> None:
        if sequence := self._sequences.get(request):
            sequence.finish("error", error=error)
            self._report(sequence)

    def step(self) -> None:
        started = time.perf_counter()
        self._expire()
        self._resume()
        step = [self._begin(sequence, count) for sequence, count in self.scheduler.schedule()]
        if not step:
            self._slow.wait()
            return
        load_of = self.speculator.load_of
        sampling = [x for x in step if x.rows and _owner(x.sequence).request.params.speculate]
        self.speculator.draft(
            [*map(self._walk, sampling[: self.speculator.capacity(len(sampling))])],
            load=sum(load_of(work.start, work.end) for work in step),
            room=self.scheduler.token_budget - sum(work.end - work.start for work in step),
        )
        spans = [work.span() for work in step]
        drafted = time.perf_counter()
        verdicts = self.executor.execute(spans, self.speculator.catch_up)
        executed = time.perf_counter()
        ends = list(map(self._commit, step, verdicts))
        for owner in {_owner(work.sequence): None for work in step}:
            owner.usage.steps += 1
            self._report(owner)
        self._totals["steps"] += 1
        self.speculator.observe_step(
            load=sum(load_of(span.start, span.start + span.size) for span in spans),
            kept=sum(load_of(span.start, end) for span, end in zip(spans, ends, strict=True)),
            samples=sum(len(each.samples) + bool(each.after_leaf) for each in verdicts),
            forward_seconds=executed - drafted,
            total_seconds=executed - started,
        )

    def fail_running(self, error: TypedraftError) -> None:
        """After a step that broke off. Its blocks may be published but not computed."""
        for sequence in list(self.scheduler.running):
            self.abort(_owner(sequence).request.id, type(error)(*error.args))
        self.scheduler.pool.forget_prefixes()

    def close(self) -> None:
        self._slow.close()
        self.speculator.close()
        self.executor.close()

    def take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates

    def stats(self) -> Stats:
        pool, speculator = self.scheduler.pool, self.speculator

        def acceptance(axis: int, value: object) -> Acceptance:
            keys = [key for key in speculator.drafted if key[axis] == value]
            counters = (speculator.drafted, speculator.accepted)
            return Acceptance(*(sum(counter[key] for key in keys) for counter in counters))

        proposers = sorted({name for name, _ in speculator.drafted})
        positions = sorted({position for _, position in speculator.drafted})
        return Stats(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            free_blocks=pool.free,
            total_blocks=pool.total,
            cached_blocks=pool.idle,
            kv_cache_bytes=pool.touched * self.block_bytes,
            preemptions=self.scheduler.preemptions,
            steps=self._totals["steps"],
            acceptance_by_proposer={name: acceptance(0, name) for name in proposers},
            acceptance_by_position=[acceptance(1, position) for position in positions],
            seconds_spent_by_proposer=dict(speculator.spent),
            seconds_saved_by_proposer=dict(speculator.saved),
            idle_steps_by_proposer=dict(speculator.idle),
            kernels=self.kernels,
            **{f"{name}_tokens": self._totals[name] for name in COUNTED},
        )

    def _expire(self) -> None:
        now = time.monotonic()
        for request in [request for request, deadline in self._timed.items() if deadline <= now]:
            timeout = self._sequences[request].request.params.timeout
            message = f"The request took more than its timeout of {timeout:g} seconds."
            self.abort(request, RequestTimeoutError(message))

    def _resume(self) -> None:
        for sequence, sample, forced in self._slow.take_ready():
            with FailingAlone(sequence):
                sequence.extend(sample, forced.result())
            self._report(sequence)

    def _begin(self, sequence: Sequence | Branch, count: int) -> _Work:
        if not (owner := _owner(sequence)).usage.steps:
            owner.usage.queue_seconds = owner.age_seconds
        work = _Work(sequence, sequence.table.computed, sequence.table.computed + count)
        if (
            isinstance(sequence, Sequence)
            and count == sequence.pending
            and sequence not in self._slow
        ):
            # If this fails the tokens are still computed, since others may share their blocks.
            with FailingAlone(sequence):
                work.rows = [next_row(sequence.cursor, work.end, sequence.request.weighs_masks)]
        return work

    def _walk(self, work: _Work) -> Walk:
        sequence = work.sequence
        assert isinstance(sequence, Sequence)
        work.walk = Walk(
            sequence.request.id,
            sequence.tokens.copy(),
            sequence.cursor,
            sequence.sampler,
            sequence.max_length,
            partial(self.scheduler.pool.grow, sequence.table),
            sequence.cached_tokens or 0,
            sequence.request.weighs_masks,
            sequence.request.prompt.namespace,
            sequence.table.blocks,
            work.start if sequence.table.copy_from is None else 0,
        )
        work.rows = work.walk.rows
        return work.walk

    def _commit(self, work: _Work, verdict: Verdict) -> int:
        """Returns how many of the sequence's tokens now have their keys and values."""
        sequence, walk, computed = work.sequence, work.walk, work.end
        if isinstance(sequence, Branch):
            self._commit_scores(sequence, computed, verdict)
            return computed
        if verdict.samples:
            usage = sequence.usage
            usage.first_token_seconds = usage.first_token_seconds or sequence.age_seconds
            if walk:
                usage.drafted_tokens += len(walk.rows) - 1 + len(walk.leaves)
                self.speculator.observe(walk, verdict)
            with FailingAlone(sequence):
                advances = iter(walk.advances if walk else ())
                for row, sample in zip(work.rows, verdict.samples, strict=False):
                    if sequence.finished:
                        break
                    assert row.position == len(sequence.tokens), (
                        "draft and commit forced differently"
                    )
                    usage.accepted_tokens += row.position > work.end
                    computed = row.position
                    if row.weighing:
                        sequence.note_kept(verdict.kept[row.position])
                    if sequence.cursor.time.is_slow and not sequence.cursor.is_end(sample.token_id):
                        self._slow.park(sequence, sample)
                        break
                    sequence.commit(sample, next(advances, None))
                else:
                    self._commit_after_leaf(sequence, verdict)
        if verdict.error and not sequence.finished and sequence not in self._slow:
            sequence.finish("error", error=verdict.error.with_traceback(None))
        self.scheduler.advance(sequence, computed)
        return computed

    def _commit_after_leaf(self, sequence: Sequence, verdict: Verdict) -> None:
        """The leaf's own token is computed again in the next step, in its right place."""
        if verdict.after_leaf and not sequence.finished and not sequence.cursor.time.is_slow:
            sequence.usage.accepted_tokens += 1
            sequence.commit(verdict.after_leaf)

    def _commit_scores(self, branch: Branch, computed: int, verdict: Verdict) -> None:
        owner = branch.owner
        branch.record(verdict)
        self.scheduler.advance(branch, computed)
        if verdict.error:
            owner.finish("error", error=verdict.error.with_traceback(None))
        elif not (branch.pending or owner.finished):
            if len(branch.tokens) == owner.trunk_length:
                self.scheduler.pool.record_tail(branch.table, branch.tokens)
            self.scheduler.remove(branch)
            owner.rank = (owner.rank[0], next(self._arrivals))  # each wave takes its turn anew
            for later in owner.next_branches(branch):
                self.scheduler.add(later)

    def _report(self, sequence: Sequence | Scoring) -> None:
        if sequence.finished:
            del self._sequences[sequence.request.id]
            self._timed.pop(sequence.request.id, None)
            if isinstance(sequence, Scoring):
                while sequence.scheduled:
                    self.scheduler.remove(sequence.scheduled.pop())
            else:
                self.scheduler.remove(sequence)
                self._slow.forget(sequence)
            self.speculator.forget(sequence.request.id)
            self._totals.update(
                {name: getattr(sequence.usage, f"{name}_tokens") for name in COUNTED}
            )
        if update := sequence.take_update():
            self._updates.append(update)


def _owner(scheduled: Sequence | Branch) -> Sequence | Scoring:
    return scheduled.owner if isinstance(scheduled, Branch) else scheduled


def open_sequence(
    request: Request, matcher: Matcher | None, vocabulary: Vocabulary, max_length: int
) -> Sequence | Scoring:
    """With its first forced tokens and its first mask, which is often the slowest. So this runs on
    the caller's thread. The prompt must be shorter than `max_length`."""
    if request.continuations is not None:
        return Scoring(request, vocabulary.whole_mask)
    sequence = Sequence(request, matcher, vocabulary, max_length)
    with FailingAlone(sequence):
        sequence.open()
    return sequence
