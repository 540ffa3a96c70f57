"""Builds the messages of a request. What all requests share comes first, where it is cached."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from typedraft._prompts.describe import Description, describe
from typedraft._prompts.tools import demand_answer, describe_tools, for_template
from typedraft._requests.options import Message, Settings
from typedraft._schemas.constraint import Constraint
from typedraft.decoding.errors import ConfigError, OutputValidationError
from typedraft.engine.handle import PromptEncoder
from typedraft.grammars.schema.render import dumps
from typedraft.grammars.specs import JsonSchema
from typedraft.grammars.tool_formats import FALLBACK

ROLES = ("system", "developer", "user", "assistant", "tool")


def as_batch(prompt: object) -> list[Any] | None:
    """None for a single prompt: a string, or a list of chat messages."""
    if isinstance(prompt, str):
        return None
    if isinstance(prompt, Mapping | bytes | set) or not isinstance(prompt, Iterable):
        raise _not_a_prompt(prompt)
    if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
        return None
    return list(prompt)


class Preamble:
    """The instructions and examples of a call."""

    def __init__(
        self, settings: Settings, constraint: Constraint[Any] | None, tokenizer: PromptEncoder
    ) -> None:
        self._system, self._tokenizer = settings.system, tokenizer
        self.template_options = dict(settings.chat_template_kwargs or {})
        described = constraint if settings.describe_schema else None
        description = describe(described._source.spec) if described else Description("")
        self._description = description.instruction
        self.lead = "" if settings.reasoning_tokens else description.lead
        self._for_the_answer: str | None = None
        if (tools := settings.tools.values()) and tokenizer.tool_format == FALLBACK:
            # A small model that is shown the answer's schema skips the tools and makes it up.
            self._for_the_answer, self._description = self._description, describe_tools(tools)
        elif tools:
            self.template_options["tools"] = [tool._definition for tool in tools]
            self._description = (
                self._description and f"When you need no more calls: {self._description}"
            )
        self._examples: list[Message] = []
        for number, example in enumerate(settings.examples or (), 1):
            match example:
                case [str(text), value]:
                    answer = self.lead + _example_answer(number, value, constraint)
                    self._examples += [_turn("user", text), _turn("assistant", answer)]
                case _:
                    raise ConfigError(f"Example {number} is not a (text, value) pair: {example!r}.")

    def around(self, prompt: object, *, must_answer: bool = False) -> list[Message]:
        if isinstance(prompt, str):
            messages = [_turn("user", prompt)]
        elif isinstance(prompt, Sequence) and not isinstance(prompt, bytes) and prompt:
            messages = [*map(checked_message, prompt)]
        else:
            raise _not_a_prompt(prompt)
        question = next((m["content"] for m in reversed(messages) if m["role"] == "user"), "")
        if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            messages = for_template(messages, self._tokenizer)
        if must_answer and self._for_the_answer is not None:
            messages.append(demand_answer(question, self._for_the_answer))
        additions = self._system or self._description or self._examples
        if not additions:
            return messages
        own = messages.pop(0)["content"] if messages[0]["role"] == "system" else None
        system = "\n\n".join(filter(None, (self._system, own, self._description)))
        return [*([_turn("system", system)] if system else []), *self._examples, *messages]


def correction(answer: str, error: Exception) -> list[Message]:
    """The turns that ask again after a failed validation."""
    return [
        _turn("assistant", answer),
        _turn("user", f"{str(error)[:600]} Answer again, corrected."),
    ]


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _not_a_prompt(prompt: object) -> ConfigError:
    return ConfigError(f"A prompt is a string or a list of chat messages, not {prompt!r:.100}.")


def checked_message(message: object) -> Message:
    if not isinstance(message, Mapping) or message.get("role") not in ROLES:
        raise ConfigError(f"A chat message needs a role out of {ROLES}: {message!r:.100}.")
    content = message.get("content")
    if not isinstance(message.get("tool_calls"), list | tuple | None):
        raise ConfigError(f"A chat message's tool_calls must be a list: {message!r:.100}.")
    if content is None and message["role"] == "assistant":
        content = ""
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        texts = [part.get("text") for part in content]
        content = "\n".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str):
        raise ConfigError(f"A chat message's content must be text: {message!r:.100}.")
    role = "system" if message["role"] == "developer" else message["role"]
    return {**message, "role": role, "content": content}


def _example_answer(number: int, value: Any, constraint: Constraint[Any] | None) -> str:
    if constraint is None or not isinstance(spec := constraint._source.spec, JsonSchema):
        if not isinstance(value, str) or (constraint and not constraint.accepts(value)):
            raise ConfigError(f"Example {number}: {value!r} is not text that the model may write.")
        return value
    try:
        data = to_jsonable_python(value, by_alias=True)
        schema = json.loads(spec.text)
        answer = dumps(_in_order(data, schema, schema), constraint._layout)
        constraint._parse(answer)
    except (OutputValidationError, PydanticSerializationError) as error:
        raise ConfigError(f"Example {number} does not fit the schema. {error}") from error
    return answer


def _in_order(data: Any, schema: Any, root: Any) -> Any:
    """`data` with its keys in the schema's order, as the model has to write them."""
    parts, declared, items = [schema], dict[str, Any](), None
    for part in parts:
        if isinstance(part, dict) and len(parts) < 100:
            declared = part.get("properties", {}) | declared
            items = items or part.get("items")
            parts += [s for k in ("allOf", "anyOf", "oneOf") for s in part.get(k, ())]
            if len(path := part.get("$ref", "").split("/")) == 3:
                parts.append(root.get(path[1], {}).get(path[2]))
    if isinstance(data, list):
        return [_in_order(item, items, root) for item in data]
    if isinstance(data, dict):
        keys = dict.fromkeys([*(key for key in declared if key in data), *data])
        return {key: _in_order(data[key], declared.get(key), root) for key in keys}
    return data
