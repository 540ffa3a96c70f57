"""An agent's loop, written once: it yields what it needs done, and a driver does the waiting."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from pydantic_core import to_jsonable_python

from typedraft._agents.execution import execute
from typedraft._agents.limits import Budget
from typedraft._agents.policy import Policy
from typedraft._agents.run import AgentEvent, AgentRun, AgentTurn
from typedraft._agents.steps import Steps, awaited
from typedraft._agents.toolbox import Toolbox
from typedraft._agents.transcript import Transcript
from typedraft._agents.turn import TurnTaker
from typedraft._calls.prompts.messages import correction
from typedraft._calls.result import content_of
from typedraft._tools.tool import Tool, function_of
from typedraft._tools.turn import MAX_CALLS, ToolOptions
from typedraft.decoding.errors import ConfigError, OutputValidationError
from typedraft.decoding.params import SamplingParams
from typedraft.engine.handle import Engine

Prepare: TypeAlias = Callable[[AgentTurn], Awaitable[None] | None]
Check: TypeAlias = Callable[[Any, AgentRun[Any]], Awaitable[str | None] | str | None]


@dataclass
class AgentLoop:
    engine: Engine
    toolbox: Toolbox
    transcript: Transcript
    budget: Budget
    options: Mapping[str, Any]
    prepare: Prepare | None
    check: Check | None
    policy: Policy | None
    streamed: bool

    def steps(self) -> Steps[None]:
        run = self.transcript.run
        try:
            if self.transcript.has_open_calls:  # a server may have restarted during the pause
                yield from self._refresh_tools()
            yield from self._run_calls()
            while not self.transcript.finished:
                yield from self._take_turn()
                yield from self._run_calls()
        except Exception as error:
            self.budget.note_in(run.messages)
            vars(error)["messages"] = run.messages
            error.add_note("The agent's conversation so far is in this exception's `messages`.")
            raise
        if run.pending:
            self.budget.note_in(run.messages)
        yield AgentEvent("done", run=run)

    def _run_calls(self) -> Steps[None]:
        """Records all that finished before it raises, so that resuming runs none of them again."""
        transcript = self.transcript
        if not (calls := (yield from transcript.take_calls())):
            return
        for call in calls:
            yield AgentEvent("call", call=call)
        outcomes = yield execute(
            transcript.tools, calls, transcript.context, self.budget.seconds_left()
        )
        done, crashes = [], [each.crash for each in outcomes if each.crash]
        for call, outcome in zip(calls, outcomes, strict=True):
            try:
                done += [] if outcome.crash else [transcript.add_outcome(call, outcome)]
            except Exception as error:  # its result has no form as text
                crashes.append(error)
        if crashes:
            raise crashes[0]
        for call in done:
            yield AgentEvent("result", call=call)

    def _take_turn(self) -> Steps[None]:
        """An answer that the check refuses is asked for again, and stays out of the messages."""
        transcript, run, refusals = self.transcript, self.transcript.run, list[Any]()
        options = yield from self._turn_options()
        for retries_left in range(options.get("retries", SamplingParams.retries), -1, -1):
            options["timeout"] = self.budget.seconds_left()
            # What has been streamed cannot be taken back.
            messages, streamed = [*run.messages, *refusals], self.streamed and not self.check
            turn = yield from TurnTaker(
                self.engine, transcript, self.policy, messages, options, streamed
            ).take()
            result, usage = turn.result, turn.result.usage
            self.budget.tokens += usage.prompt_tokens + usage.output_tokens
            transcript.note_result(result)
            reason = None
            if self.check and not result.tool_calls:
                reason = yield from awaited(self.check(result.value, run))
            if reason is None:
                transcript.add_turn(result)
                if turn.rest:
                    is_typed = options["schema"] is not None and not result.tool_calls
                    data = (
                        to_jsonable_python(result.value, by_alias=True, fallback=str)
                        if is_typed
                        else content_of(result)
                    )
                    yield AgentEvent("text", turn.rest, data=data)
                return
            if not isinstance(reason, str):
                raise ConfigError(
                    f"A check returns None, or a reason as text, not {reason!r:.100}."
                )
            refusals = correction(content_of(result), error := OutputValidationError(reason))
            if not retries_left:
                error.text = result.text
                raise error

    def _refresh_tools(self) -> Steps[dict[str, Tool]]:
        if self.toolbox.may_change:
            yield asyncio.to_thread(self.toolbox.refresh, self.budget.seconds_to_wait())
        return self.toolbox.tools

    def _turn_options(self) -> Steps[dict[str, Any]]:
        transcript, options = self.transcript, dict(self.options)
        tools = yield from self._refresh_tools()
        transcript.tools = {name: function_of(tool) for name, tool in tools.items()}
        turn = AgentTurn(
            [*tools], options.get("system"), transcript.run, transcript.context, transcript.turn
        )
        if self.prepare:
            yield from awaited(self.prepare(turn))
        if unknown := [name for name in turn.tools if name not in tools]:
            raise ConfigError(f"prepare offers {unknown[0]!r}. The tools are: {', '.join(tools)}.")
        options |= {"tools": [tools[name] for name in turn.tools], "system": turn.system}
        made, choice = len(transcript.earlier()), options.get("tool_choice", "auto")
        if choice == "none" or not turn.tools:
            return options | {"tool_choice": "none"}
        if limit := self.budget.reached(turn.number, made):
            transcript.run.limit = limit
            return options | {"tool_choice": "none"}
        if turn.number or choice not in ("required", *turn.tools):
            options["tool_choice"] = "auto"
        if (most := self.budget.limits.max_calls) is not None:
            given = {"parallel_tool_calls": options.get("parallel_tool_calls", True)}
            usual = ToolOptions(
                transcript.tools, options.get("tool_choice", "auto"), **given
            ).max_calls
            options["parallel_tool_calls"] = min(usual, most - made, MAX_CALLS)
        return options
