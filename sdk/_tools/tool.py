"""Tools: what the model is told about them, and how they are called."""

import functools
import inspect
import json
import re
import secrets
import string
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, create_model
from pydantic.fields import FieldInfo

from typedraft._schemas.python_types import adapt, validated
from typedraft.decoding.checks import check_number
from typedraft.decoding.errors import ConfigError, SchemaError

OPEN_KEYWORDS = {"patternProperties", "$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"}


def _call_id() -> str:
    """Nine letters and digits, since Mistral's template takes nothing else."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    """As JSON, valid under the tool's schema."""
    id: str = field(default_factory=_call_id, compare=False)
    result: str | None = None
    """What the model was told, once an agent has run the call."""
    failed: bool = False

    def _as_message_part(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


class Tool:
    """A function that a model may call. Its signature and docstring become the schema.

    `approval` is True, or a function of the JSON arguments, where a call must wait for a person.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        timeout: float | None = None,
        approval: bool | Callable[[dict[str, Any]], bool] = False,
    ) -> None:
        if not callable(fn):
            raise ConfigError(f"A tool is a function, a Tool or an OpenAI tool, not {fn!r:.100}.")
        inner = fn.func if isinstance(fn, functools.partial) else fn
        name = name or getattr(inner, "__name__", type(inner).__name__)
        docstring = docstring_parser.parse(inspect.getdoc(inner) or "")
        notes = {note.arg_name: note.description for note in docstring.params}
        adapter, schema, self._bind = _read_signature(fn, inner, name, notes)
        self._adapter: TypeAdapter[Any] | None = adapter
        text = docstring.description or "" if description is None else description
        self._set(name, text.strip(), schema, fn, timeout, approval)

    @classmethod
    def from_schema(
        cls,
        name: str,
        description: str,
        schema: Mapping[str, Any],
        call: Callable[..., Any] | None = None,
        *,
        timeout: float | None = None,
        approval: bool | Callable[[dict[str, Any]], bool] = False,
    ) -> Self:
        """`call` gets the arguments as keywords, or as a dict if it has just one parameter of
        another name than theirs."""
        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise SchemaError(f"The parameters of {name} must be the schema of an object.")
        tool = cls.__new__(cls)
        tool._set(name, description or "", dict(schema), call, timeout, approval)
        tool._adapter = None
        as_dict = call is not None and _takes_a_dict(call, schema.get("properties", ()))
        tool._bind = lambda values: ([values], {}) if as_dict else ([], values)
        return tool

    def _set(
        self,
        name: str,
        description: str,
        schema: dict[str, Any],
        fn: Callable[..., Any] | None,
        timeout: float | None,
        approval: bool | Callable[[dict[str, Any]], bool],
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[\w./:-]{1,128}", name):
            raise ConfigError(
                f"{name!r} cannot name a tool. Use letters, digits and underscores: "
                "Tool(fn, name=...)."
            )
        if timeout is not None:
            check_number("timeout", timeout, 0, above_low=True)
        self.name, self.description, self.schema = name, description, schema
        self._fn, self._timeout, self._approval = fn, timeout, approval

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    @property
    def _strict_schema(self) -> dict[str, Any]:
        """A function cannot take an argument that it does not declare."""
        closed = {} if self.schema.keys() & OPEN_KEYWORDS else {"additionalProperties": False}
        return {"type": "object", **closed, **self.schema}

    @property
    def _definition(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.schema}
        return {"type": "function", "function": function}

    def _needs_approval(self, call: ToolCall) -> bool:
        return self._approval(call.arguments) if callable(self._approval) else self._approval

    def _prepared(self, call: ToolCall) -> Callable[[], Any]:
        """The function, with its arguments validated and typed."""
        assert self._fn is not None
        text = json.dumps(call.arguments)
        values = validated(self._adapter, text) if self._adapter else json.loads(text)
        positional, keywords = self._bind(values)
        return functools.partial(self._fn, *positional, **keywords)


ToolLike: TypeAlias = Tool | Callable[..., Any] | Mapping[str, Any]
Binder: TypeAlias = Callable[[Any], tuple[list[Any], dict[str, Any]]]


def read_tools(tools: Iterable[ToolLike]) -> dict[str, Tool]:
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
        raise ConfigError(f"tools must be a list, not {tools!r:.100}.")
    by_name: dict[str, Tool] = {}
    for tool in map(_as_tool, tools):
        if by_name.setdefault(tool.name, tool) is not tool:
            raise ConfigError(f"Two tools are named {tool.name!r}. Use Tool(fn, name=...).")
    return by_name


def _as_tool(tool: ToolLike) -> Tool:
    match tool:
        case Tool():
            return tool
        case {"function": {"name": name} as function}:
            parameters = function.get("parameters") or {"type": "object", "properties": {}}
            return Tool.from_schema(name, function.get("description"), parameters)
        case Mapping():
            raise ConfigError(f'A tool as a dict needs "function" with a "name": {tool!r:.100}.')
    return Tool(tool)


def _takes_a_dict(call: Callable[..., Any], names: Iterable[str]) -> bool:
    try:
        parameters = inspect.signature(call).parameters.values()
    except ValueError:
        return False
    needed = [parameter for parameter in parameters if parameter.default is parameter.empty]
    return [p.kind <= p.POSITIONAL_OR_KEYWORD and p.name not in names for p in needed] == [True]


def _read_signature(
    fn: Callable[..., Any], inner: Any, name: str, notes: Mapping[str, str | None]
) -> tuple[TypeAdapter[Any], dict[str, Any], Binder]:
    fixed = fn.keywords if isinstance(fn, functools.partial) else {}
    annotated: Any = inner.__init__ if inspect.isclass(inner) else inner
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
