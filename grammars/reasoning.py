"""Free reasoning in <think> tags, under a token budget, before the constrained value."""

import copy
import functools
from typing import Self

from typedraft.decoding import bitmask
from typedraft.decoding.bitmask import Bitmask
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.grammars.matcher import Matcher

OPENING, CLOSING, GAP = b"<think>", b"</think>", b"\n"


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning, and as much of the value's text as there is."""
    reasoning, _, value = text.partition(CLOSING.decode())
    return reasoning.removeprefix(OPENING.decode()).strip(), value.removeprefix(GAP.decode())


@functools.lru_cache(maxsize=32)
def _thinking_mask(vocabulary: Vocabulary, begun: bytes) -> Bitmask:
    """All text tokens but those that would run on past the closing tag."""
    overrun = (t for t, piece in enumerate(vocabulary.pieces) if CLOSING in (begun + piece)[:-1])
    return vocabulary.text_mask & ~bitmask.from_ids(overrun, vocabulary.size)


class ReasoningMatcher(Matcher):
    def __init__(self, value: Matcher, budget: int, *, already_open: bool = False) -> None:
        super().__init__(value.vocabulary)
        self.value = value
        self._budget = budget
        self._begun: bytes | None = b""  # the part of CLOSING just written; None once it is whole
        self._script = [] if already_open else self.vocabulary.encode(OPENING)

    @property
    def _in_value(self) -> bool:
        return self._begun is None and not self._script

    def mask(self) -> Bitmask:
        if self._script:
            return bitmask.from_ids(self._script[:1], self.vocabulary.size)
        if self._begun is None:
            return self.value.mask()
        return _thinking_mask(self.vocabulary, self._begun)

    def consume(self, token: int) -> bool:
        if self._script:
            expected, *self._script = self._script
            return token == expected
        if self._begun is None:
            return self.value.consume(token)
        text = self._begun + self.vocabulary.pieces[token]
        self._budget -= 1
        if text.endswith(CLOSING) or self._budget == 0:
            ending = GAP if text.endswith(CLOSING) else b"\n" + CLOSING + GAP
            self._begun, self._script = None, self.vocabulary.encode(ending)
        else:
            start = text[text.rfind(b"<") :]
            self._begun = start if CLOSING.startswith(start) else b""
        return True

    def is_accepting(self) -> bool:
        return self._in_value and self.value.is_accepting()

    def forced_bytes(self) -> bytes:
        return self.value.forced_bytes() if self._in_value else self.vocabulary.decode(self._script)

    def forced_tokens(self) -> list[int]:
        return self.value.forced_tokens() if self._in_value else self._script

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.value = self.value.fork()
        return twin
