"""An agent's conversation, and what it calls for next. It does no waiting of its own."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, TypeVar, cast

from pydantic_core import to_jsonable_python

from typedraft._prompts.messages import Message, Prompt, checked_message
from typedraft._requests.result import Result
from typedraft._tools.call import ToolCall, with_parsed_arguments
from typedraft._tools.function import ToolFunction
from typedraft.decoding.errors import ConfigError
from typedraft.engine.request import Usage, total_usage

T = TypeVar("T")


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
        approvals: Mapping[str, bool | str] | bool | None,
        max_result_chars: int,
    ) -> None:
        new = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not all(isinstance(part, list | tuple) for part in (history, new)):
            raise ConfigError("A prompt is a string or a list of messages, and history is a list.")
        messages = [*map(checked_message, (*history, *new))]
        self.run: AgentRun[Any] = AgentRun(messages=copy.deepcopy([*map(dict, (*history, *new))]))
        self.tools, self._max_result_chars = tools, max_result_chars
        self._open = _unanswered(messages)
        ids = [call.id for call in self._open]
        if isinstance(approvals, bool):
            approvals = dict.fromkeys(ids, approvals)
        self._approvals = dict(approvals or {})
        if unknown := self._approvals.keys() - ids:
            raise ConfigError(f"No call with the id {unknown.pop()!r} is pending. Pending: {ids}.")
        if not all(isinstance(verdict, bool | str) for verdict in self._approvals.values()):
            raise ConfigError("An approval is True, False, or the reason for refusing as a string.")
        if lost := [call.name for call in self._open if call.name not in tools]:
            raise ConfigError(f"The messages call {lost[0]!r}, which this agent does not have.")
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

    def take_calls(self) -> list[ToolCall]:
        """The open calls that may run. Refused ones are answered, and the rest become pending."""
        allowed = []
        for call in self._open:
            verdict = self._approvals.get(call.id)
            if verdict is None and self.tools[call.name].needs_approval(call):
                self.run.pending.append(call)
                self.finished = True
            elif verdict is None or verdict is True:
                allowed.append(call)
            else:
                self.add_result(call, f"The user refused this call. {verdict or ''}".strip(), True)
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
