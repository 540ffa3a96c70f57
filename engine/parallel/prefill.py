"""Disaggregated prefill: another process computes each prompt, and this one only decodes."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from typedraft.decoding.errors import EngineClosedError, TypedraftError
from typedraft.decoding.params import SamplingParams
from typedraft.engine.core.loop import EngineLoop
from typedraft.engine.handle import Engine, Sink, notify
from typedraft.engine.parallel.rendezvous import host_rendezvous
from typedraft.engine.parallel.transfer import (
    Connector,
    GlooConnector,
    RayConnector,
    export_blocks,
    import_blocks,
)
from typedraft.engine.process.workers import Placement, Worker, stop_all
from typedraft.engine.request import Request, Stats, Update

PREFILL_TIMEOUT_SECONDS = 600.0
"""After this, a prompt is computed here after all."""

_log = logging.getLogger(__name__)


class Prefiller:
    """The worker's side."""

    def __init__(self, place: Placement, build: Callable[[Placement], Engine]) -> None:
        engine = build(place)
        assert isinstance(engine.loop, EngineLoop)
        self._loop, self._identity = engine.loop, engine.info.identity
        self._check = engine.check_prompt
        self.abort, self.close = self._loop.abort, self._loop.close

    def attach(self, connect: Callable[[], Connector]) -> None:
        self._connector = connect()

    def ready(self) -> None:
        """Answers once the model is loaded."""

    def prefill(self, request: Request) -> Any:
        self._check(len(request.prompt))
        ended: Future[Update] = Future()
        self._loop.submit(request, ended.set_result)
        ended.result()
        work = partial(export_blocks, self._identity, request.prompt)
        return self._connector.put(self._loop.between_steps(work))


class SplitLoop:
    """Received blocks go into the prefix cache, so the scheduler sees only a prefix hit. If they
    never arrive, it sees a miss, and the request is none the worse."""

    def __init__(self, engine: Engine, worker: Worker, backend: str, block_size: int) -> None:
        assert isinstance(engine.loop, EngineLoop)
        self._loop, self._identity = engine.loop, engine.info.identity
        self._worker, self._block_size = worker, block_size
        self.connector = _connect(worker, backend)
        self._threads = ThreadPoolExecutor(engine.info.max_num_seqs)
        self._waiting: dict[int, Sink] = {}
        self._lock = threading.RLock()
        self._counts: Counter[str] = Counter()

    def check_open(self) -> None:
        self._loop.check_open()

    def is_stuck(self) -> bool:
        return self._loop.is_stuck()

    def submit(self, request: Request, sink: Sink) -> None:
        if len(request.prompt) <= self._block_size:  # no full block to hand over
            self._loop.submit(request, sink)
            return
        with self._lock:
            self.check_open()
            self._waiting[request.id] = sink
            self._threads.submit(self._hand_over, request, time.monotonic())

    def abort(self, request: int) -> None:
        with self._lock:
            if sink := self._waiting.pop(request, None):
                self._worker.call("abort", request)
                notify(
                    sink, Update.failure(request, EngineClosedError("The request was ended early."))
                )
            self._loop.abort(request)

    def stats(self) -> Stats:
        stats = self._loop.stats()
        return replace(
            stats,
            waiting=stats.waiting + len(self._waiting),
            transferred_tokens=self._counts["tokens"],
            failed_transfers=self._counts["failures"],
        )

    def close(self) -> None:
        self._loop.close()
        for request in list(self._waiting):
            self.abort(request)
        stop_all([self._worker])
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _hand_over(self, request: Request, started: float) -> None:
        try:
            tokens = self._transfer(request.aged(started)) if request.id in self._waiting else 0
            failure = None
        except Exception as error:
            tokens, failure = 0, error
        with self._lock:
            if (sink := self._waiting.pop(request.id, None)) is None:
                return
            self._counts.update(tokens=tokens, failures=failure is not None)
            if failure and self._counts["failures"] == 1:
                _log.warning("A KV transfer failed, so the prompt is computed locally: %r", failure)
            try:
                self._loop.submit(request.aged(started), sink)
            except TypedraftError as error:
                notify(sink, Update.failure(request.id, error))

    def _transfer(self, request: Request) -> int:
        just_the_prompt = SamplingParams(max_tokens=1, priority=request.params.priority)
        call = self._worker.call("prefill", Request(request.id, request.prompt, just_the_prompt))
        try:
            ticket = call.result(
                max(
                    0, min(request.seconds_left or PREFILL_TIMEOUT_SECONDS, PREFILL_TIMEOUT_SECONDS)
                )
            )
        except TimeoutError:
            call.add_done_callback(self._discard)
            raise
        blocks = self.connector.take(ticket)
        work = partial(import_blocks, self._identity, request.prompt, blocks)
        return self._loop.between_steps(work)

    def _discard(self, call: Future[Any]) -> None:
        with contextlib.suppress(Exception):
            self._threads.submit(self.connector.take, call.result())


def _connect(worker: Worker, backend: str) -> Connector:
    if backend == "ray":
        worker.call("attach", RayConnector).result()
        return RayConnector()
    worker.call("ready").result()
    with host_rendezvous() as rendezvous:
        attached = worker.call("attach", partial(GlooConnector, rendezvous, sender=True))
        connector = GlooConnector(rendezvous, sender=False)
        attached.result()
    return connector
