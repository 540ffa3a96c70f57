"""KV blocks on their way from one engine's prefix cache to another's."""

import pickle
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, Protocol

import torch

from typedraft.decoding.errors import ModelError
from typedraft.engine.block_pool import BlockTable
from typedraft.engine.core import EngineCore
from typedraft.engine.executor import LocalExecutor
from typedraft.engine.scale.store import join_store

CHUNK = 4 << 20
"""The store refuses larger values."""


@dataclass(frozen=True)
class Blocks:
    """The leading full blocks of a prompt."""

    layout: str
    """The model, the kernels and the shape. Blocks mean nothing under another."""
    last_hash: bytes
    count: int
    data: bytes


class Connector(Protocol):
    """Carries blocks between two processes. Each has a copy, and only tickets pass otherwise."""

    def put(self, blocks: Blocks) -> Any:
        """Returns a ticket."""

    def take(self, ticket: Any) -> Blocks:
        """Works once for each ticket."""


class StoreConnector:
    """Through torch.distributed's TCP store."""

    def __init__(self, address: str, port: int) -> None:
        self._where = address, port

    def put(self, blocks: Blocks) -> list[str]:
        data, number = pickle.dumps(blocks), self._store.add("transfers", 1)
        chunks = {f"{number}/{at}": data[at : at + CHUNK] for at in range(0, len(data), CHUNK)}
        for key, chunk in chunks.items():
            self._store.set(key, chunk)
        return list(chunks)

    def take(self, ticket: list[str]) -> Blocks:
        try:
            blocks: Blocks = pickle.loads(b"".join(map(self._store.get, ticket)))
        finally:
            for key in ticket:
                self._store.delete_key(key)
        return blocks

    @cached_property
    def _store(self) -> Any:
        return join_store(*self._where, timedelta(seconds=30))


class RayConnector:
    """Through Ray's object store."""

    def put(self, blocks: Blocks) -> list[Any]:
        import ray

        return [ray.put(blocks)]  # in a list, Ray passes the reference on and not its value

    def take(self, ticket: list[Any]) -> Blocks:
        import ray

        blocks: Blocks = ray.get(ticket[0], timeout=30)
        return blocks


def export_blocks(identity: str, prompt: list[int], salt: str | None, core: EngineCore) -> Blocks:
    pool, table = core.scheduler.pool, BlockTable(salt)
    if not pool.admit(table, prompt) or not table.published:
        pool.shrink(table, 0)
        raise ModelError("The prompt's blocks have left the prefix cache.")
    count = table.published
    data = _cache(core)[table.blocks[:count]].cpu().view(torch.uint8).numpy().tobytes()
    pool.shrink(table, 0)
    return Blocks(_layout(identity, core), table.hashes[count - 1], count, data)


def import_blocks(
    identity: str, prompt: list[int], salt: str | None, blocks: Blocks, core: EngineCore
) -> int:
    """Leaves them in the prefix cache. Returns how many tokens were new to it."""
    pool, table, cache = core.scheduler.pool, BlockTable(salt), _cache(core)
    if blocks.layout != (layout := _layout(identity, core)):
        raise ModelError(f"The blocks are for {blocks.layout}, and this engine is {layout}.")
    if not pool.admit(table, prompt):
        raise ModelError("The KV cache has no room for the blocks.")
    try:
        if table.hashes[blocks.count - 1 : blocks.count] != [blocks.last_hash]:
            raise ModelError("The blocks are of another prompt.")
        values = torch.frombuffer(bytearray(blocks.data), dtype=cache.dtype)
        values = values.view(blocks.count, *cache.shape[1:])[table.published :]
        cache[table.blocks[table.published : blocks.count]] = values.to(cache.device)
        pool.publish(table, prompt, blocks.count * pool.block_size)
    finally:
        pool.shrink(table, 0)
    return len(values) * pool.block_size


def _cache(core: EngineCore) -> torch.Tensor:
    assert isinstance(core.executor, LocalExecutor)
    return core.executor.cache


def _layout(identity: str, core: EngineCore) -> str:
    cache = _cache(core)
    return f"{identity} on {core.kernels}, {cache.dtype} {tuple(cache.shape[1:])}"
