"""Reads a function's parameters as a JSON Schema, and binds validated values back to them."""

import functools
import inspect
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, create_model
from pydantic.fields import FieldInfo
from typing_extensions import is_typeddict

from typedraft._schemas.python_types import adapt
from typedraft.decoding.errors import SchemaError

Binder: TypeAlias = Callable[[Any], tuple[list[Any], dict[str, Any]]]
"""From validated values to positional and keyword arguments."""


def takes_a_dict(call: Callable[..., Any], names: Iterable[str]) -> bool:
    try:
        parameters = inspect.signature(call).parameters.values()
    except ValueError:
        return False
    needed = [parameter for parameter in parameters if parameter.default is parameter.empty]
    if len(needed) != 1:
        return False
    return needed[0].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD and needed[0].name not in names


def is_record(fn: Any) -> bool:
    """Whether it is a class whose fields are its parameters, and whose signature has no types."""
    return inspect.isclass(fn) and (hasattr(fn, "__pydantic_fields__") or is_typeddict(fn))


def read_signature(
    fn: Callable[..., Any], inner: Any, name: str, notes: Mapping[str, str | None]
) -> tuple[TypeAdapter[Any], dict[str, Any], Binder]:
    fixed = fn.keywords if isinstance(fn, functools.partial) else {}
    annotated: Any = inner
    if inspect.isclass(inner):  # a NamedTuple has only __new__
        annotated = inner.__new__ if inner.__init__ is object.__init__ else inner.__init__
    annotated = annotated if inspect.isroutine(annotated) else annotated.__call__
    try:
        listed = [p for p in inspect.signature(fn).parameters.values() if p.name not in fixed]
        hints = typing.get_type_hints(annotated, include_extras=True)
    except (NameError, TypeError, ValueError) as error:
        raise SchemaError(f"Cannot read the signature of the tool {name}: {error}.") from error
    if starred := [p for p in listed if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]:
        raise SchemaError(f"The tool {name} takes {starred[0]}. Name each of its parameters.")

    # The fields are numbered, since a parameter may be called `schema`, `copy` or `_id`.
    parameters = {f"field_{index}": parameter for index, parameter in enumerate(listed)}
    fields: dict[str, Any] = {}
    for key, parameter in parameters.items():
        note = {"description": notes[parameter.name]} if notes.get(parameter.name) else {}
        named: Any = Field(alias=parameter.name, **typing.cast(Any, note))
        hint = typing.Annotated[hints.get(parameter.name, Any), named]  # type: ignore[valid-type]
        fields[key] = hint, ... if parameter.default is parameter.empty else parameter.default
    try:
        adapter, schema = adapt(create_model(name, __config__=ConfigDict(extra="forbid"), **fields))
    except (PydanticUserError, SchemaError) as error:
        reason = str(error).partition("\n")[0]
        raise SchemaError(f"A parameter of the tool {name} has no JSON form: {reason}") from error
    for described in (schema, *schema["properties"].values()):
        described.pop("title", None)

    def bind(values: Any) -> tuple[list[Any], dict[str, Any]]:
        positional, keywords = [], {}
        for key, parameter in parameters.items():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(getattr(values, key))
            # A default is left to the function, which would otherwise get pydantic's copy of it.
            elif key in values.model_fields_set or isinstance(parameter.default, FieldInfo):
                keywords[parameter.name] = getattr(values, key)
        return positional, keywords

    return adapter, schema, bind
