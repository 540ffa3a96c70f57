"""The event loops on which blocking runs wait for async tools, hooks and policies."""

import asyncio
import contextlib
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from typing import Any


class EventLoops:
    """A run has one to itself, on a thread, since the caller's may be running one already. The next
    run gets it again, so that a tool can keep a client open."""

    def __init__(self) -> None:
        self._idle: list[asyncio.AbstractEventLoop] = []
        self._process = os.getpid()
        weakref.finalize(self, _stop, self._idle)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[Callable[[Awaitable[Any]], Any]]:
        """Yields a function that waits for an awaitable."""
        if self._process != os.getpid():  # their threads did not come along
            self._process, self._idle[:] = os.getpid(), []
        try:
            loop = self._idle.pop()
        except IndexError:
            loop = asyncio.new_event_loop()
            threading.Thread(target=_run, args=[loop], daemon=True).start()

        def wait_for(work: Awaitable[Any]) -> Any:
            future = asyncio.run_coroutine_threadsafe(_caught(work), loop)
            try:
                value, error = future.result()
            finally:
                future.cancel()
            if error:
                raise error
            return value

        try:
            yield wait_for
        finally:
            self._idle.append(loop)

    def close(self) -> None:
        _stop(self._idle)


async def _caught(work: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """An exit that a hook raises would otherwise stop the loop, and never reach the caller."""
    try:
        return await work, None
    except (SystemExit, KeyboardInterrupt) as error:
        return None, error


def _run(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()


def _stop(loops: list[asyncio.AbstractEventLoop]) -> None:
    while loops:
        loop = loops.pop()
        loop.call_soon_threadsafe(loop.stop)
