"""Tensor and pipeline parallelism: an executor whose model is split over worker processes."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import distributed

from typedraft.decoding.errors import ConfigError, EngineClosedError, TypedraftError
from typedraft.decoding.spans import Span, Verdict
from typedraft.engine.config import EngineConfig
from typedraft.engine.models.shard import Shard, check_split
from typedraft.engine.parallel.rendezvous import LOOPBACK, Rendezvous, host_rendezvous
from typedraft.engine.process.workers import (
    Placement,
    Worker,
    WorkerSpec,
    check_same_model,
    gather,
    start_worker,
)
from typedraft.engine.runtime.device import Allocation, open_executor
from typedraft.engine.runtime.loading import ModelLoader

MICROBATCH_TOKENS = 64
"""A smaller part of a step would not repay reading the weights once more."""


class RankExecutor:
    """Sends every step to every rank. The rank with the output head returns the verdicts."""

    def __init__(self, config: EngineConfig, source: ModelLoader, place: Placement) -> None:
        ranks, stages = config.tensor_parallel_size, config.pipeline_parallel_size
        if source.family is None:
            raise ConfigError("A model that runs on transformers' code cannot be split over ranks.")
        check_split(source.spec, ranks, stages)
        self._stages, self._head = stages, (stages - 1) * ranks
        self._workers: list[Worker] = []
        self._resources = contextlib.ExitStack()
        backend, gpu = config.distributed_executor_backend, config.may_use_cards
        try:
            for index in range(config.ranks):
                spec = WorkerSpec(
                    Rank, (config, index), place.split(index, config.ranks), True, gpu
                )
                self._workers.append(start_worker(backend, spec))
            identities, on_cards = zip(*self._all("find_model"), strict=True)
            check_same_model([source.identity, *identities])
            if len(set(on_cards)) > 1:
                raise ConfigError('Only some of the ranks have a usable GPU. Pass device="cpu".')
            address = LOOPBACK
            if backend == "ray":
                from typedraft.engine.process.on_ray import node_address

                address = node_address()
            self._all("load", self._resources.enter_context(host_rendezvous(address)))
        except BaseException:
            self.close()
            raise

    def allocate(self, draft_bytes: int, useful: Callable[[int], int]) -> Allocation:
        """A block's bytes are those on all ranks together."""
        blocks = useful(min(self._all("affordable_blocks", draft_bytes)))
        each: list[Allocation] = self._all("allocate", blocks)
        return each[0]._replace(block_bytes=sum(one.block_bytes for one in each))

    def execute(self, spans: list[Span], meanwhile: Callable[[], None]) -> list[Verdict]:
        """The parts go in order, so a span still finds the blocks that an earlier one computes."""
        spans = [_without_spent_pictures(span) if span.pictures else span for span in spans]
        calls = [
            worker.call("step", part) for part in self._parts(spans) for worker in self._workers
        ]
        meanwhile()
        try:
            answers = gather(calls)[self._head :: len(self._workers)]
        except TypedraftError as error:  # the others may be stuck in a collective for good
            self.close()
            raise EngineClosedError(
                f"A rank of the model is lost. Open a new LLM. {error}"
            ) from None
        return [verdict for verdicts in answers for verdict in verdicts]

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        self._resources.close()

    def _all(self, method: str, *arguments: Any) -> list[Any]:
        return gather([worker.call(method, *arguments) for worker in self._workers])

    def _parts(self, spans: list[Span]) -> Iterator[list[Span]]:
        """Microbatches, so that the stages of a pipeline work at the same time."""
        left = sum(span.size for span in spans)
        target, start, tokens = max(left / self._stages, MICROBATCH_TOKENS), 0, 0
        for index, span in enumerate(spans, 1):
            tokens += span.size
            if tokens >= target and left - tokens >= MICROBATCH_TOKENS / 2:
                yield spans[start:index]
                left, start, tokens = left - tokens, index, 0
        yield spans[start:]


class Rank:
    def __init__(self, place: Placement, config: EngineConfig, index: int) -> None:
        self._place, self._config, self._index = place, config, index

    def find_model(self) -> tuple[str, bool]:
        """Its identity and whether it has a card, before any rank waits for another."""
        self._source = ModelLoader.of(self._config)
        self._runtime = self._source.runtime(*self._place)
        return self._source.identity, self._runtime.on_card

    def load(self, rendezvous: Rendezvous) -> None:
        config, source, runtime = self._config, self._source, self._runtime
        # Left alone, both listen at whatever the host's name resolves to.
        interface = rendezvous.interface()
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
        if runtime.on_card:
            torch.cuda.set_device(runtime.device)
        distributed.init_process_group(
            "nccl" if runtime.on_card else "gloo",
            store=rendezvous.store(),
            rank=self._index,
            world_size=config.ranks,
        )
        self._shard = self._link()
        self._model = source.load(runtime, self._shard)

    def affordable_blocks(self, draft_bytes: int) -> int:
        """The draft model is in the calling process, and so beside the first rank."""
        beside = draft_bytes if self._index == 0 else 0
        return self._runtime.affordable_blocks(self._model, self._config, beside)

    def allocate(self, blocks: int) -> Allocation:
        size, budget = self._config.block_size, self._config.token_budget
        self._executor = open_executor(self._model, blocks, size, budget)
        return Allocation.of(self._model, blocks, size)

    def step(self, spans: list[Span]) -> list[Verdict]:
        if self._shard.has_head:
            return self._executor.execute(spans)
        self._executor.run(spans)
        return []

    def _link(self) -> Shard:
        ranks, stages = self._config.tensor_parallel_size, self._config.pipeline_parallel_size
        stage, rank = divmod(self._index, ranks)
        group = distributed.new_subgroups(ranks)[0] if ranks > 1 else None  # type: ignore[no-untyped-call]
        from_first = partial(distributed.broadcast, src=0, group=group) if group else None
        return Shard(
            rank,
            ranks,
            stage,
            stages,
            receive=partial(distributed.recv, src=self._index - ranks) if stage else from_first,
            all_reduce=partial(distributed.all_reduce, group=group) if group else None,
            send=partial(distributed.send, dst=self._index + ranks) if stage < stages - 1 else None,
        )


def _without_spent_pictures(span: Span) -> Span:
    """Of one that lies behind the span, only its place still matters."""
    light = (replace(x, data=b"") if x.tiles[-1].stop <= span.start else x for x in span.pictures)
    return replace(span, pictures=[*light])
