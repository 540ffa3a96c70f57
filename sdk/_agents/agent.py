"""`Agent`: asks the model, runs the tools that it calls, and asks again until it answers."""

import contextlib
from collections.abc import AsyncGenerator, Generator, Sequence
from typing import Any, Generic, Self, Unpack, overload

from typedraft._agents.loop import Steps, agent_steps, drive, drive_async
from typedraft._agents.mcp import Connection, MCPTools
from typedraft._agents.transcript import AgentEvent, AgentRun, Approvals, Transcript
from typedraft._llm import LLM, engine_of
from typedraft._prompts.messages import Message, Prompt
from typedraft._requests.options import Options, read_options
from typedraft._requests.plan import make_plan
from typedraft._signatures import Schema, T
from typedraft._tools.tool import ToolLike, read_tools
from typedraft.decoding.checks import check_int
from typedraft.decoding.errors import ConfigError


class Agent(Generic[T]):
    """Keeps no state between runs, so any number of them may go on at once.

    A `tool_choice` that demands a call holds for the first turn. The last turn must answer.
    A run's `context` goes to each tool's `Context` parameter. An exception from a run has the
    conversation so far as `messages`.
    """

    @overload
    def __init__(
        self,
        llm: LLM,
        tools: Sequence[ToolLike | MCPTools] = (),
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
        tools: Sequence[ToolLike | MCPTools] = (),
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
        tools: Sequence[ToolLike | MCPTools] = (),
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
        with contextlib.ExitStack() as connections:
            options["tools"] = [*read_tools(_with_connected(tools or (), connections)).values()]
            settings = read_options(None, options)
            settings.check_one_sample("An Agent")
            # This finds a bad tool, schema or option now, and not in the middle of a run.
            make_plan(engine_of(llm), settings, schema)
            self._tools = settings.calling.tools
            if idle := [name for name, tool in self._tools.items() if tool.fn is None]:
                raise ConfigError(f"The tool {idle[0]!r} has no function. Use Tool.from_schema.")
            self._connections = connections.pop_all()
        self._llm, self._max_turns, self._max_result_chars = llm, max_turns, max_result_chars
        self._options = {**options, "schema": schema}

    def run(
        self,
        prompt: Prompt,
        *,
        history: Sequence[Message] = (),
        approvals: Approvals = None,
        context: object = None,
    ) -> AgentRun[T]:
        """Goes on until the model answers, or a call needs approval."""
        transcript = self._transcript(prompt, history, approvals, context)
        for _ in drive(self._steps(transcript, streamed=False), self._llm, transcript):
            pass
        return transcript.run

    async def arun(
        self,
        prompt: Prompt,
        *,
        history: Sequence[Message] = (),
        approvals: Approvals = None,
        context: object = None,
    ) -> AgentRun[T]:
        """`run`, with async tools on the caller's event loop."""
        transcript = self._transcript(prompt, history, approvals, context)
        async for _ in drive_async(self._steps(transcript, streamed=False), self._llm, transcript):
            pass
        return transcript.run

    def resume(
        self, messages: Sequence[Message], approvals: Approvals = None, *, context: object = None
    ) -> AgentRun[T]:
        """Goes on from a run's messages, which may come from another process."""
        return self.run(messages, approvals=approvals, context=context)

    async def aresume(
        self, messages: Sequence[Message], approvals: Approvals = None, *, context: object = None
    ) -> AgentRun[T]:
        """`resume`, without blocking the event loop."""
        return await self.arun(messages, approvals=approvals, context=context)

    def stream(
        self,
        prompt: Prompt,
        *,
        history: Sequence[Message] = (),
        approvals: Approvals = None,
        context: object = None,
    ) -> Generator[AgentEvent[T], None, None]:
        """`run`, as events: text as it is written, each call and its result, and the end."""
        transcript = self._transcript(prompt, history, approvals, context)
        return drive(self._steps(transcript, streamed=True), self._llm, transcript)

    def astream(
        self,
        prompt: Prompt,
        *,
        history: Sequence[Message] = (),
        approvals: Approvals = None,
        context: object = None,
    ) -> AsyncGenerator[AgentEvent[T], None]:
        """`stream`, without blocking the event loop."""
        transcript = self._transcript(prompt, history, approvals, context)
        return drive_async(self._steps(transcript, streamed=True), self._llm, transcript)

    def close(self) -> None:
        """Closes its MCP servers. The `LLM` stays open."""
        self._connections.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _transcript(
        self,
        prompt: Prompt,
        history: Sequence[Message] | None,
        approvals: Approvals,
        context: object,
    ) -> Transcript:
        return Transcript(
            self._tools, prompt, history or (), approvals, context, self._max_result_chars
        )

    def _steps(self, transcript: Transcript, *, streamed: bool) -> Steps:
        return agent_steps(transcript, self._options, self._max_turns, streamed=streamed)


def _with_connected(tools: Any, connections: contextlib.ExitStack) -> Any:
    """With each MCP server's tools in its place."""
    if not isinstance(tools, list | tuple):
        return tools
    found = []
    for tool in tools:
        if isinstance(tool, MCPTools):
            connections.callback((connection := Connection(tool)).close)
            found += connection.tools()
        else:
            found.append(tool)
    return found
