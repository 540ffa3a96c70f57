"""A prompt, and the namespace that says who may share its cached blocks and its drafts."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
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
class Prompt:
    tokens: list[int]
    namespace: Namespace = Namespace()  # noqa: RUF009 (a tuple)

    def __len__(self) -> int:
        return len(self.tokens)

    def extended(self, tokens: Iterable[int]) -> "Prompt":
        return Prompt([*self.tokens, *tokens], self.namespace)

    def block_hashes(self, size: int) -> Iterator[bytes]:
        """Of its full blocks."""
        digest = self.namespace.root
        for end in range(size, len(self) + 1, size):
            yield (digest := block_hash(digest, self.tokens[end - size : end]))


def block_hash(before: bytes, tokens: Sequence[int]) -> bytes:
    """Stands for the block and all that comes before it."""
    return hashlib.sha256(before + array("i", tokens).tobytes()).digest()


def shared_length(sequences: Iterable[Sequence[int]]) -> int:
    """How many tokens they all begin with."""
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
