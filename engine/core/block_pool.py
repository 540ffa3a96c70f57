"""KV blocks: who holds them, and which prefixes they still contain."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from typedraft.decoding.prompt import Namespace, Picture, Prompt, block_hash, content
from typedraft.engine.core.partial_hits import PartialHits


@dataclass
class BlockTable:
    """One sequence's blocks."""

    namespace: Namespace = field(default_factory=Namespace)
    blocks: list[int] = field(default_factory=list)
    computed: int = 0
    """Tokens whose keys and values are in the blocks."""
    published: int = 0
    """Leading blocks that have been offered to the prefix cache."""
    hashes: list[bytes] = field(default_factory=list)
    """Of the full blocks of committed tokens, each chained from the one before."""
    recorded: int = 0
    """Leading blocks that are known to be computed, and so can be copied."""
    copy_from: int | None = None
    """A block that the next step first copies to the one where it starts. It is held until then."""
    reusable: int | None = None
    """The most tokens to take from the cache, where logits are needed before the last."""
    pictures: tuple[Picture, ...] = ()

    @classmethod
    def of(cls, prompt: Prompt) -> "BlockTable":
        return cls(prompt.namespace, pictures=prompt.pictures)


class BlockPool:
    """A freed block keeps its content, and can be found by its hash, until it is reused.

    Up to `idle_limit` such blocks are kept at the price of touching new memory. Past that, the
    least recently freed one is reused first, so the pool is resident only as far as it is needed.
    """

    def __init__(
        self, total: int, block_size: int, *, caching: bool = True, idle_limit: int | None = None
    ) -> None:
        self.total = total
        self.block_size = block_size
        self._caching = caching
        self._idle_limit = total if idle_limit is None else idle_limit
        self._holders: list[int] = []  # grows as blocks are first touched
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._partial_hits = PartialHits()

    @property
    def touched(self) -> int:
        return len(self._holders)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def free(self) -> int:
        return self.total - self.touched + len(self._empty) + len(self._idle)

    def admit(self, table: BlockTable, tokens: Sequence[int]) -> bool:
        """Gives an empty table room for `tokens`, starting with the blocks that are cached."""
        hits: list[int] = []
        for digest in self._hashes(table, tokens, _reusable(table, tokens)):
            if (block := self._by_hash.get(digest)) is None:
                break
            hits.append(block)
        shared = sum(self._holders[block] > 0 for block in hits)
        if self._blocks_for(len(tokens)) - shared > self.free:
            return False
        for block in hits:
            self._hold(block)
        table.blocks, table.published, table.recorded = hits, len(hits), len(hits)
        table.computed = len(hits) * self.block_size
        return self.grow(table, len(tokens))

    def extend_hit(self, table: BlockTable, tokens: Sequence[int]) -> None:
        """For a table that was just admitted: its hit may go on into a block that it copies."""
        end = min(table.computed + self.block_size, _reusable(table, tokens))
        rest = content(tokens, table.pictures, table.computed, end)
        if found := self._partial_hits.find(_hash_before(table, table.published), rest):
            table.copy_from, shared = found
            table.computed += shared
            self._hold(table.copy_from)

    def grow(self, table: BlockTable, length: int) -> bool:
        """Makes room for `length` tokens, or changes nothing."""
        missing = self._blocks_for(length) - len(table.blocks)
        if missing > self.free:
            return False
        table.blocks += [self._take() for _ in range(missing)]
        return True

    def shrink(self, table: BlockTable, length: int) -> None:
        """Gives back the blocks past `length` tokens, the tail first: it is least worth keeping."""
        if table.copy_from is not None:
            self._release(table.copy_from)
            table.copy_from = None
        while len(table.blocks) > self._blocks_for(length):
            self._release(table.blocks.pop())
        table.computed = min(table.computed, length)
        table.published = min(table.published, len(table.blocks))

    def publish(self, table: BlockTable, tokens: Sequence[int], length: int) -> None:
        """Lets others find the full blocks of `tokens[:length]`, which must all be committed."""
        if length // self.block_size <= table.published:
            return
        for digest in self._hashes(table, tokens, length)[table.published :]:
            block = table.blocks[table.published]
            if self._by_hash.setdefault(digest, block) == block:
                self._hash_of[block] = digest
            table.published += 1

    def record(self, table: BlockTable, tokens: Sequence[int]) -> None:
        """Lets others copy the start of the table's published blocks, once those are computed."""
        size = self.block_size
        while table.recorded < min(table.published, table.computed // size):
            index = table.recorded
            if table.blocks[index] in self._hash_of:
                own = content(tokens, table.pictures, index * size, (index + 1) * size)
                self._partial_hits.add(_hash_before(table, index), table.blocks[index], own)
            table.recorded += 1

    def record_tail(self, table: BlockTable, tokens: Sequence[int]) -> None:
        """Lets others copy the last block, which is computed but not full, once it is freed."""
        index = table.published
        tail = content(tokens, table.pictures, index * self.block_size, len(tokens))
        if self._caching and tail:
            before, block = _hash_before(table, index), table.blocks[index]
            digest = block_hash(before, tail)
            self._hash_of[self._by_hash.setdefault(digest, block)] = digest
            self._partial_hits.add(before, self._by_hash[digest], tail)

    def forget_prefixes(self) -> None:
        self._partial_hits = PartialHits()
        self._empty += self._idle
        self._idle.clear()
        self._by_hash.clear()
        self._hash_of.clear()

    def _blocks_for(self, length: int) -> int:
        return -(-length // self.block_size)

    def _hashes(self, table: BlockTable, tokens: Sequence[int], length: int) -> list[bytes]:
        size, hashes = self.block_size, table.hashes
        count = length // size if self._caching else 0
        for index in range(len(hashes), count):
            own = content(tokens, table.pictures, index * size, (index + 1) * size)
            hashes.append(block_hash(_hash_before(table, index), own))
        return hashes[:count]

    def _hold(self, block: int) -> None:
        self._holders[block] += 1
        self._idle.pop(block, None)

    def _release(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        if block in self._hash_of:
            self._idle[block] = None
        else:
            self._empty.append(block)

    def _take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self.touched < self.total and len(self._idle) <= self._idle_limit:
            block = self.touched
            self._holders.append(0)
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_hash[self._hash_of.pop(block)]
            self._partial_hits.discard(block)
        self._holders[block] = 1
        return block


def _hash_before(table: BlockTable, index: int) -> bytes:
    return table.hashes[index - 1] if index else table.namespace.root


def _reusable(table: BlockTable, tokens: Sequence[int]) -> int:
    """The last token is always computed, since its logits are needed."""
    return len(tokens) - 1 if table.reusable is None else table.reusable
