"""Runs the jobs of one call against the engine, for a blocking caller or an async one."""

import asyncio
import queue
import secrets
import threading
from collections.abc import AsyncGenerator, Generator
from typing import Any

from tqdm.auto import tqdm

from typedraft._job import Job, Task
from typedraft._result import Result
from typedraft.decoding.errors import EngineClosedError
from typedraft.engine.loop import Sink
from typedraft.engine.request import Output, Update


class Call:
    """Keeps at most `window` jobs in the engine, so that a huge batch needs little memory."""

    def __init__(self, task: Task, prompts: list[Any], window: int, *, is_batch: bool) -> None:
        self.task, self.is_batch = task, is_batch
        self._loop = task.engine.loop
        self._window = window
        params = task.settings.params
        seeds = [secrets.randbits(63) if params.seed is None else params.seed for _ in prompts]
        self._jobs = enumerate(
            task.job(prompt, seed, sample)
            for prompt, seed in zip(prompts, seeds, strict=True)
            for sample in range(params.n)
        )
        self._total = len(prompts) * params.n
        self._active: dict[int, tuple[int, Job]] = {}
        self._finished: dict[int, Result[Any]] = {}
        self._lock = threading.Lock()
        self._abandoned = False
        self._bar: tqdm[Any] | None = None

    def results(self) -> list[Result[Any]]:
        """One for each prompt, in order."""
        samples, n = [self._finished[i] for i in range(self._total)], self.task.settings.params.n
        for first in range(0, self._total, n):
            samples[first]._others = samples[first + 1 : first + n]
        return samples[::n]

    def run(self) -> Generator[Update, None, None]:
        """Yields each update once it is handled. Leaving early aborts what is in flight."""
        updates: queue.SimpleQueue[Update] = queue.SimpleQueue()
        try:
            self._start(updates.put)
            while self._active:
                self._handle(update := updates.get())
                yield update
        finally:
            self._end()

    async def run_async(self) -> AsyncGenerator[Update, None]:
        updates: asyncio.Queue[Update] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        try:
            await asyncio.to_thread(
                self._start, lambda update: loop.call_soon_threadsafe(updates.put_nowait, update)
            )
            while self._active:
                if (update := await updates.get()).output:
                    await asyncio.to_thread(self._handle, update)
                yield update
        finally:
            self._end()

    def _start(self, sink: Sink) -> None:
        self._sink = sink
        if self.is_batch and self.task.settings.progress and self._total > 1:
            self._bar = tqdm(total=self._total, desc="Generating", unit="prompt")
        self._fill()

    def _handle(self, update: Update) -> None:
        if update.output:
            with self._lock:
                entry = self._active.pop(update.request)
            self._advance(*entry, update.output)
            self._fill()

    def _fill(self) -> None:
        while len(self._active) < self._window and not self._abandoned:
            if (entry := next(self._jobs, None)) is None:
                return
            self._advance(*entry, None)

    def _advance(self, index: int, job: Job, output: Output | None) -> None:
        try:
            request = job.send(output) if output else next(job)
            with self._lock:  # a cancelled async caller leaves this running on a worker thread
                if not self._abandoned:
                    self._active[request.id] = index, job
                    self._loop.submit(request, self._sink)
            return
        except StopIteration as finished:
            self._finished[index] = finished.value
        except EngineClosedError as error:
            self._active.pop(request.id)
            self._finished[index] = Result(error=error)
        if self._bar:
            self._bar.update()

    def _end(self) -> None:
        with self._lock:
            self._abandoned = True
            for request in self._active:
                self._loop.abort(request)
        if self._bar:
            self._bar.close()
