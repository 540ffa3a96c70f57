"""A prompt, and the namespace that says who may share its cached blocks and its drafts."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple


class Namespace(NamedTuple):
    salt: str | None = None
    adapter: str | None = None

    @property
    def root(self) -> bytes:
        """The hash that comes before a first block."""
        return hashlib.sha256(ascii(self).encode()).digest()


@dataclass(frozen=True)
class Picture:
    """One that stands in a prompt. Each of its tiles is a run of placeholder tokens."""

    data: bytes = field(repr=False)
    """As a file holds it."""
    starts: tuple[int, ...]
    rows: int
    columns: int
    """Of one tile's tokens."""

    @cached_property
    def digest(self) -> int:
        """It is larger than any token."""
        return int.from_bytes(b"\1" + hashlib.sha256(self.data).digest())

    @cached_property
    def tiles(self) -> list[range]:
        return [range(start, start + self.rows * self.columns) for start in self.starts]


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    namespace: Namespace = Namespace()  # noqa: RUF009 (a tuple)
    pictures: tuple[Picture, ...] = ()

    def __len__(self) -> int:
        return len(self.tokens)

    def extended(self, tokens: Iterable[int]) -> "Prompt":
        return Prompt([*self.tokens, *tokens], self.namespace, self.pictures)

    def block_hashes(self, size: int) -> Iterator[bytes]:
        """Of its full blocks."""
        digest = self.namespace.root
        for end in range(size, len(self) + 1, size):
            yield (
                digest := block_hash(digest, content(self.tokens, self.pictures, end - size, end))
            )


def content(tokens: Sequence[int], pictures: Iterable[Picture], start: int, end: int) -> list[int]:
    """What the prefix cache knows `tokens[start:end]` by. A placeholder is its picture's digest."""
    found = list(tokens[start:end])
    for picture in pictures:
        for tile in picture.tiles:
            for place in range(max(tile.start, start), min(tile.stop, end)):
                found[place - start] = picture.digest
    return found


def block_hash(before: bytes, content: Sequence[int]) -> bytes:
    """Stands for the block and all that comes before it."""
    return hashlib.sha256(before + repr(content).encode()).digest()


def shared_length(sequences: Iterable[Sequence[int]]) -> int:
    """How many tokens they all begin with."""
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
