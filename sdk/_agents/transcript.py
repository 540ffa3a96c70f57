"""An agent's conversation, and what it calls for next. It does no waiting of its own."""

import contextlib
import copy
import inspect
import json
from collections.abc import Awaitable, Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, Generic, Literal, TypeAlias, TypeVar, cast

from pydantic_core import PydanticSerializationError, to_jsonable_python

from typedraft._agents.execution import sameness
from typedraft._prompts.messages import Message, Prompt, checked_message
from typedraft._requests.result import Result
from typedraft._tools.call import ToolCall, as_message_part, with_parsed_arguments
from typedraft._tools.context import check_context
from typedraft._tools.function import ToolFunction
from typedraft.decoding.errors import ConfigError, OutputValidationError
from typedraft.engine.request import Usage, total_usage

T = TypeVar("T")
Approvals: TypeAlias = Mapping[str, bool | str | Mapping[str, Any]] | bool | None
"""By call id, or for all pending calls: True to run it, False or a reason to refuse it, or other
arguments to run it with."""
REFUSAL = "The user refused this call."


@dataclass(kw_only=True)
class AgentRun(Generic[T]):
    """What an agent did, and its answer."""

    messages: list[dict[str, Any]]
    """The whole conversation, as plain JSON in OpenAI's format. It leaves out `system`."""
    calls: list[ToolCall] = field(default_factory=list)
    """Those that this run carried out, with their results."""
    pending: list[ToolCall] = field(default_factory=list)
    """Those that await approval. If there are any, the run has no value yet."""
    turns: list[Result[Any]] = field(default_factory=list, repr=False)
    usage: Usage = field(default_factory=Usage)

    @property
    def value(self) -> T:
        """The validated answer."""
        if self.pending:
            raise ConfigError(
                f"The run awaits approval of {', '.join(call.name for call in self.pending)}. "
                "Go on with agent.resume(run.messages, approvals)."
            )
        return cast(T, self.turns[-1].value)


@dataclass(frozen=True)
class AgentEvent(Generic[T]):
    """One piece of an agent's stream."""

    kind: Literal["text", "call", "result", "done"]
    delta: str = ""
    """For "text", the next piece of the answer."""
    call: ToolCall | None = None
    """For "call", before it runs, and for "result", after."""
    run: AgentRun[T] | None = None
    """For "done"."""


class Transcript:
    def __init__(
        self,
        tools: Mapping[str, ToolFunction],
        prompt: Prompt,
        history: Sequence[Message],
        approvals: Approvals,
        context: object,
        max_result_chars: int,
    ) -> None:
        new = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not all(isinstance(part, list | tuple) for part in (history, new)):
            raise ConfigError("A prompt is a string or a list of messages, and history is a list.")
        messages = [*map(checked_message, (*history, *new))]
        self.run: AgentRun[Any] = AgentRun(messages=copy.deepcopy([*map(dict, (*history, *new))]))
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

    @property
    def turn(self) -> int:
        """How often the model has spoken since the user last did."""
        roles = [message["role"] for message in reversed(self.run.messages)]
        return roles[: [*roles, "user"].index("user")].count("assistant")

    def add_turn(self, result: Result[Any]) -> None:
        self.run.turns.append(result)
        self.run.usage = total_usage(self.run.usage, result.usage)
        if result.error:
            raise result.error
        self.run.messages.append(result.message)
        self._open, self.finished = list(result.tool_calls), not result.tool_calls

    def take_calls(self) -> Generator[Awaitable[bool], bool, list[ToolCall]]:
        """The open calls that may run. Refused ones are answered, and the rest become pending.
        It yields what an async approval rule has returned, and is sent the result."""
        allowed, earlier = [], self._results_of_this_turn()
        for call in self._open:
            tool, verdict = self.tools[call.name], self._approvals.get(call.id)
            if tool.once and sameness(call) in earlier:  # its twin ran before a pause
                self.add_result(call, earlier[sameness(call)], False)
            elif verdict is None and (yield from _awaited(tool.needs_approval(call))):
                with contextlib.suppress(OutputValidationError):  # then it can only be edited
                    call = replace(call, typed_arguments=tool.typed_arguments(call))
                self.run.pending.append(call)
                self.finished = True
            elif verdict is None or verdict is True or isinstance(verdict, Mapping):
                allowed.append(call)
            else:
                self.add_result(call, f"{REFUSAL} {verdict or ''}".strip(), True)
        self._open = []
        return allowed

    def add_result(self, call: ToolCall, value: Any, failed: bool) -> ToolCall:
        text = value if isinstance(value, str) else _as_json(value)
        text = text.encode(errors="replace").decode()
        if (extra := len(text) - self._max_result_chars) > 0:
            text = f"{text[: self._max_result_chars]}\n[{extra:,} more characters were cut.]"
        self.run.messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
        self.run.calls.append(done := replace(call, result=text, failed=failed))
        return done

    def _edited(self, call: ToolCall) -> ToolCall:
        """The conversation is edited too, so that the model is told what really ran."""
        if not isinstance(arguments := self._approvals.get(call.id), Mapping):
            return call
        try:
            call = replace(call, arguments=to_jsonable_python(dict(arguments), by_alias=True))
            self.tools[call.name].typed_arguments(call)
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

    def _results_of_this_turn(self) -> dict[Hashable, str]:
        """Of its calls that have run, by their `sameness`."""
        answers = takewhile(lambda message: message["role"] == "tool", reversed(self.run.messages))
        results = {answer.get("tool_call_id"): str(answer["content"]) for answer in answers}
        parts = self._last_turn().get("tool_calls") if results and self._open else ()
        return {
            sameness(ToolCall(**with_parsed_arguments(part, may_be_cut=True)["function"])): result
            for part in parts or ()
            if not (result := results.get(part.get("id"), REFUSAL)).startswith(REFUSAL)
        }


def _as_json(value: Any) -> str:
    return json.dumps(to_jsonable_python(value, fallback=str, bytes_mode="hex"), ensure_ascii=False)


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


def _awaited(answer: bool | Awaitable[bool]) -> Generator[Awaitable[bool], bool, bool]:
    return (yield answer) if inspect.isawaitable(answer) else answer
