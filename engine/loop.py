"""Runs the engine core on a thread of its own, for callers on any thread or event loop."""

import atexit
import contextlib
import os
import queue
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeAlias

from typedraft.decoding.errors import EngineClosedError, ModelError
from typedraft.engine.core import EngineCore
from typedraft.engine.request import Request, Stats, Update

Sink: TypeAlias = Callable[[Update], object]
"""Called on the engine's thread, so it should only pass the update on."""


class EngineLoop:
    def __init__(self, core: EngineCore) -> None:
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
        if os.getpid() != self._process:
            raise EngineClosedError(
                "This LLM belongs to the parent process. Open one after the fork."
            )
        if self._closed:
            raise EngineClosedError("This LLM is closed. Open a new one.")

    def submit(self, request: Request, sink: Sink) -> None:
        def add(core: EngineCore) -> None:
            self._sinks[request.id] = sink
            core.add(request)

        self._post(add)

    def abort(self, request: int) -> None:
        self._inbox.put(lambda core: core.abort(request))

    def stats(self) -> Stats:
        """Taken between two steps, after all that was submitted or aborted before."""
        answer: Future[Stats] = Future()
        try:
            self._post(lambda core: answer.set_result(core.stats()))
        except EngineClosedError:
            return self._last_stats
        return answer.result()

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            self._closed = True
            self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()
        atexit.unregister(self.close)

    def _post(self, command: Callable[[EngineCore], object]) -> None:
        self.check_open()
        with self._lock:  # nothing may follow the None that ends the loop
            self.check_open()
            self._inbox.put(command)

    def _run(self, core: EngineCore) -> None:
        while self._take_commands(core):
            try:
                core.step()
            except BaseException as error:  # a native library may raise outside Exception
                details = "".join(traceback.format_exception(error, limit=-3))
                core.fail_running(ModelError(f"The engine failed during a step.\n{details}"))
            self._deliver(core)
        for request in list(self._sinks):
            core.abort(request, EngineClosedError("The LLM was closed during the request."))
        self._deliver(core)
        self._last_stats = core.stats()
        core.executor.close()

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
            with contextlib.suppress(RuntimeError):  # its event loop has closed
                sink(update)
