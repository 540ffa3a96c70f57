"""Starts the engine that a config describes: in this process, or over several."""

import contextlib
import errno
import threading
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from typedraft.decoding.errors import ModelError
from typedraft.draft_models.config import SpeculativeConfig
from typedraft.engine.config import EngineConfig
from typedraft.engine.handle import Engine
from typedraft.engine.process.replicas import Replica, connect_replicas
from typedraft.engine.process.workers import ALONE, Placement, WorkerSpec, start_worker
from typedraft.engine.runtime.build import build_engine
from typedraft.engine.runtime.loading import ModelLoader


def start_engine(config: EngineConfig, *, own_process: bool = False) -> Engine:
    """With `own_process`, even a single replica gets a process of its own.

    The work is done on a new thread. OpenMP keeps a pool for each thread that has used it, and
    after a fork, the thread that forked would wait for ever for its pool's lost threads.
    """
    started: Future[Engine] = Future()

    def start() -> None:
        try:
            started.set_result(_start(config, own_process))
        except BaseException as error:
            started.set_exception(_named(error, config))

    threading.Thread(target=start, name="typedraft-start", daemon=True).start()
    try:
        return started.result()
    except KeyboardInterrupt:
        started.add_done_callback(_close_unwanted)
        raise


def _named(error: BaseException, config: EngineConfig) -> BaseException:
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return ModelError(
            f"The memory ran out while {config.model!r} was loading. "
            'Use a smaller model, or on a CPU, quantization="int4".'
        )
    return error


def _close_unwanted(started: Future[Engine]) -> None:
    if started.exception() is None:
        started.result().loop.close()


def _start(config: EngineConfig, own_process: bool) -> Engine:
    if config.distributed_executor_backend == "ray":
        config = config.with_absolute_paths()
    count = config.data_parallel_size
    if count == 1 and not own_process:
        return _start_replica(config, ALONE)
    source = ModelLoader.of(config)  # refuses an unusable model before any process starts
    cards = config.ranks + config.disaggregated_prefill
    needs_gpu = config.may_use_cards and config.ranks == 1
    with contextlib.ExitStack() as on_failure:
        workers, starters = [], []
        for index in range(count):
            place = ALONE.split(index, count, cards)
            spec = WorkerSpec(
                Replica, (partial(_start_replica, config),), place, needs_gpu=needs_gpu
            )
            starters.append(partial(start_worker, config.distributed_executor_backend, spec))
            workers.append(starters[-1]())
            on_failure.callback(workers[-1].kill)
        chats = source.chats(lazy=own_process)
        loop, info = connect_replicas(workers, starters)
        on_failure.pop_all()
    return Engine(loop, *chats[None], info, chats)


def _start_replica(config: EngineConfig, place: Placement) -> Engine:
    if not config.disaggregated_prefill:
        return build_engine(config, place)
    from typedraft.engine.parallel.prefill import Prefiller, SplitLoop

    backend = config.distributed_executor_backend
    build = partial(
        build_engine, replace(config, speculative_config=SpeculativeConfig(method="none"))
    )
    with contextlib.ExitStack() as on_failure:
        spec = WorkerSpec(Prefiller, (build,), place.split(1, 2), needs_gpu=config.may_use_cards)
        on_failure.callback((worker := start_worker(backend, spec)).kill)
        engine = build_engine(config, place.split(0, 2))
        on_failure.callback(engine.loop.close)
        loop = SplitLoop(engine, worker, backend, config.block_size)
        on_failure.pop_all()
    return replace(engine, loop=loop)
