"""Bounds the work on one constraint or output, and stops it when its caller has gone.

Every loop that an input can make long calls `check`.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from typedraft.decoding.errors import EngineClosedError, SchemaError, TypedraftError

T = TypeVar("T")

MAX_PRINTED_CHARS = 20_000_000
"""Of a grammar in a backend's language."""


class AbandonedError(EngineClosedError):
    """Nobody waits for the work any more."""


@dataclass
class _Budget:
    deadline: float
    too_slow: TypedraftError
    printed_chars: int = 0


_budget: ContextVar[_Budget | None] = ContextVar("budget", default=None)
_callers_left: ContextVar[tuple[threading.Event, ...]] = ContextVar("callers_left", default=())


@contextlib.contextmanager
def time_limit(seconds: float, too_slow: TypedraftError) -> Iterator[None]:
    token = _budget.set(_Budget(time.monotonic() + seconds, too_slow))
    try:
        yield
    finally:
        _budget.reset(token)


@contextlib.contextmanager
def abandoned_on(event: threading.Event) -> Iterator[None]:
    token = _callers_left.set((*_callers_left.get(), event))
    try:
        yield
    finally:
        _callers_left.reset(token)


async def in_thread(work: Callable[..., T], *arguments: Any) -> T:
    """`asyncio.to_thread`, but cancelling it also stops the work."""
    with abandoned_on(left := threading.Event()):
        try:
            return await asyncio.to_thread(work, *arguments)
        finally:
            left.set()


def check() -> None:
    for left in _callers_left.get():
        if left.is_set():
            raise AbandonedError("The request was ended early.")
    if (budget := _budget.get()) and time.monotonic() > budget.deadline:
        raise budget.too_slow


def printed(text: str) -> str:
    """Counts a piece of a grammar's source."""
    check()
    if budget := _budget.get():
        budget.printed_chars += len(text)
        if budget.printed_chars > MAX_PRINTED_CHARS:
            raise SchemaError(
                f"The constraint's grammar has more than {MAX_PRINTED_CHARS:,} characters."
            )
    return text
