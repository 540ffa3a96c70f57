"""Examples, written as the model would have to write them."""

import json
from collections.abc import Iterable
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from typedraft._prompts.messages import Message, message_of
from typedraft._schemas.compiled import CompiledSchema
from typedraft.decoding.errors import ConfigError, OutputValidationError
from typedraft.grammars.schema.render import dumps
from typedraft.grammars.specs import JsonSchema


def example_messages(
    examples: Iterable[Any], answer: CompiledSchema | None, lead: str
) -> list[Message]:
    messages = []
    for number, example in enumerate(examples, 1):
        match example:
            case [str(text), value]:
                written = lead + _example_answer(number, value, answer)
                messages += [message_of("user", text), message_of("assistant", written)]
            case _:
                raise ConfigError(f"Example {number} is not a (text, value) pair: {example!r}.")
    return messages


def _example_answer(number: int, value: Any, constraint: CompiledSchema | None) -> str:
    if constraint is None or not isinstance(spec := constraint.spec, JsonSchema):
        if not isinstance(value, str) or (constraint and not constraint.grammar.accepts(value)):
            raise ConfigError(f"Example {number}: {value!r} is not text that the model may write.")
        return value
    try:
        data = to_jsonable_python(value, by_alias=True)
        schema = json.loads(spec.text)
        answer = dumps(_in_order(data, schema, schema), constraint.layout)
        constraint.parse(answer)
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
