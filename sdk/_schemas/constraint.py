"""`Constraint`: the public view of a compiled schema."""

from typing import Any, Generic, TypeVar

from typedraft._schemas.compiled import CompiledSchema
from typedraft._schemas.declared import read_schema
from typedraft.grammars.compiler import Compiler
from typedraft.grammars.schema.render import Layout

T_co = TypeVar("T_co", covariant=True)


class Constraint(Generic[T_co]):
    """A compiled schema, from `LLM.compile`. It can be passed as `schema` to any `LLM`."""

    def __init__(self, compiled: CompiledSchema) -> None:
        self._compiled = compiled

    @property
    def backend(self) -> str:
        """The library that computes its masks."""
        return self._compiled.grammar.backend

    @property
    def checked_after(self) -> list[str]:
        """The keywords that masks do not fully enforce, and that only validation does."""
        return list(self._compiled.grammar.checked_after)

    def accepts(self, text: str) -> bool:
        """Whether the masks alone would let this text through, as a whole output."""
        return self._compiled.grammar.accepts(text)

    def __repr__(self) -> str:
        return f"Constraint(backend={self.backend!r}, checked_after={self.checked_after!r})"


def compile_schema(compiler: Compiler, schema: Any, layout: Layout | None) -> CompiledSchema:
    if isinstance(schema, Constraint):
        earlier = schema._compiled  # noqa: SLF001 (the one way in from the public view)
        return CompiledSchema.of(compiler, earlier.source, layout or earlier.layout)
    return CompiledSchema.of(compiler, read_schema(schema), layout or "line")
