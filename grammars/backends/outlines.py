"""outlines-core: a finite automaton over tokens, built in full before the first token."""

import functools
from typing import Any, Self

from typedraft.decoding import bitmask
from typedraft.decoding.bitmask import Bitmask
from typedraft.decoding.errors import SchemaError
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.grammars import budget
from typedraft.grammars import expr as e
from typedraft.grammars.backends.isolation import run_isolated
from typedraft.grammars.expr import Abilities, Expr, Rules
from typedraft.grammars.matcher import Backend, Matcher, MatcherFactory, PrintedGrammar
from typedraft.grammars.pattern import to_regex

MAX_REGEX_LENGTH = 1_000_000
ADVICE = 'Use grammar_backend="auto".'

# The build cannot be cancelled and may explode, so it runs in a process that can be killed.
BUILD_INDEX = """
import outlines_core
def work(regex, end, tokens):
    return outlines_core.Index(regex, outlines_core.Vocabulary(end, tokens))
"""


class Automaton:
    def __init__(self, vocabulary: Vocabulary, index: Any) -> None:
        self.vocabulary, self.index = vocabulary, index
        self.mask = functools.lru_cache(maxsize=4096)(self._mask)

    def _mask(self, state: int) -> Bitmask:
        return bitmask.from_ids(self.index.get_allowed_tokens(state) or (), self.vocabulary.size)


class OutlinesMatcher(Matcher):
    def __init__(self, automaton: Automaton, state: int) -> None:
        super().__init__(automaton.vocabulary)
        self._automaton, self._state = automaton, state

    def mask(self) -> Bitmask:
        return self._automaton.mask(self._state)

    def consume(self, token: int) -> bool:
        if (state := self._automaton.index.get_next_state(self._state, token)) is not None:
            self._state = state
        return state is not None

    def is_accepting(self) -> bool:
        return bool(self._automaton.index.is_final_state(self._state))

    def fork(self) -> Self:
        return type(self)(self._automaton, self._state)


class Outlines(Backend):
    name = "outlines"
    abilities = Abilities(
        intersection=False, multiples=False, recursion=False, max_repeat=64, max_distinct=5
    )

    @classmethod
    def print(cls, rules: Rules) -> PrintedGrammar:
        return PrintedGrammar(cls.name, "regex", _inline(dict(rules)))

    def load(self, source: PrintedGrammar) -> MatcherFactory:
        tokens: dict[bytes, list[int]] = {}
        for token, piece in enumerate(self.vocabulary.pieces):
            if piece:
                tokens.setdefault(piece, []).append(token)
        # Without the anchor, the automaton would stop at the first alternative that matches.
        # With it, outlines refuses a regex that matches "", so a byte goes first and is skipped.
        # It also prepares a search from every such byte, which explodes if the regex has them too.
        lead = min(piece for piece in tokens if len(piece) == 1)
        job = (rf"\x{lead.hex()}(?:{source.text})\z", min(self.vocabulary.end_ids), tokens)
        try:
            automaton = Automaton(self.vocabulary, run_isolated(self.name, BUILD_INDEX, *job))
        except SchemaError as error:
            raise SchemaError(f"{error} {ADVICE}") from None
        start = OutlinesMatcher(automaton, automaton.index.get_initial_state())
        start.consume(self.vocabulary.ids[lead])
        return start.fork


def _inline(rules: Rules) -> str:
    printed: dict[str, str | None] = {}

    def other(expr: Expr) -> str:
        ref = e.expand_distinct(expr, rules) if isinstance(expr, e.Distinct) else expr
        assert isinstance(ref, e.Ref), expr
        if ref.rule not in printed:
            printed[ref.rule] = None
            printed[ref.rule] = to_regex(rules[ref.rule], other)
        if (regex := printed[ref.rule]) is None:
            raise SchemaError(
                f"The outlines backend cannot follow a recursive constraint. {ADVICE}"
            )
        if len(regex) > MAX_REGEX_LENGTH:
            raise SchemaError(f"The constraint is too large for the outlines backend. {ADVICE}")
        return budget.printed(regex)

    return other(e.Ref(e.START))
