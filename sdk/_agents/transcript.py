"""An agent's conversation, and what it calls for next. It does no waiting of its own."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, TypeAlias, TypeVar

from pydantic_core import PydanticSerializationError, to_jsonable_python

from typedraft._agents.execution import ToolOutcome, sameness
from typedraft._agents.run import AgentRun
from typedraft._agents.steps import Steps, awaited
from typedraft._agents.tool_results import as_text
from typedraft._calls.prompts.messages import (
    ERROR,
    REFUSAL,
    Message,
    Prompt,
    checked_message,
    with_images,
    with_parts,
)
from typedraft._calls.prompts.pictures import Image
from typedraft._calls.result import Result
from typedraft._schemas.typed_values import validating_with
from typedraft._tools.call import ToolCall, as_message_part, with_parsed_arguments
from typedraft._tools.context import check_context
from typedraft._tools.function import ToolFunction
from typedraft.decoding.errors import ConfigError, OutputValidationError, ToolError
from typedraft.engine.request import total_usage

T = TypeVar("T")
Approvals: TypeAlias = Mapping[str, bool | str | Mapping[str, Any]] | bool | None
"""By call id, or for all pending calls: True to run it, False or a reason to refuse it, or other
arguments to run it with."""
RAN_ONCE = (
    "\n[This repeats an earlier call, and did not run again. If you mean it to, call once more.]"
)


class Transcript:
    def __init__(
        self,
        tools: Mapping[str, ToolFunction],
        prompt: Prompt,
        history: Sequence[Message],
        approvals: Approvals,
        context: object,
        max_result_chars: int,
        images: Sequence[Image] = (),
    ) -> None:
        new = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not all(isinstance(part, list | tuple) for part in (history, new)):
            raise ConfigError("A prompt is a string or a list of messages, and history is a list.")
        given = [*history, *new]
        messages = with_images([*map(checked_message, given)], images)
        kept = (
            with_parts(checked)
            if "images" in checked
            else own
            if isinstance(own, Mapping)
            else checked
            for own, checked in zip(given, messages, strict=True)
        )
        self.run: AgentRun[Any] = AgentRun(messages=copy.deepcopy([*map(dict, kept)]))
        self.tools, self._max_result_chars = tools, max_result_chars
        self.context = context
        for tool in tools.values():
            for hint in tool.binding.context_hints:
                check_context(tool.name, hint, context)
        self._open = _unanswered(messages)
        ids = [call.id for call in self._open]
        if isinstance(approvals, bool):
            approvals = dict.fromkeys(ids, approvals)
        self._approvals = dict(approvals or {})
        if unknown := self._approvals.keys() - ids:
            raise ConfigError(f"No call with the id {unknown.pop()!r} is pending. Pending: {ids}.")
        if not all(
            isinstance(verdict, bool | str | Mapping) for verdict in self._approvals.values()
        ):
            raise ConfigError(
                "An approval is True, False, the reason for refusing as a string, or a dict of "
                "edited arguments."
            )
        if lost := [call.name for call in self._open if call.name not in tools]:
            raise ConfigError(f"The messages call {lost[0]!r}, which this agent does not have.")
        self._open = [*map(self._edited, self._open)]
        self.finished = False
        self.policy_notes: dict[Any, Any] = {}

    @property
    def turn(self) -> int:
        """How often the model has spoken since the user last did."""
        roles = [message["role"] for message in reversed(self.run.messages)]
        return roles[: [*roles, "user"].index("user")].count("assistant")

    def earlier(self, like: ToolCall | None = None) -> list[ToolCall]:
        """The calls that have been answered since the user last spoke, or those `like` one."""
        recent = [*takewhile(lambda x: x["role"] != "user", reversed(self.run.messages))][::-1]
        parts, calls = {}, []
        for message in map(checked_message, recent):
            for part in message.get("tool_calls") or ():
                parts[part.get("id")] = with_parsed_arguments(part, may_be_cut=True)["function"]
            if function := parts.get(message.get("tool_call_id", ())):
                failed = message["content"].startswith((ERROR, REFUSAL))
                calls.append(
                    ToolCall(
                        **function,
                        id=message["tool_call_id"],
                        result=message["content"],
                        failed=failed,
                    )
                )
        return [call for call in calls if like is None or sameness(call) == sameness(like)]

    @staticmethod
    def was_refused(call: ToolCall) -> bool:
        return str(call.result).startswith(REFUSAL)

    def note_result(self, result: Result[Any]) -> None:
        self.run.turns.append(result)
        self.run.usage = total_usage(self.run.usage, result.usage)
        if result.error:
            raise result.error

    def add_turn(self, result: Result[Any]) -> None:
        self.run.messages.append(result.message)
        self._open, self.finished = list(result.tool_calls), not result.tool_calls

    @property
    def has_open_calls(self) -> bool:
        return bool(self._open)

    def take_calls(self) -> Steps[list[ToolCall]]:
        """The open calls that may run. Refused ones are answered, and the rest become pending."""
        allowed, twins = [], [self._twin_of(call) for call in self._open]
        for call, twin in zip(self._open, twins, strict=True):
            tool, verdict = self.tools[call.name], self._approvals.get(call.id)
            if twin:
                self.add_outcome(call, ToolOutcome(twin.result, twin.failed, is_repeat=True))
            elif verdict is False or isinstance(verdict, str):
                self.add_outcome(call, ToolOutcome(f"{REFUSAL} {verdict or ''}".strip(), True))
            elif reason := (yield from self._objection(tool, call)):
                self.add_outcome(call, ToolOutcome(f"{ERROR}{reason}", True))
            elif verdict is None and (
                yield from awaited(self._with_context(tool.needs_approval, call))
            ):
                with contextlib.suppress(OutputValidationError):  # then it can only be edited
                    call = replace(
                        call, typed_arguments=self._with_context(tool.typed_arguments, call)
                    )
                self.run.pending.append(call)
                self.finished = True
            else:
                allowed.append(call)
        self._open = []
        return allowed

    def add_outcome(self, call: ToolCall, outcome: ToolOutcome) -> ToolCall:
        if outcome.is_repeat and isinstance(outcome.value, str):
            outcome = outcome._replace(value=outcome.value.removesuffix(RAN_ONCE))
        text = as_text(outcome.value, self._max_result_chars) + RAN_ONCE * outcome.is_repeat
        self.run.messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
        self.run.calls.append(done := replace(call, result=text, failed=outcome.failed))
        return done

    def _twin_of(self, call: ToolCall) -> ToolCall | None:
        """The same call, if it has just run, and this one is not to run too.

        That is so within a turn. In a later turn it is so for a tool that changes something, until
        the model has been told. It may have forgotten, but then it can insist.
        """
        tool, same = self.tools[call.name], self.earlier(call)
        own = {part.get("id") for part in self._last_turn().get("tool_calls", ())}
        if not (tool.once and same) or self.was_refused(last := same[-1]):
            return None
        if last.id in own:  # it ran before a pause
            return last
        was_told = str(last.result).endswith(RAN_ONCE)
        since = takewhile(lambda each: each.id != last.id, reversed(self.earlier()))
        is_stale = any(x.name in self.tools and not self.tools[x.name].read_only for x in since)
        return None if tool.read_only or last.failed or was_told or is_stale else last

    def _objection(self, tool: ToolFunction, call: ToolCall) -> Steps[str | None]:
        try:
            reason = yield from awaited(self._with_context(tool.objection, call))
        except ToolError as error:
            return str(error)
        if not isinstance(reason, str | None):
            raise ConfigError(f"A check returns None, or a reason as text, not {reason!r:.100}.")
        return reason

    def _with_context(self, work: Callable[[ToolCall], T], call: ToolCall) -> T:
        with validating_with(self.context):
            return work(call)

    def _edited(self, call: ToolCall) -> ToolCall:
        """The conversation is edited too, so that the model is told what really ran."""
        if not isinstance(arguments := self._approvals.get(call.id), Mapping):
            return call
        try:
            call = replace(call, arguments=to_jsonable_python(dict(arguments), by_alias=True))
            self._with_context(self.tools[call.name].typed_arguments, call)
        except (OutputValidationError, PydanticSerializationError) as error:
            raise ConfigError(
                f"The edited arguments of {call.name} are refused. {error}"
            ) from error
        turn = self._last_turn()
        turn["tool_calls"] = [
            as_message_part(call) if part.get("id") == call.id else part
            for part in turn["tool_calls"]
        ]
        return call

    def _last_turn(self) -> dict[str, Any]:
        return [message for message in self.run.messages if message["role"] != "tool"][-1]


def _unanswered(messages: Sequence[Message]) -> list[ToolCall]:
    calls: dict[str, Any] = {}
    for message in messages:
        if message["role"] == "tool":
            calls.pop(message.get("tool_call_id", ""), None)
            continue
        if calls:
            raise ConfigError(
                f"The call {next(iter(calls))!r} in the history has no result. "
                "Resume the run with agent.resume(messages, approvals) before asking more."
            )
        for call in message.get("tool_calls") or ():
            calls[with_parsed_arguments(call, may_be_cut=True).get("id", "")] = call
    return [
        ToolCall(**with_parsed_arguments(call)["function"], id=id_) for id_, call in calls.items()
    ]
