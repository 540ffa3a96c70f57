"""xgrammar: a pushdown automaton with a cache of masks for each state."""

import re
from typing import Any, Self

import numpy as np

from typedraft.decoding.bitmask import Bitmask
from typedraft.decoding.errors import SchemaError
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.grammars import budget
from typedraft.grammars import expr as e
from typedraft.grammars.backends.isolation import try_first
from typedraft.grammars.expr import Abilities, Expr, Rules
from typedraft.grammars.matcher import Backend, Matcher, MatcherFactory, PrintedGrammar

MAX_UNROLLED_CHARS, MAX_UNROLLED_COUNT = 100_000, 128
TRIAL = """
import contextlib, xgrammar
def work(text, is_lark):
    tokens = xgrammar.TokenizerInfo([bytes([byte]) for byte in range(256)])
    compiler = xgrammar.GrammarCompiler(tokens, max_threads=1, enable_dynamic_compilation=True)
    with contextlib.suppress(RuntimeError):  # the real compile reports it
        compiled = (compiler.compile_lark if is_lark else compiler.compile_grammar)(text)
        xgrammar.GrammarMatcher(compiled)
"""


class XGrammarMatcher(Matcher):
    def __init__(self, vocabulary: Vocabulary, inner: Any) -> None:
        super().__init__(vocabulary)
        self._inner = inner
        self._mask: Bitmask | None = None

    def mask(self) -> Bitmask:
        if self._mask is None:
            words = np.empty((1, len(self.vocabulary.text_mask)), np.int32)
            self._inner.fill_next_token_bitmask(words)
            self._mask = words.reshape(-1).view(np.uint32)
        return self._mask

    def consume(self, token: int) -> bool:
        self._mask = None
        return bool(self._inner.accept_token(token))

    def is_accepting(self) -> bool:
        return bool(self._inner.is_completed())

    def fork(self) -> Self:
        return type(self)(self.vocabulary, self._inner.fork())


class XGrammar(Backend):
    name = "xgrammar"
    abilities = Abilities(
        intersection=False, multiples=False, recursion=True, max_repeat=128, max_distinct=8
    )

    def __init__(self, vocabulary: Vocabulary) -> None:
        import xgrammar  # it imports torch, which a process that only prints grammars is spared

        super().__init__(vocabulary)
        self._new_matcher = xgrammar.GrammarMatcher
        # Special tokens are blank in `pieces`, or xgrammar would take them for text.
        tokens = xgrammar.TokenizerInfo(vocabulary.pieces, stop_token_ids=[*vocabulary.end_ids])
        # Masks are built on first use. Building them all up front is what makes a compile slow.
        self._compiler = xgrammar.GrammarCompiler(
            tokens, max_threads=1, cache_limit_bytes=64 << 20, enable_dynamic_compilation=True
        )

    @classmethod
    def print(cls, rules: Rules) -> PrintedGrammar:
        return PrintedGrammar(cls.name, "ebnf", _EbnfPrinter(rules).grammar())

    def load(self, source: PrintedGrammar) -> MatcherFactory:
        try_first(source, TRIAL, source.text, source.syntax == "lark")
        compiler = self._compiler
        build = compiler.compile_lark if source.syntax == "lark" else compiler.compile_grammar
        try:
            compiled = build(source.text)
        except Exception as error:
            problem = re.sub(r"^\[.*?\] \S+:\d+: ", "", str(error)).strip()[:400]
            raise SchemaError(f"xgrammar cannot compile the grammar: {problem}") from None
        return lambda: XGrammarMatcher(self.vocabulary, self._new_matcher(compiled))


def _escape(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\U{code:08x}"


class _EbnfPrinter:
    def __init__(self, rules: Rules) -> None:
        self.rules = dict(rules)
        self.lexemes: dict[Expr, tuple[str, str]] = {}
        """The name and the body of each."""

    def grammar(self) -> str:
        lines = {"root": e.START}
        while todo := [name for name in self.rules if name not in lines]:
            lines |= {name: self.expr(self.rules[name]) for name in todo}
        lines |= self.lexemes.values()
        return "\n".join(f"{name} ::= {body}" for name, body in lines.items())

    def expr(self, expr: Expr) -> str:
        budget.check()
        match expr:
            case e.Ref(rule):
                return rule
            case e.Lit(text) | e.Lexeme(e.Lit(text)):
                return f'"{"".join(map(_escape, map(ord, text)))}"'
            case e.Chars(ranges):
                members = "".join(f"{_escape(low)}-{_escape(high)}" for low, high in ranges)
                return budget.printed(f"[{members}]")
            case e.Seq(items):
                return " ".join([self.expr(item) for item in items]) or '""'
            case e.Alt(items):
                return f"({' | '.join([self.expr(item) for item in items]) or '[]'})"
            case e.Repeat(item, low, high):
                return budget.printed(self.repeated(f"({self.expr(item)})", low, high))
            case e.Lexeme(item):
                if item not in self.lexemes:
                    body = self.expr(item)
                    self.lexemes[item] = f"lexeme{len(self.lexemes)}", body
                return self.lexemes[item][0]
            case e.Distinct():
                return e.expand_distinct(expr, self.rules).rule
        raise AssertionError(expr)

    def repeated(self, item: str, low: int, high: int | None) -> str:
        """Written out where that is short enough: across a counted repeat xgrammar caches no masks,
        and each then takes tens of milliseconds."""
        count = high or low
        if count > MAX_UNROLLED_COUNT or len(item) * count > MAX_UNROLLED_CHARS:
            return f"{item}{{{low},{high or ''}}}"
        more = f"{item}*" if high is None else f"({item} " * (high - low) + ")?" * (high - low)
        return f"{item} " * low + more
