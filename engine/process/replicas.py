"""Whole engines in other processes, behind one loop: the server's core, and data parallelism."""

import contextlib
import logging
import os
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from typedraft.decoding.errors import EngineClosedError, ModelError, TypedraftError
from typedraft.engine.handle import Engine, EngineInfo, Sink, check_not_forked, notify
from typedraft.engine.limits import yield_to_the_kernels
from typedraft.engine.process.workers import Placement, Worker, check_same_model, gather, stop_all
from typedraft.engine.request import Request, Stats, Update
from typedraft.grammars.budget import AbandonedError

AFFINITY_STEP_TOKENS = 64
"""Prefixes are compared in steps of this many tokens."""
REMEMBERED_PREFIXES = 4096
REQUEST_COST_TOKENS = 256
"""What a running request is taken to cost a newcomer, in tokens of prompt."""
SILENCE_SECONDS = 10.0
"""A replica answers a poll every second."""
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 60.0
"""Before a lost replica is started again. The pause doubles while that fails."""
MAX_TRIES = 3
"""A request that has seen so many replicas die may be what kills them."""

_log = logging.getLogger(__name__)


class Replica:
    """The worker's side."""

    def __init__(self, place: Placement, build: Callable[[Placement], Engine]) -> None:
        self._engine = build(place)
        self._updates: queue.SimpleQueue[Update] = queue.SimpleQueue()
        loop = self._engine.loop
        self.abort, self.stats, self.close = loop.abort, loop.stats, loop.close

    def info(self) -> EngineInfo:
        return self._engine.info

    def submit(self, request: Request) -> None:
        yield_to_the_kernels()  # the grammar loads on this thread
        self._engine.loop.submit(request, self._updates.put)

    def poll(self) -> tuple[list[Update], bool]:
        """The updates, and whether the engine is stuck."""
        updates = []
        with contextlib.suppress(queue.Empty):
            updates.append(self._updates.get(timeout=1))
            while True:
                updates.append(self._updates.get_nowait())
        self._engine.loop.check_open()  # an engine that has lost a rank is as good as dead
        return updates, self._engine.loop.is_stuck()


@dataclass(eq=False)
class _ReplicaState:
    worker: Worker
    start: Callable[[], Worker]
    """Starts another in its place."""
    flights: dict[int, "_InFlight"] = field(default_factory=dict)
    prefixes: OrderedDict[bytes, None] = field(default_factory=OrderedDict)
    last_heard: float = field(default_factory=time.monotonic)
    is_stuck: bool = False


@dataclass
class _InFlight:
    request: Request
    sink: Sink
    started: float = field(default_factory=time.monotonic)
    submitted: Future[Any] = field(default_factory=Future)
    aborted: bool = False
    tries: int = 1
    shown: str = ""
    """The text that the sink has had."""
    shown_tokens: int = 0
    text: str = ""
    """The text of the present try, which starts again on another replica."""
    tokens: int = 0

    def pass_on(self, update: Update) -> bool:
        """Leaves out what an earlier try has shown. False if this one went another way."""
        self.text += update.delta
        self.tokens += len(update.logprobs)
        behind = self.shown.startswith(self.text) and not update.output
        if not (behind or self.text.startswith(self.shown)):
            return False
        if len(self.text) > len(self.shown) or update.output:
            already_shown = len(update.logprobs) - (self.tokens - self.shown_tokens)
            fresh = update.logprobs[max(0, already_shown) :]
            update = replace(update, delta=self.text[len(self.shown) :], logprobs=fresh)
            self.shown, self.shown_tokens = self.text, self.tokens
            notify(self.sink, update)
        return True

    def fail(self, error: TypedraftError) -> None:
        notify(self.sink, Update.failure(self.request.id, error))


