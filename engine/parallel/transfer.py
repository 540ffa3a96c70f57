"""KV blocks on their way from one engine's prefix cache to another's."""

import itertools
import threading
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Protocol

import torch

from typedraft.decoding.errors import ModelError
from typedraft.decoding.prompt import Prompt
from typedraft.engine.core.block_pool import BlockTable
from typedraft.engine.core.step import EngineCore
from typedraft.engine.executors.local import LocalExecutor
from typedraft.engine.kernels.reference import as_tensor
from typedraft.engine.parallel.rendezvous import LOOPBACK, TIMEOUT, Rendezvous


@dataclass(frozen=True)
class Blocks:
    """The leading full blocks of a prompt."""

    layout: str
    """The model, the kernels and the shape. Blocks mean nothing under another."""
    last_hash: bytes
    count: int
    data: torch.Tensor
    """As bytes."""


class Connector(Protocol):
    """Carries blocks between two processes. Each has an end, and only tickets pass otherwise."""

    def put(self, blocks: Blocks) -> Any:
        """Returns a ticket."""

    def take(self, ticket: Any) -> Blocks:
        """Works once for each ticket."""


class GlooConnector:
    """Through torch.distributed, on one machine. Both ends must be made at the same time."""

    def __init__(self, rendezvous: Rendezvous, *, sender: bool) -> None:
        gloo: Any = torch.distributed.ProcessGroupGloo
        # Only private options name the interface, so pyproject.toml caps torch's version.
        options = gloo._Options()  # noqa: SLF001
        options._devices = [gloo.create_device(hostname=LOOPBACK)]  # noqa: SLF001
        options._timeout = TIMEOUT  # noqa: SLF001
        # A group of its own leaves torch.distributed's default group to the user's program.
        self._group = gloo(rendezvous.store(), int(sender), 2, options)
        self._tags = itertools.count()

    def put(self, blocks: Blocks) -> tuple[Blocks, int, int]:
        tag = next(self._tags) % 2**31
        sending = self._group.send([blocks.data], 0, tag)
        threading.Thread(
            target=sending.wait, daemon=True
        ).start()  # keeps the data until it is sent
        return replace(blocks, data=torch.empty(0)), len(blocks.data), tag

    def take(self, ticket: tuple[Blocks, int, int]) -> Blocks:
        blocks, size, tag = ticket
        data = torch.empty(size, dtype=torch.uint8)
        self._group.recv([data], 1, tag).wait(timedelta(seconds=60))
        return replace(blocks, data=data)


class RayConnector:
    """Through Ray's object store."""

    def put(self, blocks: Blocks) -> list[Any]:
        import ray

        return [ray.put(blocks)]  # in a list, Ray passes the reference on and not its value

    def take(self, ticket: list[Any]) -> Blocks:
        import ray

        if not ray.is_initialized():  # `get` would start a new Ray
            raise ModelError("Ray has stopped.")
        blocks: Blocks = ray.get(ticket[0], timeout=30)
        return blocks


def export_blocks(identity: str, prompt: Prompt, core: EngineCore) -> Blocks:
    pool, table = core.scheduler.pool, BlockTable.of(prompt)
    if not pool.admit(table, prompt.tokens) or not table.published:
        pool.shrink(table, 0)
        raise ModelError("The prompt's blocks have left the prefix cache.")
    count = table.published
    data = _cache(core)[table.blocks[:count]].cpu().view(torch.uint8).flatten()
    pool.shrink(table, 0)
    return Blocks(_layout(identity, core), table.hashes[count - 1], count, data)


def import_blocks(identity: str, prompt: Prompt, blocks: Blocks, core: EngineCore) -> int:
    """Leaves them in the prefix cache. Returns how many tokens were new to it."""
    pool, table, cache = core.scheduler.pool, BlockTable.of(prompt), _cache(core)
    if blocks.layout != (layout := _layout(identity, core)):
        raise ModelError(f"The blocks are for {blocks.layout}, and this engine is {layout}.")
    if not pool.admit(table, prompt.tokens):
        raise ModelError("The KV cache has no room for the blocks.")
    try:
        if table.hashes[blocks.count - 1 : blocks.count] != [blocks.last_hash]:
            raise ModelError("The blocks are of another prompt.")
        values = blocks.data.view(cache.dtype)
        values = values.view(blocks.count, *cache.shape[1:])[table.published :]
        cache[table.blocks[table.published : blocks.count]] = values.to(cache.device)
        pool.publish(table, prompt.tokens, blocks.count * pool.block_size)
    finally:
        pool.shrink(table, 0)
    return len(values) * pool.block_size


def _cache(core: EngineCore) -> torch.Tensor:
    assert isinstance(core.executor, LocalExecutor)
    cache = core.executor.cache
    return cache if isinstance(cache, torch.Tensor) else as_tensor(cache)


def _layout(identity: str, core: EngineCore) -> str:
    cache = _cache(core)
    return f"{identity} on {core.kernels}, {cache.dtype} {tuple(cache.shape[1:])}"
