"""What an agent's caller sees of a run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar, cast

from typedraft._calls.result import Result
from typedraft._tools.call import ToolCall
from typedraft.decoding.errors import ConfigError
from typedraft.engine.request import Usage

T = TypeVar("T")


@dataclass(frozen=True)
class Intervention:
    """One step of a policy."""

    kind: Literal["remind", "push", "withdraw", "aim"]
    """To "remind" shows the model the reason, and leaves it free. To "push" masks it into a call to
    one of `tools`. To "withdraw" drops a call or an answer, and tells the model the reason. To
    "aim" gives a call the arguments of `call`."""
    reason: str
    """A sentence."""
    call: ToolCall | None = None
    tools: Sequence[str] = ()


@dataclass(kw_only=True)
class AgentRun(Generic[T]):
    """What an agent did, and its answer."""

    messages: list[dict[str, Any]]
    """The whole conversation, as plain JSON in OpenAI's format. It leaves out `system`."""
    calls: list[ToolCall] = field(default_factory=list)
    """Those that this run carried out, with their results."""
    pending: list[ToolCall] = field(default_factory=list)
    """Those that await approval. If there are any, the run has no value yet."""
    withdrawn: list[ToolCall] = field(default_factory=list, repr=False)
    """Those that the model wrote, but that the policy withdrew. Each has a `reason`."""
    interventions: list[Intervention] = field(default_factory=list, repr=False)
    """All that the policy did, in order."""
    turns: list[Result[Any]] = field(default_factory=list, repr=False)
    usage: Usage = field(default_factory=Usage)
    limit: Literal["max_turns", "max_calls", "max_total_tokens", "max_seconds"] | None = None
    """The one that made the model answer, when it may have had more to do."""
    trimmed: int = 0
    """How many of `messages` were shortened or left out, so that the last turn fitted the
    context."""

    @property
    def doubtful(self) -> list[ToolCall]:
        """The calls, run or pending, that have `doubts`."""
        return [call for call in (*self.calls, *self.pending) if call.doubts]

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

    kind: Literal["text", "call", "result", "intervention", "done"]
    delta: str = ""
    """For "text", the next piece of the answer."""
    call: ToolCall | None = None
    """For "call", before it runs, and for "result", after."""
    run: AgentRun[T] | None = None
    """For "done"."""
    data: Any = None
    """For "text", the answer so far, not validated. It has no half-written number or choice."""
    intervention: Intervention | None = None
    """For "intervention"."""


@dataclass
class AgentTurn:
    """What an agent's `prepare` is given before each turn. It may change `tools` and `system`."""

    tools: list[str]
    """The names of those to offer. At first, all."""
    system: str | None
    run: AgentRun[Any]
    """So far."""
    context: Any
    number: int
    """From 0, since the user last spoke."""
