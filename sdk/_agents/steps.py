"""What an agent's loop needs done, and the two drivers that do the waiting."""

import contextlib
import inspect
from collections.abc import AsyncGenerator, Awaitable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from typedraft._agents.event_loops import EventLoops
from typedraft._agents.run import AgentEvent
from typedraft._calls import dispatch
from typedraft._calls.plan import Plan
from typedraft._calls.result import Partial
from typedraft._calls.tracing import TraceSpan
from typedraft._llm import LLM

T = TypeVar("T")


@dataclass(frozen=True)
class CompleteStep:
    """Is answered with the `Result`."""

    messages: list[dict[str, Any]]
    options: Any


@dataclass(frozen=True)
class StreamStep(CompleteStep):
    """Is answered with the last `Partial`. The driver passes the others on as events."""


@dataclass(frozen=True)
class Ask:
    """Is answered with what `work` returns."""

    plan: Plan
    work: dispatch.Steps[Any]


Steps: TypeAlias = Generator[AgentEvent[Any] | CompleteStep | Ask | Awaitable[Any], Any, T]


def awaited(answer: T | Awaitable[T]) -> Steps[T]:
    """What a function of the caller's has returned, be it plain or async."""
    result: T = (yield answer) if inspect.isawaitable(answer) else answer
    return result


def drive(
    steps: Steps[None], llm: LLM, loops: EventLoops
) -> Generator[AgentEvent[Any], None, None]:
    span = TraceSpan("invoke_agent", "", {})

    def answer_to(step: Any) -> Any:
        with span.current():
            if isinstance(step, CompleteStep):
                return llm.complete(step.messages, **step.options)
            if isinstance(step, Ask):
                return dispatch.run_all(step.plan, [step.work])[0]
            return wait_for(step)

    answer: Any = None
    with span, contextlib.closing(steps), loops.waiting() as wait_for:
        while step := _resumed(steps, answer):
            try:
                if isinstance(step, AgentEvent):
                    _trace(span, step)
                    yield step
                    answer = None
                elif isinstance(step, StreamStep):
                    with contextlib.closing(llm.stream(step.messages, **step.options)) as pieces:
                        while not (answer := _next_in(span, pieces)).result:
                            yield from _as_events(answer)
                else:
                    answer = answer_to(step)
            except Exception as error:
                answer = _Raised(error)


async def drive_async(steps: Steps[None], llm: LLM) -> AsyncGenerator[AgentEvent[Any], None]:
    span = TraceSpan("invoke_agent", "", {})

    async def within(work: Awaitable[T]) -> T:
        with span.current():
            return await work

    answer: Any = None
    with span, contextlib.closing(steps):
        while step := _resumed(steps, answer):
            try:
                if isinstance(step, AgentEvent):
                    _trace(span, step)
                    yield step
                    answer = None
                elif isinstance(step, StreamStep):
                    async with contextlib.aclosing(
                        llm.astream(step.messages, **step.options)
                    ) as pieces:
                        while not (answer := await within(anext(pieces))).result:
                            for event in _as_events(answer):
                                yield event
                elif isinstance(step, CompleteStep):
                    answer = await within(llm.acomplete(step.messages, **step.options))
                elif isinstance(step, Ask):
                    [answer] = await within(dispatch.run_all_async(step.plan, [step.work]))
                else:
                    answer = await within(step)
            except Exception as error:
                answer = _Raised(error)


def _trace(span: TraceSpan, event: AgentEvent[Any]) -> None:
    if step := event.intervention:
        span.add_event("typedraft.intervention", {"kind": step.kind, "reason": step.reason})


class _Raised(NamedTuple):
    error: Exception


def _resumed(steps: Steps[None], answer: Any) -> Any:
    try:
        return steps.throw(answer.error) if isinstance(answer, _Raised) else steps.send(answer)
    except StopIteration:
        return None


def _next_in(span: TraceSpan, pieces: Iterator[T]) -> T:
    with span.current():
        return next(pieces)


def _as_events(piece: Partial[Any]) -> list[AgentEvent[Any]]:
    return [AgentEvent("text", piece.delta, data=piece.data)] if piece.delta else []
