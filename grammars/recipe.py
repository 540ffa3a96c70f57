"""A matcher as plain data, so that a request can be sent to an engine in another process."""

from dataclasses import dataclass

from typedraft.decoding.errors import SchemaError
from typedraft.grammars.compiler import Compiler
from typedraft.grammars.matcher import GrammarSource, Matcher
from typedraft.grammars.reasoning import ReasoningMatcher


@dataclass(frozen=True)
class Recipe:
    source: GrammarSource
    reasoning_tokens: int | None = None
    thinking: bool = False
    """Whether the prompt has already opened the reasoning."""
    consumed: tuple[int, ...] = ()
    """Output that came before the request's own."""

    def matcher(self, compiler: Compiler) -> Matcher:
        matcher = compiler.load(self.source)()
        if self.reasoning_tokens:
            matcher = ReasoningMatcher(matcher, self.reasoning_tokens, already_open=self.thinking)
        if not all(map(matcher.consume, self.consumed)):
            raise SchemaError("The output so far does not fit the constraint.")
        return matcher
