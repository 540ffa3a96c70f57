"""Brings tools, calls and results into the prompt, also where the chat template knows none."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from typedraft._options import Message
from typedraft._tools import Tool
from typedraft.decoding.errors import ConfigError
from typedraft.grammars.schema.render import dumps
from typedraft.grammars.tool_formats import FALLBACK, FORMATS

TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def describe_tools(tools: Iterable[Tool]) -> str:
    example = FORMATS[FALLBACK].write([("function_name", '{"argument": "value"}')])
    return (
        "You can call functions to get what a request needs. These are the functions:\n"
        f"<tools>{dumps([tool._definition for tool in tools])}</tools>\n\n"
        f"To call one or more of them, reply in this form and with nothing else:\n{example}\n"
        f"If none of them fits the request, reply {FORMATS[FALLBACK].no_calls}"
    )


def for_template(messages: Sequence[Message], form: str, markers: Sequence[str]) -> list[Message]:
    """OpenAI's messages, as a template with tools in the format `form` expects them."""
    structure = re.compile("|".join(map(re.escape, [*TAGS, *markers])))
    turns: list[Message] = []
    after_result = False
    for message in messages:
        if message["role"] == "tool":
            # A backslash keeps a result from closing its own tag, or from faking a call.
            text = structure.sub(lambda tag: f"{tag[0][0]}\\{tag[0][1:]}", message["content"])
            message = {**message, "content": text}
        if calls := message.get("tool_calls"):
            message = {**message, "tool_calls": [*map(with_parsed_arguments, calls)]}
        elif "tool_calls" in message:  # some templates ask only whether the key is there
            message = {key: value for key, value in message.items() if key != "tool_calls"}
        is_result = message["role"] == "tool"
        if form == FALLBACK:
            message = _as_plain_turn(message)
            if is_result and after_result:
                message = {**message, "content": f"{turns.pop()['content']}\n{message['content']}"}
        turns.append(message)
        after_result = is_result
    return turns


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


def _as_plain_turn(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    if functions := [call["function"] for call in message.get("tool_calls", ())]:
        calls = FORMATS[FALLBACK].write((f["name"], dumps(f["arguments"])) for f in functions)
        return {"role": "assistant", "content": f"{message['content']}\n{calls}".lstrip()}
    return message
