"""Finds a cached block that begins as a prompt goes on, so that a prefix hit can end within it.

Shared instructions seldom end at a block's edge, and their last few tokens would otherwise be
computed for every request. All blocks after one prefix have those, so only the latest is kept.
"""

from collections.abc import Sequence

from typedraft.decoding.prompt import shared_length


class PartialHits:
    def __init__(self) -> None:
        self._by_prefix: dict[bytes, tuple[int, Sequence[int]]] = {}
        self._prefix_of: dict[int, bytes] = {}

    def add(self, prefix: bytes, block: int, tokens: Sequence[int]) -> None:
        """`prefix` is the hash of what comes before the block."""
        if prefix in self._by_prefix:
            self.discard(self._by_prefix[prefix][0])
        self._by_prefix[prefix], self._prefix_of[block] = (block, tokens), prefix

    def discard(self, block: int) -> None:
        if block in self._prefix_of:
            del self._by_prefix[self._prefix_of.pop(block)]

    def find(self, prefix: bytes, tokens: Sequence[int]) -> tuple[int, int] | None:
        """The block, and how many of `tokens` it begins with."""
        if prefix not in self._by_prefix:
            return None
        block, cached = self._by_prefix[prefix]
        shared = shared_length([tokens, cached])
        return (block, shared) if shared else None
