"""llguidance: an Earley parser over a lazily built lexer. It compiles in milliseconds."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from typedraft.decoding.bitmask import Bitmask
from typedraft.decoding.errors import SchemaError
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.grammars import budget
from typedraft.grammars import expr as e
from typedraft.grammars.backends.isolation import try_first
from typedraft.grammars.expr import Abilities, Expr, Rules
from typedraft.grammars.matcher import (
    MAX_FORCED_BYTES,
    Backend,
    Matcher,
    MatcherFactory,
    PrintedGrammar,
)
from typedraft.grammars.pattern import to_regex

LIMITS: dict[str, Any] = {
    "max_items_in_row": 100_000,
    "initial_lexer_fuel": 10_000_000,
    "step_lexer_fuel": 2_000_000,
    "step_max_items": 500_000,
    "verbose_errors": False,
}
"""On the work of a compile and of a mask, neither of which can be cancelled."""
NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
STRETCHES = {e.Stretch(): "STRETCH", e.Stretch(escaped=True): "ESCAPED_STRETCH"}
WHOLE_TEXT = "WHOLE_TEXT"
"""These terminals match any text, until a request's own is put in."""
ANY_TEXT = "/(?s:.*)/"
TRIAL = """
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
def work(grammar, limits):
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LLParserLimits(**limits))
"""


class LLGuidanceMatcher(Matcher):
    def __init__(self, vocabulary: Vocabulary, inner: LLMatcher) -> None:
        super().__init__(vocabulary)
        self._inner = inner

    def mask(self) -> Bitmask:
        words = np.frombuffer(self._inner.compute_bitmask(), np.uint32)
        if self._inner.is_error():
            raise SchemaError(f"The grammar cannot be followed further: {self._problem()}")
        return words[: len(self.vocabulary.text_mask)]

    def consume(self, token: int) -> bool:
        return self._inner.consume_token(token)

    def is_accepting(self) -> bool:
        return not self._inner.is_error() and self._inner.is_accepting()

    def fork(self) -> Self:
        return type(self)(self.vocabulary, self._inner.deep_copy())

    def _problem(self) -> str:
        return self._inner.get_error().partition("\n")[0][:300]


class ForcingMatcher(LLGuidanceMatcher):
    """The library's own forcing is fast, but unbounded. So it is for grammars of a known size."""

    def forced_bytes(self) -> bytes:
        return self._inner.compute_ff_bytes()[:MAX_FORCED_BYTES]

    def forced_tokens(self) -> list[int]:
        # Its masks allow only the tokens that it would force, so it has to be the one to choose.
        return self._inner.compute_ff_tokens()


@dataclass
class _Tokenizer:
    """In the form that `TokenizerWrapper` reads."""

    vocabulary: Vocabulary
    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, data: bytes) -> list[int]:
        return self.vocabulary.encode(data)


class LLGuidance(Backend):
    name = "llguidance"
    abilities = Abilities(
        intersection=True,
        multiples=True,
        recursion=True,
        max_repeat=2048,
        max_distinct=64,
        lexer=True,
    )

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        source = _Tokenizer(
            vocabulary,
            [piece or b"<%d>" % token for token, piece in enumerate(vocabulary.pieces)],
            [token for token, piece in enumerate(vocabulary.pieces) if not piece],
            min(vocabulary.end_ids),
        )
        self._tokenizer = LLTokenizer(TokenizerWrapper(source), slices=LLTokenizer.json_slices())

    @classmethod
    def print(cls, rules: Rules) -> PrintedGrammar:
        return PrintedGrammar(cls.name, "lark", _LarkPrinter().grammar(rules))

    @staticmethod
    def with_text(source: PrintedGrammar, atoms: Sequence[str]) -> PrintedGrammar:
        def definition(found: re.Match[str]) -> str:
            if found[1] == WHOLE_TEXT:
                words = (
                    f"BEFORE? {_quoted(x)} AFTER?" if x == x.strip() else _quoted(x) for x in atoms
                )
                return f"{WHOLE_TEXT}: {' '.join(words)}"
            chunks = atoms
            if found[1] == STRETCHES[e.Stretch(escaped=True)]:
                chunks = [json.dumps(atom, ensure_ascii=False)[1:-1] for atom in atoms]
            return f"{found[1]}: %regex {json.dumps({'substring_chunks': chunks})}"

        lines = f"^({'|'.join([*STRETCHES.values(), WHOLE_TEXT])}): {re.escape(ANY_TEXT)}$"
        return replace(source, text=re.sub(lines, definition, source.text, flags=re.MULTILINE))

    def load(self, source: PrintedGrammar) -> MatcherFactory:
        grammar = LLMatcher.grammar_from_lark(source.text + NO_FORCING * source.is_foreign)
        try_first(source, TRIAL, grammar, LIMITS)
        inner = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(**LIMITS))
        if inner.is_error():
            problem = inner.get_error().partition("\n<backtrace>")[0][:400]
            if "symbols.len()" in problem:
                problem = "it has more than the limit of 65,000 symbols"
            raise SchemaError(f"llguidance cannot compile the grammar: {problem}")
        kind = LLGuidanceMatcher if source.is_foreign else ForcingMatcher
        return kind(self.vocabulary, inner).fork


