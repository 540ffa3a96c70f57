"""What a policy sees of an agent's turn, and what it may do about it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from typedraft._agents.run import AgentRun, Intervention
from typedraft._tools.call import ToolCall
from typedraft._tools.tool import Tool

Verdict: TypeAlias = Intervention | Awaitable[Intervention | None] | None


@dataclass(kw_only=True)
class PolicyTurn:
    """What a policy is given."""

    run: AgentRun[Any]
    """So far."""
    system: str | None
    tools: Mapping[str, Tool]
    """Those that may be called in this turn, by name."""
    calls: Sequence[ToolCall]
    """Those that have been answered since the user last spoke."""
    score: Callable[[str, Sequence[str]], Awaitable[list[float] | None]]
    """Asks the model a question apart from the conversation, and gives the log probability of each
    answer. It gives None if the model cannot say."""
    tool_odds: Callable[[], Awaitable[dict[str, float]]]
    """Gives each tool's probability of being the model's choice, if it had to call one now."""
    calling: float | None = None
    """The model's probability of calling a tool next, if that is known."""
    interventions: list[Intervention] = field(default_factory=list)
    """Those of this turn so far."""
    notes: dict[Any, Any] = field(default_factory=dict)
    """For the policy's own use. It lasts for the run."""


class Policy(Protocol):
    """Keeps an agent on its job. Each method returns an `Intervention` or None, and may be async.

    Whatever the policy, the loop lets it push or aim only a tool that is declared read-only.
    """

    def before_turn(self, turn: PolicyTurn, /) -> Verdict:
        """Before the model writes. It may "remind" or "push"."""

    def review_call(self, turn: PolicyTurn, call: ToolCall, /) -> Verdict:
        """Before a call runs. It may "withdraw" or "aim" it."""

    def review_answer(self, turn: PolicyTurn, answer: str, /) -> Verdict:
        """It may "withdraw" it. It is asked only in a turn that has had an intervention, since any
        other answer is streamed as it is written."""
