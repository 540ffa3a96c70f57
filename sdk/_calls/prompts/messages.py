"""What counts as a prompt, and as a chat message."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from typedraft.decoding.errors import ConfigError
from typedraft.grammars.spellings.found import Kind

Message: TypeAlias = Mapping[str, Any]
Prompt: TypeAlias = str | Sequence[Message | tuple[str, str]]

ROLES = ("system", "developer", "user", "assistant", "tool")
ERROR, REFUSAL = "Error: ", "The user refused this call."
"""What the result of a call that has failed begins with."""


class Correction(dict[str, Any]):
    """A message of ours, which only stands in the user's place."""


class TokenIds(tuple[int, ...]):
    """A raw prompt that needs no tokenizing."""


class Framed(list[Message]):
    """Messages that were built around a text, to which verbatim values are held."""

    def __init__(
        self, messages: Iterable[Message], text: str, copied: frozenset[Kind] = frozenset()
    ) -> None:
        super().__init__(messages)
        self.text = text
        self.copied = copied
        """The kinds of values that they ask for in the text's own spelling."""


def last_question(messages: Sequence[Message]) -> str:
    asked = (x for x in reversed(messages) if x["role"] == "user" and not isinstance(x, Correction))
    return next((message["content"] for message in asked), "")


def as_messages(prompt: object) -> list[Message]:
    if isinstance(prompt, str):
        return [message_of("user", prompt)]
    if isinstance(prompt, Sequence) and not isinstance(prompt, bytes) and prompt:
        return [*map(checked_message, prompt)]
    raise _not_a_prompt(prompt)


def as_batch(prompt: object) -> list[Any] | None:
    """None for a single prompt: a string, or a list of chat messages."""
    if isinstance(prompt, str):
        return None
    if isinstance(prompt, Mapping | bytes | set) or not isinstance(prompt, Iterable):
        raise _not_a_prompt(prompt)
    if isinstance(prompt, Sequence) and prompt and isinstance(_as_dict(prompt[0]), Mapping):
        return None
    return list(prompt)


def correction(answer: str, error: Exception) -> list[Message]:
    """The turns that ask again after a failed validation."""
    return [
        message_of("assistant", answer),
        Correction(message_of("user", f"{str(error)[:600]} Answer again, corrected.")),
    ]


def is_no_source(message: Message) -> bool:
    """Whether it may only repeat what the model has made up."""
    is_error = message["role"] == "tool" and message["content"].startswith((ERROR, REFUSAL))
    return is_error or isinstance(message, Correction)


def message_of(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _not_a_prompt(prompt: object) -> ConfigError:
    return ConfigError(f"A prompt is a string or a list of chat messages, not {prompt!r:.100}.")


def _as_dict(message: object) -> object:
    """A message may also be a pair of a role and a text, with LangChain's names for roles too."""
    match message:
        case (str(role), str(text)):
            return message_of({"human": "user", "ai": "assistant"}.get(role, role), text)
    return message


def checked_message(message: object) -> Message:
    message = _as_dict(message)
    if not isinstance(message, Mapping) or message.get("role") not in ROLES:
        raise ConfigError(f"A chat message needs a role out of {ROLES}: {message!r:.100}.")
    content = message.get("content")
    if not isinstance(message.get("tool_calls"), list | tuple | None):
        raise ConfigError(f"A chat message's tool_calls must be a list: {message!r:.100}.")
    if content is None and message["role"] == "assistant":
        content = ""
    if message.get("images") or any(map(_is_picture, content if isinstance(content, list) else ())):
        raise ConfigError("A message holds a picture, which typedraft cannot show to a model.")
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        texts = [part.get("text") for part in content]
        content = "\n".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str):
        raise ConfigError(f"A chat message's content must be text: {message!r:.100}.")
    role = "system" if message["role"] == "developer" else message["role"]
    checked = {**message, "role": role, "content": content}
    return Correction(checked) if isinstance(message, Correction) else checked


def _is_picture(part: object) -> bool:
    return isinstance(part, Mapping) and "image" in str(part.get("type"))
