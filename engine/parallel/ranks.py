"""Tensor and pipeline parallelism: an executor whose model is split over worker processes."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import distributed

from typedraft.decoding.errors import ConfigError, EngineClosedError, TypedraftError
from typedraft.decoding.spans import Span, Verdict
from typedraft.engine.config import EngineConfig
from typedraft.engine.loading import ModelSource, affordable_blocks, block_bytes, open_executor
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

MICROBATCH_TOKENS = 64
"""A smaller part of a step would not repay reading the weights once more."""


class RankExecutor:
    """Sends every step to every rank. The rank with the output head returns the verdicts."""

    def __init__(self, config: EngineConfig, source: ModelSource, place: Placement) -> None:
        ranks, stages = config.tensor_parallel_size, config.pipeline_parallel_size
        if source.family is None:
            raise ConfigError("A model that runs on transformers' code cannot be split over ranks.")
        check_split(source.spec, ranks, stages)
        self._stages, self._head = stages, (stages - 1) * ranks
        self._workers: list[Worker] = []
        self._resources = contextlib.ExitStack()
        backend, gpu = config.distributed_executor_backend, config.device != "cpu"
        try:
            for index in range(config.ranks):
                spec = WorkerSpec(
                    Rank, (config, index), place.split(index, config.ranks), True, gpu
                )
                self._workers.append(start_worker(backend, spec))
            identities, devices = zip(*self._all("find_model"), strict=True)
            check_same_model([source.identity, *identities])
            if len({device == "cpu" for device in devices}) > 1:
                raise ConfigError('Only some of the ranks have a usable GPU. Pass device="cpu".')
            address = LOOPBACK
            if backend == "ray":
                from typedraft.engine.process.on_ray import node_address

                address = node_address()
            self._all("load", self._resources.enter_context(host_rendezvous(address)))
        except BaseException:
            self.close()
            raise

    def allocate(self, draft_bytes: int, useful: Callable[[int], int]) -> tuple[int, int, str]:
        """The pool's blocks, the bytes of one over all ranks, and the name of the kernels."""
        blocks = useful(min(self._all("affordable_blocks", draft_bytes)))
        sizes, names = zip(*self._all("allocate", blocks), strict=True)
        return blocks, sum(sizes), names[0]

    def execute(self, spans: list[Span], meanwhile: Callable[[], None]) -> list[Verdict]:
        """The parts go in order, so a span still finds the blocks that an earlier one computes."""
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
        left = sum(span.end - span.start for span in spans)
        target, start, tokens = max(left / self._stages, MICROBATCH_TOKENS), 0, 0
        for index, span in enumerate(spans, 1):
            tokens += span.end - span.start
            if tokens >= target and left - tokens >= MICROBATCH_TOKENS / 2:
                yield spans[start:index]
                left, start, tokens = left - tokens, index, 0
        yield spans[start:]


class Rank:
    def __init__(self, place: Placement, config: EngineConfig, index: int) -> None:
        self._place, self._config, self._index = place, config, index

    def find_model(self) -> tuple[str, str]:
        """Its identity and its device, before any rank waits for another."""
        self._source = ModelSource.of(self._config)
        self._device = self._source.choose_device(self._config.device, self._place.card)
        return self._source.identity, self._device

    def load(self, rendezvous: Rendezvous) -> None:
        config, source, device = self._config, self._source, self._device
        # Left alone, both listen at whatever the host's name resolves to.
        interface = rendezvous.interface()
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
        if device != "cpu":
            torch.cuda.set_device(device)
        distributed.init_process_group(
            "gloo" if device == "cpu" else "nccl",
            store=rendezvous.store(),
            rank=self._index,
            world_size=config.ranks,
        )
        self._shard = self._link()
        self._model = source.load(device, self._place.siblings, self._shard)

    def affordable_blocks(self, draft_bytes: int) -> int:
        """The draft model is in the calling process, and so beside the first rank."""
        beside = draft_bytes if self._index == 0 else 0
        return affordable_blocks(self._model, beside, self._config, self._place.siblings)

    def allocate(self, blocks: int) -> tuple[int, str]:
        size, budget = self._config.block_size, self._config.token_budget
        self._executor = open_executor(self._model, blocks, size, budget)
        return block_bytes(self._model, size), self._model.kernels.name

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
