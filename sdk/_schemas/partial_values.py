"""The JSON that a stream has written so far, in the shape of the caller's Python type."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel, PydanticUserError, RootModel, TypeAdapter, ValidationError


def partial_value(kind: Any, data: Any) -> Any:
    """A field that has not begun is None, whatever its default. No validator of a model runs."""
    kind = getattr(kind, "__value__", kind)  # of a type alias
    origin, arguments = get_origin(kind), get_args(kind)
    if data is None:
        return None
    if origin is Annotated:
        return partial_value(arguments[0], data)
    if origin in (Union, UnionType):
        values = (partial_value(each, data) for each in arguments if _may_be(each, data))
        return next((value for value in values if value is not None), None)
    if isinstance(kind, type) and issubclass(kind, RootModel):
        return kind.model_construct(partial_value(kind.model_fields["root"].annotation, data))
    if isinstance(data, dict) and (fields := _fields_of(kind)):
        values_of = {name: partial_value(own, data.get(key)) for key, (name, own) in fields.items()}
        return _unchecked(kind, values_of)
    if isinstance(origin, type) and arguments:
        if isinstance(data, dict) and issubclass(origin, Mapping):
            return {key: partial_value(arguments[-1], item) for key, item in data.items()}
        if isinstance(data, list) and origin in (list, Sequence):
            return [partial_value(arguments[0], item) for item in data]
    try:
        return _adapter(kind).validate_json(json.dumps(data))
    except (ValidationError, PydanticUserError):
        return None


def _fields_of(kind: Any) -> dict[str, tuple[str, Any]]:
    """Each field's name and type, by its key in JSON. Empty if `kind` is no record."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        aliases = {name: field.validation_alias for name, field in kind.model_fields.items()}
        return {
            alias if isinstance(alias, str) else name: (name, kind.model_fields[name].annotation)
            for name, alias in aliases.items()
        }
    if isinstance(kind, type) and (dataclasses.is_dataclass(kind) or issubclass(kind, dict)):
        return {name: (name, own) for name, own in get_type_hints(kind).items()}
    return {}


def _may_be(kind: Any, data: Any) -> bool:
    """Whether the keys and tags so far fit this member of a union."""
    if not (isinstance(data, dict) and (fields := _fields_of(kind))):
        return True
    tags = {key: get_args(own) for key, (_, own) in fields.items() if get_origin(own) is Literal}
    return all(key in fields and item in tags.get(key, [item]) for key, item in data.items())


def _unchecked(kind: Any, values: dict[str, Any]) -> Any:
    if issubclass(kind, BaseModel):
        return kind.model_construct().model_copy(update=values)
    if issubclass(kind, dict):
        return values
    record = object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(record, name, value)
    return record


@lru_cache(maxsize=256)
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
