"""`Agent`: asks the model, runs the tools that it calls, and asks again until it answers."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import Any, Generic, Self, Unpack, overload

from typedraft._agents.default_policy import DefaultPolicy
from typedraft._agents.event_loops import EventLoops
from typedraft._agents.limits import Budget, Limits
from typedraft._agents.loop import AgentLoop, Check, Prepare
from typedraft._agents.mcp import MCPTools
from typedraft._agents.policy import Policy
from typedraft._agents.run import AgentEvent, AgentRun
from typedraft._agents.steps import drive, drive_async
from typedraft._agents.toolbox import Toolbox
from typedraft._agents.transcript import Approvals, Transcript
from typedraft._calls.options import Options, Settings, read_options
from typedraft._calls.plan import make_plan
from typedraft._calls.prompts.messages import Message, Prompt
from typedraft._llm import LLM, engine_of
from typedraft._signatures import Schema, T
from typedraft._tools.tool import ToolLike
from typedraft.decoding.checks import check_int
from typedraft.decoding.errors import ConfigError

DEFAULT_POLICY = DefaultPolicy()


class Agent(Generic[T]):
    """Keeps no state between runs, so any number of them may go on at once.

    A `tool_choice` that demands a call holds for the first turn. The last turn must answer.
    With `policy=None`, nothing steers the model.
    A run may override any request option, and its `timeout` is for all of it. An exception from a
    run has the conversation so far as `messages`.
    """

    @overload
    def __init__(
        self,
        llm: LLM,
        tools: Sequence[ToolLike | MCPTools] = (),
        /,
        *,
        schema: Schema[T] = None,
        prepare: Prepare | None = None,
        check: Check | None = None,
        policy: Policy | None = DEFAULT_POLICY,
        max_turns: int = 8,
        max_calls: int | None = None,
        max_total_tokens: int | None = None,
        max_seconds: float | None = None,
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
        prepare: Prepare | None = None,
        check: Check | None = None,
        policy: Policy | None = DEFAULT_POLICY,
        max_turns: int = 8,
        max_calls: int | None = None,
        max_total_tokens: int | None = None,
        max_seconds: float | None = None,
        max_result_chars: int = 4000,
        **options: Unpack[Options],
    ) -> None: ...
    def __init__(  # type: ignore[misc]
        self,
        llm: LLM,
        tools: Sequence[ToolLike | MCPTools] = (),
        *,
        schema: Any = None,
        prepare: Prepare | None = None,
        check: Check | None = None,
        policy: Policy | None = DEFAULT_POLICY,
        max_turns: int = 8,
        max_calls: int | None = None,
        max_total_tokens: int | None = None,
        max_seconds: float | None = None,
        max_result_chars: int = 4000,
        **options: Any,
    ) -> None:
        if not isinstance(llm, LLM):
            raise ConfigError(f"An Agent's first argument is an LLM, not {llm!r:.100}.")
        check_int("max_result_chars", max_result_chars, 1)
        self._limits = Limits(max_turns, max_calls, max_total_tokens, max_seconds)
        self._llm, self._schema, self._max_result_chars = llm, schema, max_result_chars
        self._options, self._prepare, self._check = options, prepare, check
        methods = ("before_turn", "review_call", "review_answer")
        if policy is not None and not all(callable(getattr(policy, x, None)) for x in methods):
            raise ConfigError(
                f"A policy is None, or has {', '.join(methods)}, not {policy!r:.100}."
            )
        self._policy, self._loops = policy, EventLoops()
        self._toolbox = Toolbox(tools or ())
        try:
            self._settings({})
        except BaseException:
            self.close()
            raise

    def run(
        self,
        prompt: Prompt,
        *,
        history: Sequence[Message] = (),
        approvals: Approvals = None,
        **options: Unpack[Options],
    ) -> AgentRun[T]:
        """Goes on until the model answers, or a call needs approval."""
        loop = self._loop(prompt, history, approvals, options, streamed=False)
        for _ in drive(loop.steps(), self._llm, self._loops):
            pass
        return loop.transcript.run

    async def arun(
        self,
        prompt: Prompt,
        *,
        history: Sequence[Message] = (),
        approvals: Approvals = None,
        **options: Unpack[Options],
    ) -> AgentRun[T]:
        """`run`, with async tools on the caller's event loop."""
        loop = self._loop(prompt, history, approvals, options, streamed=False)
        async for _ in drive_async(loop.steps(), self._llm):
            pass
        return loop.transcript.run

    def resume(
        self, messages: Sequence[Message], approvals: Approvals = None, **options: Unpack[Options]
    ) -> AgentRun[T]:
        """Goes on from a run's messages, which may come from another process."""
        return self.run(messages, approvals=approvals, **options)

    async def aresume(
        self, messages: Sequence[Message], approvals: Approvals = None, **options: Unpack[Options]
    ) -> AgentRun[T]:
        """`resume`, without blocking the event loop."""
        return await self.arun(messages, approvals=approvals, **options)

    def stream(
        self,
        prompt: Prompt,
        *,
        history: Sequence[Message] = (),
        approvals: Approvals = None,
        **options: Unpack[Options],
    ) -> Generator[AgentEvent[T], None, None]:
        """`run`, as events: text as it is written, each call and its result, and the end."""
        return drive(
            self._loop(prompt, history, approvals, options, streamed=True).steps(),
            self._llm,
            self._loops,
        )

    def astream(
        self,
        prompt: Prompt,
        *,
        history: Sequence[Message] = (),
        approvals: Approvals = None,
        **options: Unpack[Options],
    ) -> AsyncGenerator[AgentEvent[T], None]:
        """`stream`, without blocking the event loop."""
        loop = self._loop(prompt, history, approvals, options, streamed=True)
        return drive_async(loop.steps(), self._llm)

    def close(self) -> None:
        """Closes its MCP servers. The `LLM` stays open."""
        self._toolbox.close()
        self._loops.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    def _settings(self, own: Mapping[str, Any]) -> Settings:
        """This finds a bad tool, schema or option now, and not in the middle of a run."""
        if "tools" in own:
            raise ConfigError("A run has its agent's tools. Pick among them with prepare=.")
        tools = [*self._toolbox.tools.values()]
        settings = read_options(None, {**self._options, **own, "tools": tools})
        settings.check_one_sample("An Agent")
        make_plan(engine_of(self._llm), settings, self._schema)
        return settings

    def _loop(
        self,
        prompt: Prompt,
        history: Sequence[Message] | None,
        approvals: Approvals,
        own: Mapping[str, Any],
        *,
        streamed: bool,
    ) -> AgentLoop:
        settings = self._settings(own)
        calling, context = settings.calling, settings.context
        transcript = Transcript(
            calling.tools,
            prompt,
            history or (),
            approvals,
            context,
            self._max_result_chars,
            settings.prompting.images or (),
        )
        budget = Budget(self._limits, settings.params.timeout, transcript.run.messages)
        options = {
            **self._options,
            **own,
            "tool_choice": calling.tool_choice,
            "schema": self._schema,
            "images": None,  # they are in the conversation by now
        }
        hooks = self._prepare, self._check, self._policy
        return AgentLoop(
            engine_of(self._llm), self._toolbox, transcript, budget, options, *hooks, streamed
        )
