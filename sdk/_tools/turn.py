"""A turn in which the model may call tools: what it may call, its grammar, and what it said."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from typedraft._schemas.compiled import CompiledSchema
from typedraft._schemas.declared import DeclaredSchema, as_spec
from typedraft._schemas.typed_values import validated
from typedraft._tools.call import ToolCall
from typedraft._tools.function import ToolFunction
from typedraft.decoding.checks import check_choice, check_int
from typedraft.decoding.errors import SchemaError
from typedraft.decoding.options import option
from typedraft.grammars.backends.llguidance import LLGuidance
from typedraft.grammars.compiler import Compiler
from typedraft.grammars.schema.document import SchemaDocument
from typedraft.grammars.schema.prepare import UnsatisfiableError, prepare
from typedraft.grammars.schema.render import Layout
from typedraft.grammars.seen import SeenValues
from typedraft.grammars.specs import Choice, JsonSchema, Regex, ToolTurn
from typedraft.grammars.tools.formats import FORMATS
from typedraft.grammars.tools.turns import read_turn

DEFAULT_CALLS, MAX_CALLS = 8, 64
"""In one turn."""
NOTHING_SEEN = "A Seen value is required, and nothing that the user wrote or a tool returned fits."


@dataclass(frozen=True)
class ToolOptions:
    tools: Mapping[str, ToolFunction] = field(
        default_factory=dict,
        metadata={"meaning": "Functions, `Tool`s or OpenAI's dicts, which the model may call."},
    )
    tool_choice: str = option("auto", '"auto", "required", "none" or the name of a tool.')
    parallel_tool_calls: bool | int = option(
        True, "True allows 8 calls in a turn, or 1 of a named tool. Or False, or a cap up to 64."
    )
    allowed_tools: Sequence[str] | None = option(
        None, "The names of the only tools that may be called. The prompt still shows them all."
    )

    def __post_init__(self) -> None:
        required = ["required"] if self.tools else []
        check_choice("tool_choice", self.tool_choice, ["auto", "none", *required, *self.tools])
        for name in self.allowed_tools or ():
            check_choice("Each of allowed_tools", name, [*self.tools])
        if not isinstance(self.parallel_tool_calls, bool):
            check_int("parallel_tool_calls", self.parallel_tool_calls, 1)

    @property
    def callable_tools(self) -> list[ToolFunction]:
        if self.tool_choice == "none":
            return []
        names = [*self.tools] if self.tool_choice in ("auto", "required") else [self.tool_choice]
        allowed = names if self.allowed_tools is None else self.allowed_tools
        return [self.tools[name] for name in names if name in allowed]

    @property
    def max_calls(self) -> int:
        if not self.callable_tools:
            return 0
        if self.parallel_tool_calls is True:
            return DEFAULT_CALLS if self.tool_choice in ("auto", "required") else 1
        return min(max(self.parallel_tool_calls, 1), MAX_CALLS)


def compile_turn(
    compiler: Compiler,
    options: ToolOptions,
    answer: CompiledSchema | None,
    layout: Layout,
    form: str,
    seen: SeenValues | None = None,
) -> CompiledSchema:
    """One grammar for the calls that `options` allows and for the answer. With `seen`, a tool
    that has nothing to be called with is left out, and so is an answer that has nothing to give."""
    spec = answer.spec if answer else None
    if not isinstance(spec, JsonSchema | Regex | Choice | None):
        raise SchemaError("Beside tools, the schema is a type, a JSON Schema, a Regex or a Choice.")
    tools, required = options.callable_tools, options.tool_choice not in ("auto", "none")
    schemas = {tool.name: as_spec(tool.strict_schema) for tool in tools}
    if seen:
        schemas = {k: own for k, each in schemas.items() if (own := _if_possible(each, seen))}
        if isinstance(spec, JsonSchema):
            spec = _if_possible(spec, seen)
            required |= spec is None
    if required and not schemas:
        raise SchemaError(NOTHING_SEEN if seen else "A call is required, and no tool is allowed.")
    most = options.max_calls * bool(schemas)
    turn = ToolTurn(
        form,
        tuple(schemas.items()),
        required=required,
        max_calls=most if FORMATS[form].parallel else min(most, 1),
        answer=spec,
    )
    adapters = {tool.name: tool.adapter for tool in tools if tool.adapter}
    source = DeclaredSchema(turn, {**adapters, **(answer.source.adapters if answer else {})})
    return CompiledSchema.of(compiler, source, answer.layout if answer else layout)


def _if_possible(schema: JsonSchema, seen: SeenValues) -> JsonSchema | None:
    narrowed = seen.narrowed(schema)
    try:
        if narrowed is not schema:
            check_satisfiable(seen.narrowed(schema, most=1))
    except UnsatisfiableError:
        return None
    return narrowed


def check_satisfiable(schema: JsonSchema) -> None:
    prepare(SchemaDocument(schema.text), LLGuidance.abilities, any_keys=False)


class Parsed(NamedTuple):
    value: Any
    calls: tuple[ToolCall, ...] = ()
    declined: bool = False
    """Whether the model said only that it needs no tool."""


def parse_output(schema: CompiledSchema, text: str) -> Parsed:
    """Reads a whole output, with or without tools."""
    if schema.turn is None:
        return Parsed(schema.parse(text))
    (answer, calls), adapters = schema.grammar.parse(text), schema.source.adapters
    for name, arguments in calls:
        if name in adapters:
            validated(adapters[name], json.dumps(arguments))
    if calls:
        return Parsed(answer, tuple(ToolCall(*call) for call in calls))
    if (turn := read_turn(schema.turn, text, final=True)).calling:
        return Parsed(answer, declined=not answer)
    return Parsed(validated(adapters[""], turn.answer) if "" in adapters else answer)