class ReplicaLoop:
    def __init__(self, replicas: list[_ReplicaState], identity: str) -> None:
        self._workers = {replica.worker for replica in replicas}
        """With those that are still loading."""
        self._replicas, self._identity = replicas, identity
        self._lock, self._ended = threading.RLock(), threading.Event()
        self._failure, self._process = "", os.getpid()
        self._last_stats = self.stats()
        for replica in self._replicas:
            threading.Thread(target=self._keep_alive, args=[replica], daemon=True).start()

    def check_open(self) -> None:
        check_not_forked(self._process)
        if self._failure:
            raise EngineClosedError(self._failure)

    def is_stuck(self) -> bool:
        silent_since = time.monotonic() - SILENCE_SECONDS
        return any(each.is_stuck or each.last_heard < silent_since for each in list(self._replicas))

    def submit(self, request: Request, sink: Sink) -> None:
        with self._lock:
            self.check_open()
            self._dispatch(_InFlight(request, sink))

    def abort(self, request: int) -> None:
        with self._lock:
            for replica in self._replicas:
                if flight := replica.flights.get(request):
                    flight.aborted = True
                    if not flight.submitted.done():  # this stops its grammar from compiling
                        replica.worker.call("abort", request)
                    # That abort may overtake the request, and this one cannot.
                    flight.submitted.add_done_callback(partial(_abort, replica.worker, request))

    def stats(self) -> Stats:
        check_not_forked(self._process)
        each = []
        for future in [replica.worker.call("stats") for replica in list(self._replicas)]:
            with contextlib.suppress(TypedraftError):
                each.append(future.result())
        if each:
            self._last_stats = Stats.total(each)
        return self._last_stats

    def close(self) -> None:
        with self._lock:
            self._failure = self._failure or "This LLM is closed. Open a new one."
            replicas, self._replicas = self._replicas, []
            for replica in replicas:
                for flight in replica.flights.values():
                    flight.fail(EngineClosedError("The LLM was closed during the request."))
                replica.flights.clear()
            workers = [*self._workers]
            self._ended.set()
        stop_all(workers)

    def _dispatch(self, flight: _InFlight) -> None:
        """To the replica with the least to do first: its own requests, and the uncached prompt."""
        request = flight.request
        chain = [*request.prompt.block_hashes(AFFINITY_STEP_TOKENS)]

        def cost(replica: _ReplicaState) -> int:
            cached = sum(prefix in replica.prefixes for prefix in chain)
            return REQUEST_COST_TOKENS * len(replica.flights) - AFFINITY_STEP_TOKENS * cached

        replica = min(self._replicas, key=cost)
        for prefix in chain:
            replica.prefixes[prefix] = None
            replica.prefixes.move_to_end(prefix)
        while len(replica.prefixes) > REMEMBERED_PREFIXES:
            replica.prefixes.popitem(last=False)
        replica.flights[request.id] = flight
        flight.submitted = replica.worker.call("submit", request.aged(flight.started))
        flight.submitted.add_done_callback(partial(self._check_submitted, replica, request.id))

    def _check_submitted(self, replica: _ReplicaState, request: int, done: Future[Any]) -> None:
        error = done.exception()
        is_lost = isinstance(error, EngineClosedError) and not isinstance(error, AbandonedError)
        if isinstance(error, TypedraftError) and not is_lost:
            self._receive(replica, [Update.failure(request, error)])

    def _keep_alive(self, replica: _ReplicaState) -> None:
        self._listen(replica)
        pause = FIRST_PAUSE_SECONDS
        while not self._ended.wait(pause):
            if fresh := self._restarted(replica.start):
                self._listen(fresh)
            pause = FIRST_PAUSE_SECONDS if fresh else min(2 * pause, LONGEST_PAUSE_SECONDS)

    def _restarted(self, start: Callable[[], Worker]) -> _ReplicaState | None:
        worker = None
        try:
            with self._lock:
                self.check_open()
                self._workers.add(worker := start())
            check_same_model([self._identity, worker.call("info").result().identity])
            with self._lock:
                self.check_open()
                self._replicas.append(fresh := _ReplicaState(worker, start))
        except Exception as error:
            if not self._ended.is_set():
                _log.error("A replica could not be started again: %s", error)
            if worker:
                self._discard(worker)
            return None
        _log.info("A replica has been started again")
        return fresh

    def _discard(self, worker: Worker) -> None:
        stop_all([worker])
        with self._lock:
            self._workers.discard(worker)

    def _listen(self, replica: _ReplicaState) -> None:
        try:
            while not self._failure:
                updates, replica.is_stuck = replica.worker.call("poll").result()
                replica.last_heard = time.monotonic()
                self._receive(replica, updates)
        except TypedraftError as error:
            self._fail_over(replica, error)

    def _receive(self, replica: _ReplicaState, updates: list[Update]) -> None:
        with self._lock:
            for update in updates:
                if (flight := replica.flights.get(update.request)) is None:
                    continue
                if update.output:
                    del replica.flights[update.request]
                if update.output and update.output.error:
                    notify(flight.sink, replace(update, delta="") if flight.shown else update)
                elif not flight.pass_on(update):
                    replica.flights.pop(update.request, None)
                    replica.worker.call("abort", update.request)
                    flight.fail(ModelError("A replica died, and another wrote a different text."))

    def _fail_over(self, replica: _ReplicaState, cause: TypedraftError) -> None:
        """The same request gives the same tokens, so another replica can take over a stream."""
        with self._lock:
            if replica not in self._replicas:
                return
            _log.error("A replica is lost: %s", cause)
            self._replicas.remove(replica)
            if not self._replicas:
                self._failure = f"The engine has stopped. {cause}"
                self._ended.set()
            flights, replica.flights = replica.flights, {}
            for flight in flights.values():
                if self._failure or flight.aborted:
                    flight.fail(EngineClosedError(self._failure))
                elif flight.tries == MAX_TRIES:
                    flight.fail(ModelError(f"{MAX_TRIES} replicas died during this request."))
                else:
                    self._dispatch(replace(flight, text="", tokens=0, tries=flight.tries + 1))
        self._discard(replica.worker)


def _abort(worker: Worker, request: int, submitted: Future[Any]) -> None:
    worker.call("abort", request)


def connect_replicas(
    workers: list[Worker], starters: Sequence[Callable[[], Worker]]
) -> tuple[ReplicaLoop, EngineInfo]:
    each: list[EngineInfo] = gather([worker.call("info") for worker in workers])
    check_same_model(info.identity for info in each)
    together = each[0]._replace(
        kv_cache_tokens=min(info.kv_cache_tokens for info in each),
        max_num_seqs=sum(info.max_num_seqs for info in each),
    )
    return ReplicaLoop([*map(_ReplicaState, workers, starters)], together.identity), together
