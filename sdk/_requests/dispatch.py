"""Runs the samples of one call against the engine, for a blocking caller or an async one."""

import asyncio
import pickle
import queue
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from typing import Any, NamedTuple, TypeAlias

from typedraft._requests.attempts import run_samples
from typedraft._requests.plan import Plan
from typedraft._requests.result import Result
from typedraft.decoding.errors import EngineClosedError, SchemaError
from typedraft.engine.handle import Sink
from typedraft.engine.request import Output, Request, Update
from typedraft.grammars.budget import in_thread

MAX_COPIED_BYTES = 16_000_000
"""Of options and grammars in flight, since each request to another process carries its own."""
BIAS_BYTES = 200
"""Of one entry of `logit_bias`, as Python objects at both ends."""


PartialSample: TypeAlias = Generator[Request, Output, Result[Any] | None]
"""It ends with None if another one gives the result that they share."""
SamplesOf: TypeAlias = Callable[[Any], Iterable[tuple[int, PartialSample]]]
"""From a prompt to its samples, each with its number among the prompt's `n` results."""


class Event(NamedTuple):
    sample: int
    """Counted over the prompts, and within each over its samples."""
    item: Update | Result[Any]
    """An update of a streaming sample's request, or any sample's result."""


class Dispatcher:
    """Takes prompts only as the engine has room, so that a huge batch needs little memory."""

    def __init__(
        self, plan: Plan, prompts: Iterable[Any], samples_of: SamplesOf | None = None
    ) -> None:
        self._plan, self._loop = plan, plan.engine.loop
        self._window = _window(plan)
        samples_of = samples_of or (lambda prompt: enumerate(run_samples(plan, prompt)))
        self._samples = (
            (index * plan.settings.params.n + number, sample)
            for index, prompt in enumerate(prompts)
            for number, sample in samples_of(prompt)
        )
        self._active: dict[int, tuple[int, PartialSample]] = {}
        self._events: deque[Event] = deque()
        self._lock = threading.Lock()
        self._abandoned = False

    def run(self) -> Generator[Event, None, None]:
        """Leaving early aborts what is in flight."""
        updates: queue.SimpleQueue[Update] = queue.SimpleQueue()
        self._sink: Sink = updates.put
        try:
            while True:
                while self._events:
                    yield self._events.popleft()
                self._fill()
                if not self._events:
                    if not self._active:
                        return
                    self._handle(updates.get())
        finally:
            self._end()

    async def run_async(self) -> AsyncGenerator[Event, None]:
        updates: asyncio.Queue[Update] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        self._sink = lambda update: loop.call_soon_threadsafe(updates.put_nowait, update)
        try:
            await in_thread(self._fill)
            while self._events or self._active:
                if self._events:
                    yield self._events.popleft()
                    if not (self._events or self._active):
                        await in_thread(self._fill)
                elif (update := await updates.get()).output:
                    await in_thread(self._handle_and_fill, update)
                else:
                    self._handle(update)
        finally:
            self._end()

    def _handle(self, update: Update) -> None:
        if self._plan.stream:
            self._events.append(Event(self._active[update.request][0], update))
        if update.output:
            with self._lock:
                entry = self._active.pop(update.request)
            self._advance(*entry, update.output)

    def _handle_and_fill(self, update: Update) -> None:
        self._handle(update)
        self._fill()

    def _fill(self) -> None:
        while len(self._active) + len(self._events) < self._window and not self._abandoned:
            if (entry := next(self._samples, None)) is None:
                return
            self._advance(*entry, None)

    def _advance(self, index: int, sample: PartialSample, output: Output | None) -> None:
        try:
            request = sample.send(output) if output else next(sample)
        except StopIteration as finished:
            if finished.value:
                self._events.append(Event(index, finished.value))
            return
        try:
            if not self._abandoned:
                self._loop.submit(request, self._sink)
                with self._lock:  # a cancelled async caller leaves this running on a worker thread
                    self._active[request.id] = index, sample
                    if self._abandoned:
                        self._loop.abort(request.id)
        except (EngineClosedError, SchemaError) as error:  # a grammar may hold the prompt's text
            self._advance(index, sample, Output(finish_reason="error", error=error))

    def _end(self) -> None:
        with self._lock:
            self._abandoned = True
            for request in self._active:
                self._loop.abort(request)


def _window(plan: Plan) -> int:
    source = plan.constraint.grammar.source.text if plan.constraint else ""
    params = plan.settings.params
    size = len(pickle.dumps(params)) + len(source) + BIAS_BYTES * len(params.logit_bias or ())
    return max(1, min(2 * plan.engine.info.max_num_seqs, MAX_COPIED_BYTES // size))
