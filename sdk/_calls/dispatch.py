"""Runs the samples of one call against the engine, for a blocking caller or an async one."""

import asyncio
import contextlib
import pickle
import queue
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

from typedraft._calls.attempts import run_samples
from typedraft._calls.plan import Plan
from typedraft._calls.result import Result
from typedraft.decoding.errors import EngineClosedError, SchemaError
from typedraft.engine.handle import Sink
from typedraft.engine.request import Output, Request, Update
from typedraft.grammars.budget import in_thread

MAX_COPIED_BYTES = 16_000_000
"""Of options and grammars in flight, since each request to another process carries its own."""
BIAS_BYTES = 200
"""Of one entry of `logit_bias`, as Python objects at both ends."""

T = TypeVar("T")


class Together(NamedTuple):
    """A sample that yields this waits while these run side by side, and is sent their results."""

    samples: "Sequence[Steps[Any]]"


Steps: TypeAlias = Generator[Request | Together, Any, T]
"""Work that asks the engine. For a request, it is sent the output."""
SamplesOf: TypeAlias = Callable[[Any], Iterable[tuple[int, Steps[Result[Any]]]]]
"""From a prompt to its samples, each with its number among the prompt's `n` results."""


class _Task(NamedTuple):
    sample: int
    steps: Steps[Any]
    finish: Callable[[Any], None]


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
        self._active: dict[int, _Task] = {}
        self._ready: deque[tuple[_Task, Any]] = deque()
        """With what to send them. They go before new prompts."""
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
            self._events.append(Event(self._active[update.request].sample, update))
        if update.output:
            with self._lock:
                task = self._active.pop(update.request)
            self._advance(task, update.output)

    def _handle_and_fill(self, update: Update) -> None:
        self._handle(update)
        self._fill()

    def _fill(self) -> None:
        while len(self._active) + len(self._events) < self._window and not self._abandoned:
            if self._ready:
                self._advance(*self._ready.popleft())
            elif entry := next(self._samples, None):
                self._advance(_Task(*entry, partial(self._report, entry[0])), None)
            else:
                return

    def _report(self, index: int, result: Result[Any]) -> None:
        self._events.append(Event(index, result))

    def _branch(self, task: _Task, samples: Sequence[Steps[Any]]) -> None:
        results: dict[int, Any] = {}

        def finish(number: int, result: Any) -> None:
            results[number] = result
            if len(results) == len(samples):
                self._ready.appendleft((task, [results[n] for n in range(len(samples))]))

        tasks = [_Task(task.sample, steps, partial(finish, n)) for n, steps in enumerate(samples)]
        self._ready.extend((each, None) for each in tasks)
        if not tasks:
            self._ready.appendleft((task, []))

    def _advance(self, task: _Task, answer: Any) -> None:
        try:
            request = task.steps.send(answer)
        except StopIteration as finished:
            task.finish(finished.value)
            return
        if isinstance(request, Together):
            self._branch(task, request.samples)
            return
        try:
            if not self._abandoned:
                self._loop.submit(request, self._sink)
                with self._lock:  # a cancelled async caller leaves this running on a worker thread
                    self._active[request.id] = task
                    if self._abandoned:
                        self._loop.abort(request.id)
        except (EngineClosedError, SchemaError) as error:  # a grammar may hold the prompt's text
            self._advance(task, Output(finish_reason="error", error=error))

    def _end(self) -> None:
        with self._lock:
            self._abandoned = True
            for request in self._active:
                self._loop.abort(request)


def run_all(plan: Plan, work: Sequence[Steps[T]]) -> list[T]:
    """Side by side, on the calling thread."""
    with contextlib.closing(_of_all(plan, work).run()) as events:
        return cast(Result[list[T]], next(events).item).value


async def run_all_async(plan: Plan, work: Sequence[Steps[T]]) -> list[T]:
    async with contextlib.aclosing(_of_all(plan, work).run_async()) as events:
        return cast(Result[list[T]], (await anext(events)).item).value


def _of_all(plan: Plan, work: Sequence[Steps[T]]) -> Dispatcher:
    def sample() -> Steps[Result[list[T]]]:
        return Result(_value=(yield Together(work)))

    return Dispatcher(replace(plan, stream=False), [None], lambda _: [(0, sample())])


def _window(plan: Plan) -> int:
    source = plan.constraint.grammar.source.text if plan.constraint else ""
    params = plan.settings.params
    size = len(pickle.dumps(params)) + len(source) + BIAS_BYTES * len(params.logit_bias or ())
    return max(1, min(2 * plan.engine.info.max_num_seqs, MAX_COPIED_BYTES // size))
