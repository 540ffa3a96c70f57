"""What counts as a prompt, and as a chat message."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from typedraft._calls.prompts.pictures import Image, Shown, as_data_url, image_of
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
    return ConfigError(
        f"A prompt is a string or a list of chat messages, not {prompt!r:.100}. "
        "A picture goes in as images=[...]."
    )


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
    shown = message.get("images") or []
    if not isinstance(shown, list | tuple):
        raise ConfigError(f"A chat message's images must be a list, not {shown!r:.100}.")
    shown = [each if isinstance(each, Shown) else Shown(0, each) for each in shown]
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        content, inside = _text_and_pictures(content)
        shown += inside
    if shown and message["role"] not in ("user", "tool"):
        raise ConfigError(f"A picture cannot stand in a message of the {message['role']}.")
    if not isinstance(content, str):
        raise ConfigError(f"A chat message's content must be text or pictures: {message!r:.100}.")
    role = "system" if message["role"] == "developer" else message["role"]
    checked = {key: each for key, each in message.items() if key != "images"}
    checked |= {"role": role, "content": content} | ({"images": shown} if shown else {})
    return Correction(checked) if isinstance(message, Correction) else checked


def _text_and_pictures(parts: list[Message]) -> tuple[str | None, list[Shown]]:
    """Texts that follow each other each get a line. There is no text if a part is neither."""
    text = gap = ""
    shown: list[Shown] = []
    for part in parts:
        if (image := image_of(part)) is not None:
            shown, gap = [*shown, Shown(len(text), image)], ""
        elif isinstance(part.get("text"), str):
            text, gap = text + gap + part["text"], "\n"
        else:
            return None, []
    return text, shown


def with_images(messages: list[Message], images: Sequence[Image]) -> list[Message]:
    """They go before the text of the user's last message, where a second question shares them."""
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not images:
        return messages
    if not users:
        raise ConfigError("images go with a message of the user's, and the prompt has none.")
    last = messages[users[-1]]
    shown = [*(Shown(0, image) for image in images), *last.get("images", ())]
    return [{**last, "images": shown} if n == users[-1] else x for n, x in enumerate(messages)]


def with_parts(message: Message) -> Message:
    """From a checked message back to OpenAI's form, which can be saved as JSON."""
    parts: list[Message] = []
    start, text = 0, message["content"]
    for at, image in message["images"]:
        parts += [{"type": "text", "text": text[start:at]}] * (at > start)
        parts, start = [*parts, {"type": "image_url", "image_url": {"url": as_data_url(image)}}], at
    parts += [{"type": "text", "text": text[start:]}] * (start < len(text))
    return {key: each for key, each in message.items() if key != "images"} | {"content": parts}


def with_results_pictures_apart(messages: Sequence[Message]) -> list[Message]:
    """Templates show a tool's result as text, so its pictures follow in a message of the user's."""
    turns: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        own = list(group)
        shown = [Shown(0, x.image) for each in own for x in each.get("images", ()) if are_results]
        if shown:
            own = [{key: x for key, x in each.items() if key != "images"} for each in own]
            own.append(Correction(role="user", content="", images=shown))
        turns += own
    return turns
