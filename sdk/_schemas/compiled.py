"""A schema that has met a tokenizer: it has masks, and reads outputs into typed values."""

import json
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from typedraft._schemas.declared import DeclaredSchema
from typedraft._schemas.typed_values import validated
from typedraft.decoding.checks import check_choice
from typedraft.decoding.errors import OutputValidationError
from typedraft.grammars.compiler import Compiled, Compiler
from typedraft.grammars.json_text import value_spans
from typedraft.grammars.marks import mark_spans
from typedraft.grammars.schema.render import LAYOUTS, Layout
from typedraft.grammars.specs import JsonSchema, MarkedText, Spec, StructuralTags, Tagged, ToolTurn


@dataclass(frozen=True)
class CompiledSchema:
    source: DeclaredSchema
    layout: Layout
    grammar: Compiled

    @classmethod
    def of(cls, compiler: Compiler, source: DeclaredSchema, layout: Layout) -> "CompiledSchema":
        check_choice("layout", layout, LAYOUTS)
        return cls(source, layout, compiler.compile(source.spec, layout))

    @property
    def spec(self) -> Spec:
        return self.source.spec

    @property
    def is_json(self) -> bool:
        return isinstance(self.spec, JsonSchema)

    @property
    def has_verbatim(self) -> bool:
        return self.grammar.source.has_verbatim

    @property
    def turn(self) -> ToolTurn | None:
        return self.spec if isinstance(self.spec, ToolTurn) else None

    def parse(self, text: str) -> Any:
        """The validated, typed value of a whole output. `parse_output` reads one beside tools."""
        value, adapters = self.grammar.parse(text), self.source.adapters
        if isinstance(self.spec, StructuralTags):
            return [
                Tagged(piece.begin, validated(adapters[piece.begin], json.dumps(piece.value)))
                if isinstance(piece, Tagged) and piece.begin in adapters
                else piece
                for piece in value
            ]
        return validated(adapters[""], text) if adapters else value

    def field_spans(self, text: str) -> Iterable[tuple[int, int, str]]:
        """The start, end and JSON pointer of each field in a whole output. One in JSON takes in
        the space before its value, since a token there often decides the type."""
        if isinstance(self.spec, MarkedText):
            return mark_spans(text)
        spans = value_spans(text) if self.is_json else ()
        return [(start, end, pointer) for start, end, pointer in spans if pointer]

    def option_value(self, text: str) -> Any:
        """The value of one of a choice's options, even if a validator would refuse it."""
        try:
            value = self.parse(text)
        except OutputValidationError:
            value = json.loads(text) if self.is_json else text
        return value if isinstance(value, Hashable) else text