class _LarkPrinter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[str, str] = {}

    def grammar(self, rules: Rules) -> str:
        for name, body in rules.items():
            self.lines.append(budget.printed(f"{name}: {self.expr(body)}"))
        return "\n".join(self.lines)

    def named(self, prefix: str, body: str) -> str:
        if body not in self.names:
            self.names[body] = f"{prefix}{len(self.names)}"
            self.lines.append(f"{self.names[body]}: {budget.printed(body)}")
        return self.names[body]

    def expr(self, expr: Expr) -> str:
        budget.check()
        match expr:
            case e.Ref(rule):
                return rule
            case e.Seq(items):
                return " ".join([self.expr(item) for item in items]) or '""'
            case e.Alt(items) if items:
                return f"({' | '.join([self.expr(item) for item in items])})"
            case e.Repeat(item, low, high):
                return f"({self.expr(item)}){{{low},{'' if high is None else high}}}"
            case e.Lexeme(e.Both(items, but_not)):
                terms = [*map(self.term, items)]
                terms += [f"~/{to_regex(item)}/" for item in but_not]
                return self.named("T", " & ".join(terms))
            case e.NativeNumber(schema):
                return self.named("number", f"%json {schema}")
            case e.Distinct():
                return self.distinct(expr)
            case e.Lexeme(e.Lit(text)) | e.Lit(text):
                return _quoted(text)
        return self.named("T", f"/{to_regex(expr) or '(?:)'}/")

    def term(self, expr: Expr) -> str:
        """Of an intersection. A stretch stands there alone, or between its quotes."""
        if isinstance(expr, e.WholeText):
            self.lines += [
                f"BEFORE: /{to_regex(expr.before)}/",
                f"AFTER: /{to_regex(expr.after)}/",
                f"{WHOLE_TEXT}: {ANY_TEXT}",
            ]
            return WHOLE_TEXT
        items = expr.items if isinstance(expr, e.Seq) else (expr,)
        if not any(isinstance(item, e.Stretch) for item in items):
            return f"/{to_regex(expr)}/"
        parts = (self.stretch(x) if isinstance(x, e.Stretch) else self.term(x) for x in items)
        return f"({' '.join(parts)})"

    def stretch(self, stretch: e.Stretch) -> str:
        if (definition := f"{STRETCHES[stretch]}: {ANY_TEXT}") not in self.lines:
            self.lines.append(definition)
        return STRETCHES[stretch]

    def distinct(self, distinct: e.Distinct) -> str:
        """A parametric rule, whose parameter has a bit for each item used so far."""
        items = [self.expr(item) for item in distinct.items]
        separator = self.expr(distinct.separator)
        pick, more = f"pick{len(self.lines)}", f"more{len(self.lines)}"
        picks = (f"{x} {more}::set_bit({i}) %if bit_clear({i})" for i, x in enumerate(items))
        self.lines += [
            f"{pick}::_ : " + "\n | ".join(picks),
            f'{more}::_ : "" %if bit_count_ge(_, {distinct.low})\n'
            f" | {separator} {pick}::_ %if bit_count_lt(_, {distinct.high})",
        ]
        return f"{pick}::0x0"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
