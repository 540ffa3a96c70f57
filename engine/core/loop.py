"""Runs the engine core on a thread of its own, for callers on any thread or event loop."""

import atexit
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TypeVar

from typedraft.decoding.errors import EngineClosedError, ModelError
from typedraft.engine.core.step import EngineCore, open_sequence
from typedraft.engine.handle import Sink, check_not_forked, notify
from typedraft.engine.request import Request, Stats
from typedraft.grammars import budget
from typedraft.grammars.compiler import Compiler

T = TypeVar("T")

_log = logging.getLogger(__name__)


class EngineLoop:
    def __init__(
        self, core: EngineCore, compilers: Mapping[str | None, Compiler], stuck_seconds: float
    ) -> None:
        """An adapter with a chat template of its own has a compiler of its own."""
        self._compilers, self._stuck_seconds = compilers, stuck_seconds
        self._max_length = core.max_length
        self._step_started: float | None = None
        self._opening: dict[int, threading.Event] = {}
        self._failure = ""
        self._inbox: queue.SimpleQueue[Callable[[EngineCore], object] | None] = queue.SimpleQueue()
        self._sinks: dict[int, Sink] = {}
        self._closed = False
        self._lock = threading.RLock()  # re-entrant, since the garbage collector may close
        self._process = os.getpid()
        self._last_stats = core.stats()
        self._thread = threading.Thread(
            target=self._run, args=[core], name="typedraft", daemon=True
        )
        self._thread.start()
        atexit.register(self.close)

    def check_open(self) -> None:
        check_not_forked(self._process)
        if self._closed:
            raise EngineClosedError(self._failure or "This LLM is closed. Open a new one.")

    def is_stuck(self) -> bool:
        started = self._step_started
        return started is not None and time.monotonic() - started > self._stuck_seconds

    def submit(self, request: Request, sink: Sink) -> None:
        """The grammar loads on the caller's thread, if it is not in the cache."""
        self.check_open()
        compiler = self._compilers.get(request.prompt.namespace.adapter, self._compilers[None])
        aborted = self._opening[request.id] = threading.Event()
        try:
            with budget.abandoned_on(aborted):
                matcher = request.grammar.matcher(compiler) if request.grammar else None
        finally:
            del self._opening[request.id]
        sequence = open_sequence(request, matcher, compiler.vocabulary, self._max_length)

        def add(core: EngineCore) -> None:
            self._sinks[request.id] = sink
            core.add(sequence)

        self._post(add)

    def abort(self, request: int) -> None:
        if aborted := self._opening.get(request):
            aborted.set()
        self._inbox.put(lambda core: core.abort(request))

    def stats(self) -> Stats:
        try:
            return self.between_steps(EngineCore.stats)
        except EngineClosedError:
            return self._last_stats

    def between_steps(self, work: Callable[[EngineCore], T]) -> T:
        """Runs on the engine's thread, after all that was submitted or aborted before."""
        answer: Future[T] = Future()

        def command(core: EngineCore) -> None:
            try:
                answer.set_result(work(core))
            except Exception as error:
                answer.set_exception(error)

        self._post(command)
        return answer.result()

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        self._refuse_more()
        if threading.current_thread() is not self._thread:
            self._thread.join()
        atexit.unregister(self.close)

    def _refuse_more(self) -> None:
        with self._lock:
            self._closed = True
            self._inbox.put(None)

    def _post(self, command: Callable[[EngineCore], object]) -> None:
        self.check_open()
        with self._lock:  # nothing may follow the None that ends the loop
            self.check_open()
            self._inbox.put(command)

    def _run(self, core: EngineCore) -> None:
        while self._take_commands(core):
            self._step_started = time.monotonic()
            try:
                core.step()
            except EngineClosedError as error:  # the executor has lost one of its processes
                _log.error("The engine has stopped: %s", error)
                self._failure = str(error)
                self._refuse_more()
            except BaseException as error:  # a native library may raise outside Exception
                _log.exception("A step failed")
                core.fail_running(ModelError(f"The engine failed during a step: {error!r}"))
            self._deliver(core)
            self._step_started = None
        for request in list(self._sinks):
            reason = self._failure or "The LLM was closed during the request."
            core.abort(request, EngineClosedError(reason))
        self._deliver(core)
        self._last_stats = core.stats()
        core.close()

    def _take_commands(self, core: EngineCore) -> bool:
        while not (core.busy and self._inbox.empty()):
            if (command := self._inbox.get()) is None:
                return False
            command(core)
            self._deliver(core)
        return True

    def _deliver(self, core: EngineCore) -> None:
        for update in core.take_updates():
            sink = self._sinks.pop(update.request) if update.output else self._sinks[update.request]
            notify(sink, update)
