"""Reads a function's parameters as a JSON Schema, and binds validated values back to them."""

import functools
import inspect
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, create_model
from pydantic.fields import FieldInfo
from typing_extensions import is_typeddict

from typedraft._schemas.python_types import adapt
from typedraft._tools.context import is_context
from typedraft.decoding.errors import SchemaError

Arguments: TypeAlias = tuple[list[Any], dict[str, Any]]


class Binding:
    """How validated values become a function's arguments. This one passes them as its only one."""

    context_hints: Sequence[Any] = ()

    def arguments(self, values: Any, context: object) -> Arguments:
        return [values], {}

    def by_name(self, values: Any) -> dict[str, Any]:
        names = getattr(type(values), "__pydantic_fields__", None)
        return dict(values) if names is None else {name: getattr(values, name) for name in names}


class AsKeywords(Binding):
    def arguments(self, values: Any, context: object) -> Arguments:
        return [], values


class _ToParameters(Binding):
    def __init__(self, parameters: Mapping[str, inspect.Parameter], hints: Mapping[str, Any]):
        """`parameters` are by the name of their field."""
        self._parameters = parameters
        self._contexts = {k: h for k, p in parameters.items() if is_context(h := hints.get(p.name))}
        self.context_hints = [*self._contexts.values()]
        self.written = {k: p for k, p in parameters.items() if k not in self._contexts}
        """Those that the model writes."""

    def arguments(self, values: Any, context: object) -> Arguments:
        positional, keywords = [], {}
        given = {*values.model_fields_set, *self._contexts}
        for key, parameter in self._parameters.items():
            value = context if key in self._contexts else getattr(values, key)
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(value)
            # A default is left to the function, which would otherwise get pydantic's copy of it.
            elif key in given or isinstance(parameter.default, FieldInfo):
                keywords[parameter.name] = value
        return positional, keywords

    def by_name(self, values: Any) -> dict[str, Any]:
        return {parameter.name: getattr(values, key) for key, parameter in self.written.items()}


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
) -> tuple[TypeAdapter[Any], dict[str, Any], Binding]:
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
    binding = _ToParameters({f"field_{index}": each for index, each in enumerate(listed)}, hints)
    fields: dict[str, Any] = {}
    for key, parameter in binding.written.items():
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
    return adapter, schema, binding
