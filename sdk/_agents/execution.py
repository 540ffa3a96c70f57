"""Runs the tool calls of one turn side by side."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from typedraft._calls.prompts.messages import ERROR
from typedraft._calls.tracing import TraceSpan
from typedraft._schemas.typed_values import validating_with
from typedraft._tools.call import ToolCall
from typedraft._tools.function import ToolFunction
from typedraft.decoding.errors import OutputValidationError, RequestTimeoutError, ToolError
from typedraft.grammars.schema.validation import identity


class ToolOutcome(NamedTuple):
    value: Any = None
    failed: bool = False
    """Whether `value` tells the model of an error."""
    crash: BaseException | None = None
    """An exception that is the caller's to handle."""
    is_repeat: bool = False


async def execute(
    tools: Mapping[str, ToolFunction], calls: list[ToolCall], context: object, seconds: float | None
) -> list[ToolOutcome]:
    """`seconds` is what the whole run has left."""
    keys = [sameness(call) if tools[call.name].once else n for n, call in enumerate(calls)]
    firsts = {key: keys.index(key) for key in keys}
    runs = (_traced(tools[calls[n].name], calls[n], context, seconds) for n in firsts.values())
    outcomes = dict(zip(firsts, await asyncio.gather(*runs), strict=True))
    return [outcomes[key]._replace(is_repeat=firsts[key] != n) for n, key in enumerate(keys)]


async def _traced(
    tool: ToolFunction, call: ToolCall, context: object, seconds: float | None
) -> ToolOutcome:
    known = {"tool.name": call.name, "tool.call.id": call.id, "tool.type": "function"}
    with (
        TraceSpan("execute_tool", call.name, known) as span,
        span.current(),
        validating_with(context),
    ):
        try:
            outcome = await asyncio.wait_for(_execute(tool, call, context), seconds)
        except TimeoutError:
            late = RequestTimeoutError(f"The run's timeout passed during a call to {call.name}.")
            outcome = ToolOutcome(crash=late)
        span.set_content("tool.call.arguments", call.arguments)
        span.set_content("tool.call.result", outcome.value)
        if outcome.failed or outcome.crash:
            span.fail(type(outcome.crash).__name__ if outcome.crash else ToolError.__name__)
    return outcome


def sameness(call: ToolCall) -> Hashable:
    """Equal for identical calls."""
    return call.name, identity(call.arguments)


async def _execute(tool: ToolFunction, call: ToolCall, context: object) -> ToolOutcome:
    try:
        prepared = tool.prepared(call, context)
    except OutputValidationError as error:  # the call came from saved messages
        return ToolOutcome(f"{ERROR}{error}", failed=True)
    try:
        async with asyncio.timeout(tool.timeout_seconds) as limit:
            if inspect.iscoroutinefunction(prepared):
                value = prepared()
            else:
                value = await asyncio.wrap_future(_on_thread(prepared))
            value = await value if inspect.isawaitable(value) else value
            if inspect.isasyncgen(value):
                return ToolOutcome([each async for each in value])
            if inspect.isgenerator(value):  # its body runs only now
                return ToolOutcome(await asyncio.wrap_future(_on_thread(partial(list, value))))
            return ToolOutcome(value)
    except ToolError as error:
        return ToolOutcome(f"{ERROR}{error}", failed=True)
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        if limit.expired():
            return ToolOutcome(
                f"{ERROR}no result after {tool.timeout_seconds:g} seconds.", failed=True
            )
        return ToolOutcome(crash=error)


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
