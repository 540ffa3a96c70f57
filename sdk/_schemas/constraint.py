"""From whatever is passed as `schema` to a compiled constraint with a typed result."""

import json
import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic import TypeAdapter

from typedraft._requests.options import MAX_CALLS, Settings
from typedraft._schemas.python_types import adapt, validated
from typedraft._tools.tool import ToolCall
from typedraft.decoding.checks import check_choice
from typedraft.decoding.errors import OutputValidationError, SchemaError
from typedraft.grammars.compiler import Compiled, Compiler
from typedraft.grammars.schema.render import LAYOUTS, Layout
from typedraft.grammars.specs import (
    Choice,
    Grammar,
    JsonSchema,
    Regex,
    Spec,
    StructuralTags,
    Tagged,
    ToolTurn,
)
from typedraft.grammars.tool_formats import FORMATS
from typedraft.grammars.tool_turns import read_turn

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Source:
    """A constraint before it meets a tokenizer."""

    spec: Spec
    adapters: Mapping[str, TypeAdapter[Any]]
    """Of the Python types in it: the whole value's under "", a tag's under its `begin`, a tool's
    under its name."""


class ParsedTurn(NamedTuple):
    answer: Any
    calls: list[ToolCall]
    declined: bool
    """Whether the model said only that it needs no tool."""


class Constraint(Generic[T_co]):
    """A compiled schema, from `LLM.compile`. It can be passed as `schema` to any `LLM`."""

    def __init__(self, source: Source, compiled: Compiled, layout: Layout) -> None:
        self._source, self._compiled, self._layout = source, compiled, layout

    @property
    def backend(self) -> str:
        return self._compiled.backend

    @property
    def checked_after(self) -> list[str]:
        """The keywords that masks do not fully enforce, and that only validation does."""
        return list(self._compiled.checked_after)

    def accepts(self, text: str) -> bool:
        """Whether the masks alone would let this text through, as a whole output."""
        return self._compiled.accepts(text)

    def __repr__(self) -> str:
        return f"Constraint(backend={self.backend!r}, checked_after={self.checked_after!r})"

    @property
    def _turn(self) -> ToolTurn | None:
        return spec if isinstance(spec := self._source.spec, ToolTurn) else None

    def _option(self, text: str) -> Any:
        """The value of one of a choice's options, even if a validator would refuse it."""
        try:
            value = self._parse(text)
        except OutputValidationError:
            return self._compiled.parse(text)
        return value if isinstance(value, Hashable) else text

    def _parse(self, text: str) -> Any:
        value, adapters = self._compiled.parse(text), self._source.adapters
        if isinstance(self._source.spec, StructuralTags):
            return [
                Tagged(piece.begin, validated(adapters[piece.begin], json.dumps(piece.value)))
                if isinstance(piece, Tagged) and piece.begin in adapters
                else piece
                for piece in value
            ]
        if isinstance(self._source.spec, ToolTurn):
            answer, calls = value
            for name, arguments in calls:
                if name in adapters:
                    validated(adapters[name], json.dumps(arguments))
            declined = not calls and read_turn(self._source.spec, text, final=True).calling
            typed = "" in adapters and not calls and not declined
            return ParsedTurn(
                validated(adapters[""], text) if typed else answer,
                [ToolCall(*call) for call in calls],
                declined,
            )
        return validated(adapters[""], text) if adapters else value


def compile_constraint(compiler: Compiler, schema: Any, layout: Layout | None) -> Constraint[Any]:
    if isinstance(schema, Constraint):
        source, layout = schema._source, layout or schema._layout
    else:
        source, layout = _source_of(schema), layout or "line"
    check_choice("layout", layout, LAYOUTS)
    return Constraint(source, compiler.compile(source.spec, layout), layout)


def compile_turn(
    compiler: Compiler, settings: Settings, answer: Constraint[Any] | None, form: str
) -> Constraint[Any]:
    """One grammar for the calls that `settings` allows and for the answer."""
    spec = answer._source.spec if answer else None
    if not isinstance(spec, JsonSchema | Regex | Choice | None):
        raise SchemaError("Beside tools, the schema is a type, a JSON Schema, a Regex or a Choice.")
    tools = settings.callable_tools
    turn = ToolTurn(
        form,
        tuple((tool.name, _as_text(tool._strict_schema)) for tool in tools),
        required=settings.tool_choice not in ("auto", "none"),
        max_calls=min(settings.max_calls, MAX_CALLS if FORMATS[form].parallel else 1)
        if tools
        else 0,
        answer=spec,
    )
    adapters = {tool.name: tool._adapter for tool in tools if tool._adapter}
    source = Source(turn, {**adapters, **(answer._source.adapters if answer else {})})
    layout = answer._layout if answer else settings.layout or "line"
    return Constraint(source, compiler.compile(turn, layout), layout)


def _source_of(schema: Any) -> Source:
    if isinstance(schema, Regex | Choice | Grammar):
        return Source(schema, {})
    if isinstance(schema, StructuralTags):
        sources = {tag.begin: _source_of(tag.schema) for tag in schema.tags}
        if not all(isinstance(source.spec, JsonSchema) for source in sources.values()):
            raise SchemaError("A Tag's schema must be a type or a JSON Schema.")
        tags = [replace(tag, schema=sources[tag.begin].spec) for tag in schema.tags]
        adapters = {begin: s.adapters[""] for begin, s in sources.items() if s.adapters}
        return Source(StructuralTags(tags, schema.triggers), adapters)
    if isinstance(schema, str | os.PathLike):
        return Source(_as_text(_read(schema)), {})
    if isinstance(schema, Mapping | bool):
        return Source(_as_text(schema), {})
    if isinstance(schema, list | tuple | set):
        raise SchemaError("For one of a few strings, pass Choice([...]) or a Literal, not a list.")
    try:
        hash(schema)
    except TypeError:
        return _python_source.__wrapped__(schema, "")
    return _python_source(schema, repr(schema))


@lru_cache(maxsize=256)
def _python_source(python_type: Any, spelling: str) -> Source:
    """`spelling` tells apart the unions and literals that are equal but for their order."""
    adapter, schema = adapt(python_type)
    return Source(_as_text(schema), {"": adapter})


def _as_text(schema: Any) -> JsonSchema:
    try:
        return JsonSchema(json.dumps(schema, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise SchemaError(f"The schema is not plain JSON: {error}.") from error


def _read(schema: str | os.PathLike[str]) -> Any:
    """A string that looks like JSON is the schema itself, and any other is a path."""
    text = schema.lstrip("\ufeff").strip() if isinstance(schema, str) else ""
    inline = text.startswith(("{", "[")) or text in ("true", "false")
    name = "The schema" if inline else os.fspath(schema)[:200]
    try:
        # Given bytes, json finds the encoding itself: UTF-8, -16 or -32, with or without a BOM.
        return json.loads(text if inline else Path(schema).expanduser().read_bytes())
    except OSError as error:
        raise SchemaError(f"Cannot read the schema file {name!r}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise SchemaError(f"{name} is not UTF-8 or UTF-16. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise SchemaError(f"{name} is not valid JSON: {error}.") from error
