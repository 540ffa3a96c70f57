"""A draft in the making, and the interface of those who guess for it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from typedraft.decoding import bitmask
from typedraft.decoding.prompt import Namespace
from typedraft.decoding.sampler import Sampler
from typedraft.decoding.spans import Leaf, Row, Verdict
from typedraft.grammars.cursor import Cursor


class Guess(NamedTuple):
    token: int
    source: str
    kind: Hashable
    """Guesses of one source and kind are taken to be equally reliable."""
    prior: float
    """The chance of being right, until the kind's record says otherwise."""


class Advance(NamedTuple):
    """The grammar's work for a guess, which a commit of that token need not do again."""

    token: int
    forced: list[int]
    cursor: Cursor


class Fork(NamedTuple):
    """A row that the draft has passed, where it could have gone another way."""

    cursor: Cursor
    reach: float


@dataclass(eq=False)
class Walk:
    """One request's path through the grammar, from its committed tokens on: a guess, the tokens
    that it forces, the next guess."""

    request: int
    tokens: list[int]
    """The committed tokens, then the draft."""
    cursor: Cursor
    sampler: Sampler
    max_length: int
    """Of the whole sequence."""
    reserve: Callable[[int], bool]
    """Asks for KV room for so many tokens in all."""
    cached: int = 0
    """Tokens that the request found in the prefix cache."""
    weighs_masks: bool = False
    namespace: Namespace = field(default_factory=Namespace)
    blocks: Sequence[int] = ()
    computed: int = 0
    """The target's blocks, and how many tokens it has computed in them, if they are ready."""
    rows: list[Row] = field(default_factory=list)
    guesses: list[list[Guess]] = field(default_factory=list)
    """For each row, all legal guesses, the one that was drafted first."""
    advances: list[Advance] = field(default_factory=list)
    """From each row, as far as the grammar was followed."""
    forks: list[Fork] = field(default_factory=list)
    """For each row but the last."""
    leaves: dict[tuple[int, int], tuple[Leaf, Guess]] = field(default_factory=dict)
    """By the row's index and the token."""
    is_watched: bool = False
    """Whether the lookups were asked for it."""
    reach: float = 1.0
    """The chance that the whole draft is right."""

    def __post_init__(self) -> None:
        self.committed = len(self.tokens)
        self._open_row()

    @property
    def constrained(self) -> bool:
        return self.cursor.matcher is not None

    def allows(self, token: int) -> bool:
        return bitmask.allows(self.rows[-1].allowed, token)

    def extend(self, tokens: list[int], cursor: Cursor, chance: float) -> None:
        self.forks.append(Fork(self.cursor, self.reach))
        self.tokens += tokens
        self.cursor = cursor
        self.reach *= chance
        self._open_row()

    def add_leaf(self, index: int, guess: Guess) -> bool:
        """A leaf is one token, so a guess that forces more cannot be one."""
        size, cursor = len(self.tokens) + len(self.leaves) + 1, self.forks[index].cursor.fork()
        if size >= self.max_length or cursor.is_end(guess.token) or cursor.advance(guess.token):
            return False
        if cursor.is_done() or (self.weighs_masks and cursor.weighing()):
            return False
        leaf = Leaf(guess.token, Row(self.rows[index].position + 1, cursor.mask()))
        if has_room := self.reserve(size):
            self.leaves[index, guess.token] = leaf, guess
        return has_room

    def _open_row(self) -> None:
        self.rows.append(next_row(self.cursor, len(self.tokens), self.weighs_masks))
        self.guesses.append([])


def next_row(cursor: Cursor, position: int, weighs_masks: bool) -> Row:
    weighing = cursor.weighing() if weighs_masks else None
    return Row(position, cursor.vocabulary.real_mask if weighing else cursor.mask(), weighing)


class Learner:
    def observe(self, walk: Walk, verdict: Verdict) -> None:
        """Learns from what the model sampled."""

    def forget(self, request: int) -> None:
        """Drops what it kept for a request that has ended."""


class Lookup(Learner):
    """Guesses in microseconds, and so is asked unless even those do not pay."""

    rows_of_work = 0.2
    """About what must be at stake to ask it, in the host's usual time for a row."""
    learns_late = False
    """Whether it can observe a step during the next, when the request may have ended."""

    def guess(self, walk: Walk) -> Iterable[Guess]:
        raise NotImplementedError


class Drafter(Learner):
    """Guesses at a cost, for many walks at once, and so is asked only when that should pay."""

    name: str
    """The source of its guesses."""

    def guess(self, walks: Sequence[Walk]) -> list[list[Guess]]:
        """For each walk, what may come next, the likeliest first."""
        raise NotImplementedError

    def backlog(self, walk: Walk) -> int | None:
        """How many tokens it must read before it can guess, or None if it cannot guess."""
        return 1
