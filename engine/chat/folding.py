"""Fits a conversation to a template that lacks a role or wants roles in turn, losing no text."""

from collections.abc import Sequence

from typedraft.engine.chat.abilities import ChatAbilities
from typedraft.engine.chat.template import Message

FILLERS = {"user": "Go ahead.", "assistant": "Noted."}
"""For a turn that a template demands, and that the conversation lacks."""


def fold(messages: Sequence[Message], abilities: ChatAbilities) -> list[Message]:
    turns: list[Message] = []
    for message in messages:
        if message["role"] == "system" and turns and not abilities.later_system:
            if len(turns) == 1 and turns[0]["role"] == "system":
                turns[0] = _joined(turns[0], message)
                continue
            message = {**message, "role": "user"}
        turns.append(message)
    system = turns.pop(0) if turns[0]["role"] == "system" else None
    if abilities.must_alternate:
        turns = _alternating(turns)
    if system is None:
        return turns
    users = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    if not abilities.system_role:
        host = users[:1]
    elif not abilities.system_after_results and turns and turns[-1]["role"] != "user":
        host = users[-1:]  # where such a template had put it, so the prefix stays cached
    else:
        return [system, *turns]
    if not host:
        return [{**system, "role": "user"}, *turns]
    turns[host[0]] = _joined(system, turns[host[0]]) | {"role": "user"}
    return turns


def _alternating(messages: list[Message]) -> list[Message]:
    """Calls and their results do not count as turns."""
    turns: list[Message] = []
    due = "user"
    for message in messages:
        role = message["role"]
        if role in FILLERS and not message.get("tool_calls"):
            if role == due:
                due = "assistant" if role == "user" else "user"
            elif turns and turns[-1]["role"] == role:
                message = _joined(turns.pop(), message)
            else:
                turns.append({"role": due, "content": FILLERS[due]})
        turns.append(message)
    return turns


def _joined(first: Message, second: Message) -> dict[str, object]:
    content = "\n\n".join(filter(None, (first["content"], second["content"])))
    return {**first, **second, "content": content}
