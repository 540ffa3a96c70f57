"""Examples, written as the model would have to write them."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from pydantic import AliasChoices, AliasPath, RootModel
from pydantic.fields import FieldInfo
from pydantic_core import PydanticSerializationError, to_jsonable_python

from typedraft._calls.prompts.messages import Message, message_of
from typedraft._schemas.aliases import input_path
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
                written = lead + example_answer(f"Example {number}", value, answer)
                messages += [message_of("user", text), message_of("assistant", written)]
            case _:
                raise ConfigError(f"Example {number} is not a (text, value) pair: {example!r}.")
    return messages


def example_answer(name: str, value: Any, constraint: CompiledSchema | None) -> str:
    if constraint is None or not isinstance(spec := constraint.spec, JsonSchema):
        if not isinstance(value, str) or (constraint and not constraint.grammar.accepts(value)):
            raise ConfigError(f"{name}: {value!r} is not text that the model may write.")
        return value
    schema, fitting, problem = json.loads(spec.text), [], None
    for write in (_serialised, _as_input):
        try:
            answer = dumps(_in_order(write(value), schema, schema), constraint.layout)
            if constraint.parse(answer) == value:
                return answer
            fitting.append(answer)
        except (OutputValidationError, PydanticSerializationError) as error:
            problem = error
    if not fitting:
        raise ConfigError(f"{name} does not fit the schema. {problem}") from problem
    return fitting[0]


def _serialised(value: Any) -> Any:
    return to_jsonable_python(value, by_alias=True)


def _as_input(value: Any) -> Any:
    """A model's output may differ from its input: in aliases, computed fields and serialisers."""
    if isinstance(value, RootModel):
        return _as_input(value.root)
    if fields := getattr(type(value), "__pydantic_fields__", None):
        return _fields_as_input(value, fields)
    if dataclasses.is_dataclass(value):
        return {
            f.name: _as_input(getattr(value, f.name)) for f in dataclasses.fields(value) if f.init
        }
    if isinstance(value, Mapping):
        return _serialised({key: _as_input(item) for key, item in value.items()})
    if isinstance(value, list | tuple | set | frozenset):
        return [*map(_as_input, value)]
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    return _serialised(value.get_secret_value() if hasattr(value, "get_secret_value") else value)


def _fields_as_input(value: Any, fields: Mapping[str, FieldInfo]) -> dict[str, Any]:
    config = getattr(value, "model_config", None) or getattr(value, "__pydantic_config__", {})
    by_name = bool(config.get("validate_by_name") or config.get("populate_by_name"))
    data: dict[Any, Any] = {}
    for name, field in fields.items():
        alias = field.validation_alias
        paths = alias.convert_to_aliases() if isinstance(alias, AliasPath | AliasChoices) else alias
        *steps, last = input_path(
            name, paths, by_alias=config.get("validate_by_alias", True), by_name=by_name
        )
        parent = data
        for step in steps:
            parent = parent.setdefault(step, {})
        parent[last] = _as_input(getattr(value, name))
    extra: dict[str, Any] = _as_input(getattr(value, "model_extra", None) or {})
    return {key: _with_lists(item) for key, item in data.items()} | extra


def _with_lists(data: Any) -> Any:
    """An `AliasPath` may step into a list."""
    if not isinstance(data, dict):
        return data
    if data and all(isinstance(key, int) for key in data):
        return [_with_lists(data.get(index)) for index in range(max(data) + 1)]
    return {key: _with_lists(item) for key, item in data.items()}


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
