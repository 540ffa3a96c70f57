"""Runs the tool calls of one turn side by side."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Hashable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from typedraft._tools.call import ToolCall
from typedraft._tools.function import ToolFunction
from typedraft.decoding.errors import OutputValidationError, ToolError
from typedraft.grammars.schema.validation import identity

T = TypeVar("T")


class Outcome(NamedTuple):
    value: Any = None
    failed: bool = False
    """Whether `value` tells the model of an error."""
    crash: BaseException | None = None
    """An exception that is the caller's to handle."""


async def execute(
    tools: Mapping[str, ToolFunction], calls: list[ToolCall], context: object
) -> list[Outcome]:
    keys = [sameness(call) if tools[call.name].once else n for n, call in enumerate(calls)]
    distinct = dict(zip(keys, calls, strict=True))
    runs = (_execute(tools[call.name], call, context) for call in distinct.values())
    outcomes = dict(zip(distinct, await asyncio.gather(*runs), strict=True))
    return [outcomes[key] for key in keys]


def execute_blocking(
    tools: Mapping[str, ToolFunction], calls: list[ToolCall], context: object
) -> list[Outcome]:
    return wait_for(execute(tools, calls, context)) if calls else []


def wait_for(work: Awaitable[T]) -> T:
    """On an event loop of its own, since the caller's thread may be running one already."""

    async def run() -> T:
        return await work

    result: T = _on_thread(lambda: asyncio.run(run())).result()
    return result


def sameness(call: ToolCall) -> Hashable:
    """Equal for identical calls."""
    return call.name, identity(call.arguments)


async def _execute(tool: ToolFunction, call: ToolCall, context: object) -> Outcome:
    try:
        prepared = tool.prepared(call, context)
    except OutputValidationError as error:  # the call came from saved messages
        return Outcome(f"Error: {error}", failed=True)
    try:
        async with asyncio.timeout(tool.timeout_seconds) as limit:
            if inspect.iscoroutinefunction(prepared):
                value = prepared()
            else:
                value = await asyncio.wrap_future(_on_thread(prepared))
            return Outcome(await value if inspect.isawaitable(value) else value)
    except ToolError as error:
        return Outcome(f"Error: {error}", failed=True)
    except Exception as error:
        if limit.expired():
            return Outcome(f"Error: no result after {tool.timeout_seconds:g} seconds.", failed=True)
        return Outcome(crash=error)


def _on_thread(work: Callable[[], Any]) -> Future[Any]:
    """A daemon thread, so that a tool that hangs holds up neither the run nor the exit."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except StopIteration as error:  # which asyncio's futures refuse to carry
            future.set_exception(RuntimeError(f"The tool raised {error!r}."))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return future
