"""`ToolCall`, and its form in OpenAI's messages."""

import json
import secrets
import string
from dataclasses import dataclass, field
from typing import Any

from typedraft.decoding.errors import ConfigError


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


def as_message_part(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def with_parsed_arguments(call: Any) -> dict[str, Any]:
    try:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(name, str) and isinstance(arguments, dict):
            return {**call, "function": {"name": name, "arguments": arguments}}
    except (AttributeError, LookupError, TypeError, ValueError):
        pass
    raise ConfigError(
        f"A tool call needs a function with a name and JSON arguments: {call!r:.200}."
    )
