"""A matcher as plain data, so that a request can be sent to an engine in another process."""

from dataclasses import dataclass

from typedraft.decoding.errors import SchemaError
from typedraft.grammars.compiler import Compiler
from typedraft.grammars.matcher import Matcher, PrintedGrammar
from typedraft.grammars.reasoning import FreeText, ReasoningMatcher, Thinking


@dataclass(frozen=True)
class Recipe:
    source: PrintedGrammar | None
    """None for free text after a thought."""
    thinking: Thinking | None = None
    consumed: tuple[int, ...] = ()
    """Output that came before the request's own."""

    def matcher(self, compiler: Compiler) -> Matcher:
        matcher = compiler.load(self.source)() if self.source else FreeText(compiler.vocabulary)
        if self.thinking:
            matcher = ReasoningMatcher(matcher, self.thinking)
        if not all(map(matcher.consume, self.consumed)):
            raise SchemaError("The output so far does not fit the constraint.")
        return matcher
