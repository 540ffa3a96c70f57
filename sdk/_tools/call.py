"""`ToolCall`, and its form in OpenAI's messages."""

import contextlib
import json
import secrets
import string
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from pydantic_core import from_json

from typedraft.decoding.errors import ConfigError

Doubt: TypeAlias = Literal["unsure", "pushed", "forced", "aimed", "reminded", "repeated"]


def new_call_id() -> str:
    """Nine letters and digits, since Mistral's template takes nothing else."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    """As JSON, valid under the tool's schema."""
    id: str = field(default_factory=new_call_id, compare=False)
    result: str | None = None
    """What the model was told, once an agent has run the call."""
    failed: bool = False
    typed_arguments: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    """Of a call that awaits approval: the values that its function would get, by name."""
    confidence: float | None = field(default=None, compare=False, repr=False)
    """In an agent's run, the model's probability for this name and these arguments."""
    doubts: tuple[Doubt, ...] = field(default=(), compare=False)
    """Has "unsure" if that is under a half, or under 0.9 for a tool that may change something,
    "forced" if the masks chose the tool or a `Seen` value in place of the model's own, and
    "repeated" if it has just failed or been withdrawn, or has just given the same result twice.
    After a policy's intervention, it has "pushed", "aimed" or "reminded"."""
    reason: str | None = field(default=None, compare=False, repr=False)
    """Why a policy has withdrawn it or aimed it."""


def as_message_part(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def with_parsed_arguments(call: Any, *, may_be_cut: bool = False) -> dict[str, Any]:
    """A call that `may_be_cut` is only to be shown, and gets what can be read of its arguments."""
    try:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        if isinstance(arguments, str):
            arguments = _readable_part(arguments) if may_be_cut else json.loads(arguments)
        if isinstance(name, str) and isinstance(arguments, dict):
            return {**call, "function": {"name": name, "arguments": arguments}}
    except (AttributeError, LookupError, TypeError, ValueError):
        pass
    raise ConfigError(
        f"A tool call needs a function with a name and JSON arguments: {call!r:.200}."
    )


def _readable_part(arguments: str) -> Any:
    with contextlib.suppress(ValueError):
        if isinstance(found := from_json(arguments, allow_partial="trailing-strings"), dict):
            return found
    return {"arguments": arguments}
