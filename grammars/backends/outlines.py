"""outlines-core: a finite automaton over tokens, built in full before the first token."""

import functools
import pickle
import subprocess
import sys
import time
from typing import Any, Self

from typedraft.decoding import bitmask
from typedraft.decoding.bitmask import Bitmask
from typedraft.decoding.errors import SchemaError
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.grammars import expr as e
from typedraft.grammars.expr import Abilities, Expr, Rules
from typedraft.grammars.matcher import Backend, GrammarSource, Matcher, MatcherFactory
from typedraft.grammars.pattern import to_regex

MAX_REGEX_LENGTH = 1_000_000
ADVICE = 'Use grammar_backend="auto".'

# The build cannot be cancelled and may explode, so it runs in a process that can be killed.
BUILD_INDEX = """
import contextlib, pickle, sys
import outlines_core
with contextlib.suppress(ImportError, OSError, ValueError):
    import resource
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
regex, end, tokens = pickle.load(sys.stdin.buffer)
pickle.dump(outlines_core.Index(regex, outlines_core.Vocabulary(end, tokens)), sys.stdout.buffer)
"""


class Automaton:
    def __init__(self, vocabulary: Vocabulary, index: Any) -> None:
        self.vocabulary, self.index = vocabulary, index
        self._bytes = [token for piece, token in vocabulary.ids.items() if len(piece) == 1]
        self.mask = functools.lru_cache(maxsize=4096)(self._mask)
        self.forced_bytes = functools.lru_cache(maxsize=4096)(self._forced_bytes)

    def _mask(self, state: int) -> Bitmask:
        return bitmask.from_ids(self.index.get_allowed_tokens(state) or (), self.vocabulary.size)

    def _forced_bytes(self, state: int) -> bytes:
        forced: list[int] = []
        while not self.index.is_final_state(state):
            moves = [t for t in self._bytes if self.index.get_next_state(state, t) is not None]
            if len(moves) != 1:
                break
            forced += moves
            state = self.index.get_next_state(state, moves[0])
        return self.vocabulary.decode(forced)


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

    def forced_bytes(self) -> bytes:
        return self._automaton.forced_bytes(self._state)

    def fork(self) -> Self:
        return type(self)(self._automaton, self._state)


class Outlines(Backend):
    name = "outlines"
    abilities = Abilities(
        intersection=False, multiples=False, recursion=False, max_repeat=64, max_distinct=5
    )

    @classmethod
    def print(cls, rules: Rules) -> GrammarSource:
        return GrammarSource(cls.name, "regex", _inline(dict(rules)))

    def load(self, source: GrammarSource, deadline: float) -> MatcherFactory:
        if source.syntax != "regex":
            raise SchemaError(
                f"The outlines backend cannot follow a context-free grammar. {ADVICE}"
            )
        tokens: dict[bytes, list[int]] = {}
        for token, piece in enumerate(self.vocabulary.pieces):
            if piece:
                tokens.setdefault(piece, []).append(token)
        # Without the anchor, the automaton would stop at the first alternative that matches.
        # With it, outlines refuses a regex that matches "", so a letter goes first and is skipped.
        job = (rf"a(?:{source.text})\z", min(self.vocabulary.end_ids), tokens)
        try:
            child = subprocess.run(
                [sys.executable, "-P", "-c", BUILD_INDEX],
                input=pickle.dumps(job),
                capture_output=True,
                timeout=max(deadline - time.monotonic(), 0),
            )
        except subprocess.TimeoutExpired:
            raise SchemaError(f"outlines took too long to build the automaton. {ADVICE}") from None
        if child.returncode:
            problem = child.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
            raise SchemaError(f"outlines cannot build the automaton ({problem}). {ADVICE}")
        automaton = Automaton(self.vocabulary, pickle.loads(child.stdout))
        start = OutlinesMatcher(automaton, automaton.index.get_initial_state())
        start.consume(self.vocabulary.ids[b"a"])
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
        return regex

    return other(e.Ref(e.START))
