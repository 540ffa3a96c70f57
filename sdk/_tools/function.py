"""A tool as the SDK holds it: what the model is told, and how a call is run."""

import functools
import inspect
import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from pydantic import TypeAdapter

from typedraft._schemas.declared import as_spec
from typedraft._schemas.typed_values import validated
from typedraft._tools.call import ToolCall
from typedraft._tools.defaults import as_json, own_defaults, with_defaults
from typedraft._tools.signature import Binding
from typedraft.decoding.checks import check_number
from typedraft.decoding.errors import ConfigError, OutputValidationError
from typedraft.grammars.schema.document import SchemaDocument
from typedraft.grammars.seen import without_seen

T = TypeVar("T")
OPEN_KEYWORDS = {"patternProperties", "$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"}

Approval: TypeAlias = bool | Callable[..., bool | Awaitable[bool]]
Check: TypeAlias = Callable[..., Awaitable[str | None] | str | None]
"""Like a rule for approval, it takes the arguments, and may take the `ToolCall` after them."""


@dataclass(frozen=True)
class ToolFunction:
    name: str
    description: str
    schema: dict[str, Any]
    fn: Callable[..., Any] | None
    binding: Binding
    adapter: TypeAdapter[Any] | None
    timeout_seconds: float | None
    approval: Approval
    once: bool
    read_only: bool = False
    check: Check | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[\w./:-]{1,128}", self.name):
            raise ConfigError(
                f"{self.name!r} cannot name a tool. Use letters, digits and underscores: "
                "Tool(fn, name=...)."
            )
        if self.timeout_seconds is not None:
            check_number("timeout", self.timeout_seconds, 0, above_low=True)

    @property
    def strict_schema(self) -> dict[str, Any]:
        """A function cannot take an argument that it does not declare."""
        closed = {} if self.schema.keys() & OPEN_KEYWORDS else {"additionalProperties": False}
        return {"type": "object", **closed, **self.schema}

    @property
    def definition(self) -> dict[str, Any]:
        """In OpenAI's format."""
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": without_seen(self.schema),
        }
        return {"type": "function", "function": function}

    def needs_approval(self, call: ToolCall) -> bool | Awaitable[bool]:
        return self._consult(self.approval, call) if callable(self.approval) else self.approval

    def objection(self, call: ToolCall) -> Awaitable[str | None] | str | None:
        return self._consult(self.check, call) if self.check else None

    def _consult(self, rule: Callable[..., T], call: ToolCall) -> T:
        parameters = inspect.signature(rule).parameters.values()
        needed = [
            x for x in parameters if x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD
        ]
        return rule(self._real_arguments(call), *[call] * (len(needed) > 1))

    def _real_arguments(self, call: ToolCall) -> dict[str, Any]:
        """As JSON, with the defaults and after the validators."""
        try:
            values = self._validated(call)
        except OutputValidationError:  # the function will not be called with these
            return call.arguments
        if self.adapter:
            real = self.adapter.dump_python(values, by_alias=True, warnings=False)
        else:  # the function's own default is the one that it runs with
            real = with_defaults(
                own_defaults(self.fn) | values, SchemaDocument(as_spec(self.schema).text)
            )
        arguments: dict[str, Any] = as_json(own_defaults(self.fn) | call.arguments | real)
        return arguments

    def prepared(self, call: ToolCall, context: object = None) -> Callable[[], Any]:
        """The function, with its arguments validated and typed."""
        assert self.fn is not None
        positional, keywords = self.binding.arguments(self._validated(call), context)
        return functools.partial(self.fn, *positional, **keywords)

    def takes(self, call: ToolCall) -> bool:
        try:
            self._validated(call)
        except OutputValidationError:
            return False
        return True

    def typed_arguments(self, call: ToolCall) -> dict[str, Any]:
        return self.binding.by_name(self._validated(call))

    def _validated(self, call: ToolCall) -> Any:
        """A call may come from saved messages or from an edit, which no mask has held."""
        text = json.dumps(call.arguments)
        if self.adapter:
            return validated(self.adapter, text)
        return SchemaDocument(as_spec(self.strict_schema).text).parse(text)
