"""`Agent`: asks the model, runs the tools that it calls, and asks again until it answers."""

import contextlib
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeAlias, Unpack, overload

from typedraft._agents.execution import Outcome, execute, execute_blocking
from typedraft._agents.transcript import AgentEvent, AgentRun, Transcript
from typedraft._llm import LLM, Schema, T
from typedraft._requests.options import Message, Options, Prompt
from typedraft._requests.result import Result
from typedraft._tools.tool import ToolCall, ToolLike
from typedraft.decoding.checks import check_int
from typedraft.decoding.errors import ConfigError, OutputValidationError

Approvals: TypeAlias = Mapping[str, bool | str] | bool | None
"""By call id, or for all pending calls: True to run it, False or a reason to refuse it."""


class Agent(Generic[T]):
    """Keeps no state between runs, so any number of them may go on at once.

    A `tool_choice` that demands a call holds for the first turn. The last turn must answer.
    An exception from a run has the conversation so far as `messages`.
    """

    @overload
    def __init__(
        self,
        llm: LLM,
        tools: Sequence[ToolLike] = (),
        /,
        *,
        schema: Schema[T] = None,
        max_turns: int = 8,
        max_result_chars: int = 4000,
        **options: Unpack[Options],
    ) -> None: ...
    @overload
    def __init__(
        self: "Agent[Any]",
        llm: LLM,
        tools: Sequence[ToolLike] = (),
        /,
        *,
        schema: object,
        max_turns: int = 8,
        max_result_chars: int = 4000,
        **options: Unpack[Options],
    ) -> None: ...
    def __init__(  # type: ignore[misc]
        self,
        llm: LLM,
        tools: Sequence[ToolLike] = (),
        *,
        schema: Any = None,
        max_turns: int = 8,
        max_result_chars: int = 4000,
        **options: Any,
    ) -> None:
        if not isinstance(llm, LLM):
            raise ConfigError(f"An Agent's first argument is an LLM, not {llm!r:.100}.")
        check_int("max_turns", max_turns, 1)
        check_int("max_result_chars", max_result_chars, 1)
        # This finds a bad tool, schema or option now, and not in the middle of a run.
        self._tools = llm._task(
            "stream", "", None, schema, {"tools": tools, **options}
        ).settings.tools
        if idle := [name for name, tool in self._tools.items() if tool._fn is None]:
            raise ConfigError(f"The tool {idle[0]!r} has no function. Use Tool.from_schema.")
        self._llm, self._max_turns, self._max_result_chars = llm, max_turns, max_result_chars
        self._options = {**options, "schema": schema, "tools": [*self._tools.values()]}

    def run(
        self, prompt: Prompt, *, history: Sequence[Message] = (), approvals: Approvals = None
    ) -> AgentRun[T]:
        transcript = self._transcript(prompt, history, approvals)
        for _ in self._events(transcript, streamed=False):
            pass
        return transcript.run

    async def arun(
        self, prompt: Prompt, *, history: Sequence[Message] = (), approvals: Approvals = None
    ) -> AgentRun[T]:
        transcript = self._transcript(prompt, history, approvals)
        async for _ in self._async_events(transcript, streamed=False):
            pass
        return transcript.run

    def resume(self, messages: Sequence[Message], approvals: Approvals = None) -> AgentRun[T]:
        """Goes on from a run's messages, which may come from another process."""
        return self.run(messages, approvals=approvals)

    async def aresume(
        self, messages: Sequence[Message], approvals: Approvals = None
    ) -> AgentRun[T]:
        return await self.arun(messages, approvals=approvals)

    def stream(
        self, prompt: Prompt, *, history: Sequence[Message] = (), approvals: Approvals = None
    ) -> Generator[AgentEvent[T], None, None]:
        return self._events(self._transcript(prompt, history, approvals), streamed=True)

    def astream(
        self, prompt: Prompt, *, history: Sequence[Message] = (), approvals: Approvals = None
    ) -> AsyncGenerator[AgentEvent[T], None]:
        return self._async_events(self._transcript(prompt, history, approvals), streamed=True)

    def _transcript(
        self, prompt: Prompt, history: Sequence[Message] | None, approvals: Approvals
    ) -> Transcript:
        return Transcript(self._tools, prompt, history or (), approvals, self._max_result_chars)

    def _turn_options(self, transcript: Transcript) -> Any:
        if transcript.turn + 1 >= self._max_turns:
            return {**self._options, "tool_choice": "none"}
        if transcript.turn and self._options.get("tool_choice") != "none":
            return {**self._options, "tool_choice": "auto"}
        return self._options

    def _events(
        self, transcript: Transcript, *, streamed: bool
    ) -> Generator[AgentEvent[T], None, None]:
        llm, messages = self._llm, transcript.run.messages
        with _with_messages(messages):
            while True:
                calls = transcript.take_calls()
                yield from (AgentEvent("call", call=call) for call in calls)
                yield from _results(transcript, calls, execute_blocking(self._tools, calls))
                if transcript.finished:
                    break
                options, piece = self._turn_options(transcript), None
                if streamed:
                    with contextlib.closing(llm.stream(messages, **options)) as pieces:
                        while not (piece := next(pieces)).result:
                            yield AgentEvent("text", piece.delta)
                if piece and piece.result and _stands(piece.result, piece.text):
                    result, rest = piece.result, piece.delta
                else:
                    result = llm.complete(messages, **options)
                    rest = result._content
                transcript.add_turn(result)
                if rest:
                    yield AgentEvent("text", rest)
        yield AgentEvent("done", run=transcript.run)

    async def _async_events(
        self, transcript: Transcript, *, streamed: bool
    ) -> AsyncGenerator[AgentEvent[T], None]:
        llm, messages = self._llm, transcript.run.messages
        with _with_messages(messages):
            while True:
                for call in (calls := transcript.take_calls()):
                    yield AgentEvent("call", call=call)
                for event in _results(transcript, calls, await execute(self._tools, calls)):
                    yield event
                if transcript.finished:
                    break
                options, piece = self._turn_options(transcript), None
                if streamed:
                    async with contextlib.aclosing(llm.astream(messages, **options)) as pieces:
                        while not (piece := await anext(pieces)).result:
                            yield AgentEvent("text", piece.delta)
                if piece and piece.result and _stands(piece.result, piece.text):
                    result, rest = piece.result, piece.delta
                else:
                    result = await llm.acomplete(messages, **options)
                    rest = result._content
                transcript.add_turn(result)
                if rest:
                    yield AgentEvent("text", rest)
        yield AgentEvent("done", run=transcript.run)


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
