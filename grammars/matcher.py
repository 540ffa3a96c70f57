"""The interface to a grammar backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal, Self, TypeAlias

from typedraft.decoding import bitmask
from typedraft.decoding.bitmask import Bitmask
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.grammars.expr import Abilities, Rules

HOLD_BACK = 4
"""How many of the last forced tokens might merge with what follows them."""
MAX_FORCED_BYTES = 256
"""How far one search by masks looks ahead."""


@dataclass(frozen=True)
class PrintedGrammar:
    """A constraint in a backend's own language: all that an engine needs for its masks."""

    backend: str
    syntax: Literal["ebnf", "lark", "regex"]
    text: str
    is_json: bool = False
    """Whether the answer, if the output is one, is JSON."""
    masks_only: bool = False
    """Whether nothing but the masks checks an output."""
    is_foreign: bool = False
    """Whether a user wrote the text. We know the size of only what we print."""
    may_be_ambiguous: bool = False
    """Whether a user wrote the rules, whose masks may then be very slow."""
    after_space: bool = False
    """Whether a space that is no part of the output may come first."""
    repeats: int = 0
    """How often an output may have to repeat itself to meet a bound in the constraint."""
    has_verbatim: bool = False
    """Whether a request has to add its own text: see `Compiler.for_passage`."""
    has_spellings: bool = False
    """Whether it admits values as one prompt spells them."""


class Matcher(ABC):
    """A position in a grammar. It deals in text tokens only, and leaves ending to the cursor."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    @abstractmethod
    def mask(self) -> Bitmask:
        """The tokens that may come next. Bits of special and padding tokens mean nothing."""

    @abstractmethod
    def consume(self, token: int) -> bool:
        """False if the token is illegal, after which the matcher is of no further use."""

    @abstractmethod
    def is_accepting(self) -> bool: ...

    @abstractmethod
    def fork(self) -> Self:
        """An independent copy. Look-ahead always walks one, so nothing is ever rolled back."""

    def forced_bytes(self) -> bytes:
        """Bytes that every continuation starts with. Unlike a library's own search, this ends."""
        ahead, forced = self, list[int]()
        while len(forced) < MAX_FORCED_BYTES and not ahead.is_accepting():
            allowed = bitmask.to_ids(ahead.mask() & self.vocabulary.byte_mask)
            if len(allowed) != 1:
                break
            ahead = ahead if forced else self.fork()
            ahead.consume(allowed[0])
            forced += allowed
        return self.vocabulary.decode(forced)

    def forced_tokens(self) -> list[int]:
        """The forced bytes as the tokenizer would split them, up to where a longer token could
        reach past their end."""
        tokens = self.vocabulary.encode(self.forced_bytes())
        if not tokens:
            return tokens
        ahead = self.fork()
        for index, token in enumerate(tokens):
            if index >= len(tokens) - HOLD_BACK:
                longer = self.vocabulary.extensions(self.vocabulary.decode(tokens[index:]))
                if longer and bitmask.to_flags(ahead.mask())[longer].any():
                    return tokens[:index]
            ahead.consume(token)
        return tokens


MatcherFactory: TypeAlias = Callable[[], Matcher]


class Backend(ABC):
    name: ClassVar[str]
    abilities: ClassVar[Abilities]

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    @classmethod
    @abstractmethod
    def print(cls, rules: Rules) -> PrintedGrammar: ...

    @abstractmethod
    def load(self, source: PrintedGrammar) -> MatcherFactory:
        """Raises `SchemaError`, also where the library would crash or exceed the budget."""
