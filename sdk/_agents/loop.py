"""An agent's loop, written once: it yields what it needs done, and a driver does the waiting."""

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from typedraft._agents.execution import Outcome, execute, execute_blocking, wait_for
from typedraft._agents.transcript import AgentEvent, Transcript
from typedraft._llm import LLM
from typedraft._requests.result import Result, content_of
from typedraft._tools.call import ToolCall
from typedraft.decoding.errors import OutputValidationError


@dataclass(frozen=True)
class RunTools:
    """Is answered with the calls' outcomes."""

    calls: list[ToolCall]


@dataclass(frozen=True)
class CompleteTurn:
    """Is answered with the `Result`."""

    options: Any


@dataclass(frozen=True)
class StreamTurn:
    """Is answered with the last `Partial`. The driver passes the others on as events."""

    options: Any


Step: TypeAlias = AgentEvent[Any] | RunTools | CompleteTurn | StreamTurn | Awaitable[bool]
Steps: TypeAlias = Generator[Step, Any, None]


def agent_steps(
    transcript: Transcript, options: Mapping[str, Any], max_turns: int, *, streamed: bool
) -> Steps:
    while True:
        calls = yield from transcript.take_calls()
        for call in calls:
            yield AgentEvent("call", call=call)
        outcomes = yield RunTools(calls)
        yield from _results(transcript, calls, outcomes)
        if transcript.finished:
            break
        turn_options = _turn_options(options, transcript.turn, max_turns)
        last = (yield StreamTurn(turn_options)) if streamed else None
        if last and _stands(last.result, last.text):
            result, rest = last.result, last.delta
        else:
            result = yield CompleteTurn(turn_options)
            rest = content_of(result)
        transcript.add_turn(result)
        if rest:
            yield AgentEvent("text", rest)
    yield AgentEvent("done", run=transcript.run)


def drive(steps: Steps, llm: LLM, transcript: Transcript) -> Generator[AgentEvent[Any], None, None]:
    messages = transcript.run.messages
    answer: Any = None
    with _with_messages(messages):
        while step := _next_step(steps, answer):
            match step:
                case AgentEvent():
                    answer = None
                    yield step
                case RunTools(calls):
                    answer = execute_blocking(transcript.tools, calls, transcript.context)
                case CompleteTurn(options):
                    answer = llm.complete(messages, **options)
                case StreamTurn(options):
                    with contextlib.closing(llm.stream(messages, **options)) as pieces:
                        while not (answer := next(pieces)).result:
                            if answer.delta:
                                yield AgentEvent("text", answer.delta)
                case _:
                    answer = wait_for(step)


async def drive_async(
    steps: Steps, llm: LLM, transcript: Transcript
) -> AsyncGenerator[AgentEvent[Any], None]:
    messages = transcript.run.messages
    answer: Any = None
    with _with_messages(messages):
        while step := _next_step(steps, answer):
            match step:
                case AgentEvent():
                    answer = None
                    yield step
                case RunTools(calls):
                    answer = await execute(transcript.tools, calls, transcript.context)
                case CompleteTurn(options):
                    answer = await llm.acomplete(messages, **options)
                case StreamTurn(options):
                    async with contextlib.aclosing(llm.astream(messages, **options)) as pieces:
                        while not (answer := await anext(pieces)).result:
                            if answer.delta:
                                yield AgentEvent("text", answer.delta)
                case _:
                    answer = await step


def _next_step(steps: Steps, answer: Any) -> Any:
    try:
        return steps.send(answer)
    except StopIteration:
        return None


def _turn_options(options: Mapping[str, Any], turn: int, max_turns: int) -> Mapping[str, Any]:
    if turn + 1 >= max_turns:
        return {**options, "tool_choice": "none"}
    if turn and options.get("tool_choice") != "none":
        return {**options, "tool_choice": "auto"}
    return options


def _stands(streamed: Result[Any], shown: str) -> bool:
    """A stream is never retried, but an invalid call that nobody has seen can be."""
    return bool(shown) or not isinstance(streamed.error, OutputValidationError)


def _results(
    transcript: Transcript, calls: list[ToolCall], outcomes: list[Outcome]
) -> list[AgentEvent[Any]]:
    """Records all that finished before it raises, so that resuming runs none of them again."""
    events: list[AgentEvent[Any]] = [
        AgentEvent("result", call=transcript.add_result(call, outcome.value, outcome.failed))
        for call, outcome in zip(calls, outcomes, strict=True)
        if outcome.crash is None
    ]
    for outcome in outcomes:
        if outcome.crash is not None:
            raise outcome.crash
    return events


@contextlib.contextmanager
def _with_messages(messages: list[dict[str, Any]]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        vars(error)["messages"] = messages
        error.add_note("The agent's conversation so far is in this exception's `messages`.")
        raise
