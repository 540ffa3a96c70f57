"""`Tool`, and the other ways to name a tool."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, TypeAlias, TypeVar

import docstring_parser

from typedraft._schemas.python_types import adapt
from typedraft._tools.function import Approval, Check, ToolFunction
from typedraft._tools.seen import with_seen
from typedraft._tools.signature import AsKeywords, Binding, is_record, read_signature, takes_a_dict
from typedraft.decoding.errors import ConfigError, SchemaError
from typedraft.grammars.schema.dialects import unwrapped

F = TypeVar("F", bound=Callable[..., Any])
_READ_ONLY = "__typedraft_read_only__"


def read_only(fn: F) -> F:
    """Declares that a function changes nothing, so that an agent's policy may have it called."""
    try:
        setattr(fn, _READ_ONLY, True)
    except AttributeError:
        raise ConfigError(f"{fn!r:.100} takes no mark. Use Tool(fn, read_only=True).") from None
    return fn


class Tool:
    """A function that a model may call. Its signature and docstring become the schema.

    `approval` is True, or a function of the JSON arguments, where a call must wait for a person.
    `check` gets the same, and may return a reason to refuse the call before anyone is asked.
    Unless `once` is false, identical calls within one turn run once. `read_only` says that it
    changes nothing, as the decorator of that name does.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        timeout: float | None = None,
        approval: Approval = False,
        check: Check | None = None,
        once: bool = True,
        read_only: bool | None = None,
    ) -> None:
        if not callable(fn):
            raise ConfigError(f"A tool is a function, a Tool or an OpenAI tool, not {fn!r:.100}.")
        inner = fn.func if isinstance(fn, functools.partial) else fn
        name = name or getattr(inner, "__name__", type(inner).__name__)
        docstring = docstring_parser.parse(
            (inner.__doc__ if is_record(fn) else inspect.getdoc(inner)) or ""
        )
        notes = {note.arg_name: note.description for note in docstring.params}
        if is_record(fn):
            adapter, schema = adapt(fn)
            fn, binding = _itself, Binding()
            schema = {k: v for k, v in schema.items() if k not in ("title", "description")}
        else:
            adapter, schema, binding = read_signature(fn, inner, name, notes)
        if description is None:
            description = docstring.description or ""
        description = description.strip()
        self._view(
            ToolFunction(
                name,
                description,
                schema,
                fn,
                binding,
                adapter,
                timeout,
                approval,
                once,
                any(getattr(x, _READ_ONLY, None) is True for x in (fn, inner))
                if read_only is None
                else read_only,
                check,
            )
        )

    @classmethod
    def from_schema(
        cls,
        name: str,
        description: str,
        schema: Mapping[str, Any],
        call: Callable[..., Any] | None = None,
        *,
        timeout: float | None = None,
        approval: Approval = False,
        check: Check | None = None,
        once: bool = True,
        read_only: bool | None = None,
        seen: Sequence[str] = (),
    ) -> Self:
        """`call` gets the arguments as keywords, or as a dict if it has just one parameter of
        another name than theirs. `seen` names the parameters that are `Seen`, with dots for
        depth."""
        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise SchemaError(f"The parameters of {name} must be the schema of an object.")
        schema = with_seen(unwrapped(dict(schema)), seen)
        as_dict = call is not None and takes_a_dict(call, schema.get("properties", ()))
        binding = Binding() if as_dict else AsKeywords()
        tool = cls.__new__(cls)
        function = ToolFunction(
            name,
            description or "",
            dict(schema),
            call,
            binding,
            None,
            timeout,
            approval,
            once,
            bool(read_only),
            check,
        )
        tool._view(function)  # noqa: SLF001 (a second constructor)
        return tool

    def _view(self, function: ToolFunction) -> None:
        self._function = function
        self.name, self.description = function.name, function.description
        self.schema, self.read_only = function.schema, function.read_only

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"


ToolLike: TypeAlias = Tool | Callable[..., Any] | Mapping[str, Any]


def read_tools(tools: Iterable[ToolLike]) -> dict[str, Tool]:
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
        raise ConfigError(f"tools must be a list, not {tools!r:.100}.")
    by_name: dict[str, Tool] = {}
    for tool in map(_as_tool, tools):
        if by_name.setdefault(tool.name, tool) is not tool:
            raise ConfigError(
                f"Two tools are named {tool.name!r}. Use Tool(fn, name=...), or "
                "MCPTools(..., prefix=...)."
            )
    return by_name


def function_of(tool: Tool) -> ToolFunction:
    """With any change that the caller has made to the tool's attributes."""
    function = tool._function  # noqa: SLF001 (the one way in from the public view)
    return replace(
        function,
        name=tool.name,
        description=tool.description,
        schema=tool.schema,
        read_only=tool.read_only,
    )


def _itself(instance: Any) -> Any:
    """Validating the arguments has already made the instance."""
    return instance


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
