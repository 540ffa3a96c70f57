"""A thought in the model's own tags, before the constrained value."""

import copy
import functools
from typing import NamedTuple, Self

from typedraft.decoding import bitmask
from typedraft.decoding.bitmask import Bitmask
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.grammars.matcher import Matcher


class ThoughtTags(NamedTuple):
    opening: str = "<think>"
    closing: str = "</think>"
    gap: str = "\n"
    """Between the thought and the answer."""

    @property
    def opening_tag(self) -> str:
        """Without the name of a channel that may follow it."""
        head, end, _ = self.opening.partition(">")
        return head + end

    @property
    def start(self) -> str:
        """Ends in one line break, if the tags have lines of their own. Left to choose, a model
        that sees a schema writes two, as in the empty thoughts of its training, and skips this one.
        """
        return self.opening + "\n" * self.gap.startswith("\n")

    def is_open_in(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening.rstrip())


HARMONY_TAGS = ThoughtTags("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant")
KNOWN_TAGS = (
    ThoughtTags(),
    ThoughtTags("<|channel>thought\n", "<channel|>", ""),
    ThoughtTags("[THINK]", "[/THINK]", ""),
)


class Thinking(NamedTuple):
    tags: ThoughtTags
    is_certain: bool
    """Otherwise the model may begin with a thought or not."""
    budget: int | None = None
    already_open: bool = False

    def followed_by(self, opening: str) -> "Thinking":
        return self._replace(tags=self.tags._replace(gap=self.tags.gap + opening))

    def split(self, text: str, *, final: bool = True) -> tuple[str | None, str]:
        """The thought, and the rest. Until the text is `final`, a possible tag is held back."""
        opening, closing, gap = self.tags
        if text.lstrip().startswith(opening):
            text = text.lstrip().removeprefix(opening)
        elif not final and any(tag.startswith(text.lstrip()) for tag in (opening, closing)):
            return None, ""
        # A model that is kept from calling a tool may begin by closing a thought that it never had.
        elif not (self.is_certain or text.lstrip().startswith(closing)):
            return None, text
        thought, closed, rest = text.partition(closing)
        if not (closed or final):
            held = next(n for n in range(len(closing), -1, -1) if thought.endswith(closing[:n]))
            thought = thought[: len(thought) - held]
        return thought.strip(), "" if gap.startswith(rest) else rest.removeprefix(gap)


@functools.lru_cache(maxsize=32)
def _thinking_mask(vocabulary: Vocabulary, closing: bytes, begun: bytes) -> Bitmask:
    """All text tokens but those that would run on past the closing tag."""
    overrun = (t for t, piece in enumerate(vocabulary.pieces) if closing in (begun + piece)[:-1])
    return vocabulary.text_mask & ~bitmask.from_ids(overrun, vocabulary.size)


class FreeText(Matcher):
    def mask(self) -> Bitmask:
        return self.vocabulary.text_mask

    def consume(self, token: int) -> bool:
        return True

    def is_accepting(self) -> bool:
        return True

    def fork(self) -> Self:
        return self


class ReasoningMatcher(Matcher):
    def __init__(self, value: Matcher, thinking: Thinking) -> None:
        super().__init__(value.vocabulary)
        self.value = value
        self._opening, self._closing, self._gap = (text.encode() for text in thinking.tags)
        self._budget = thinking.budget
        self._begun: bytes | None = None
        """In a thought, the part of the closing tag that was just written."""
        self._script: list[int] = []
        self._start: tuple[Matcher, bytes] | None = None
        """While the output may yet open a thought: the value's start, and the output."""
        if thinking.is_certain:
            self._begun = b""
            if not thinking.already_open:
                self._script = self.vocabulary.encode(thinking.tags.start.encode())
        else:
            self._start = value.fork(), b""

    @property
    def _in_value(self) -> bool:
        return self._begun is None and not self._script

    def mask(self) -> Bitmask:
        if self._script:
            return bitmask.from_ids(self._script[:1], self.vocabulary.size)
        if self._begun is None:
            return self.value.mask()
        return _thinking_mask(self.vocabulary, self._closing, self._begun)

    def consume(self, token: int) -> bool:
        if self._script:
            expected, *self._script = self._script
            return token == expected
        piece = self.vocabulary.pieces[token]
        if self._begun is not None:
            self._think(self._begun + piece)
            return True
        if self._start:
            start, text = self._start[0], (self._start[1] + piece).lstrip()
            self._start = (start, text) if self._opening.startswith(text) else None
            if text.startswith(self._opening):
                self.value, self._start, self._begun = start.fork(), None, b""
                return True
        return self.value.consume(token)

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

    def _think(self, text: bytes) -> None:
        closing = self._closing
        if self._budget is not None:
            self._budget -= 1
        if text.endswith(closing) or self._budget == 0:
            ending = self._gap if text.endswith(closing) else b"\n" + closing + self._gap
            self._begun, self._script = None, self.vocabulary.encode(ending)
        else:
            start = text[text.rfind(closing[:1]) :]
            self._begun = start if closing.startswith(start) else b""
