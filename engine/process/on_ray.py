"""Workers as Ray actors, and the local Ray that is started if none is running."""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any
from unittest import mock

from typedraft.decoding.errors import ConfigError, EngineClosedError, ModelError, TypedraftError
from typedraft.engine.limits import set_thread_count, usable_cores
from typedraft.engine.process.workers import Hosted, Placement, WorkerSpec, settle

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as error:
    raise ConfigError("Ray is not installed. Install typedraft with its `ray` extra.") from error

PULSE_SECONDS, SILENCE_SECONDS = 1.0, 15.0
"""Ray itself can take minutes to notice a machine that has been cut off."""
SHUNNED_SECONDS = 120.0
"""For so long after that, no worker is started there."""

_fell_silent: dict[str, float] = {}
_lock = threading.Lock()
_users = 0
"""Of the Ray that this module started. With the last of them, it stops."""


@contextlib.contextmanager
def using_ray() -> Iterator[None]:
    """Joins the Ray that is running or that RAY_ADDRESS names, or starts a private one."""
    global _users
    with _lock:
        ours = _users > 0 or not ray.is_initialized()
        if ours and not _users:
            if os.environ.get("RAY_ADDRESS"):
                with mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"):
                    ray.init()
            else:
                _start_private()
        _users += ours
    try:
        yield
    finally:
        with _lock:
            _users -= ours
            if ours and not _users:
                ray.shutdown()


def _start_private() -> None:
    """On loopback only, and with no contact to anything outside."""
    environment = {
        "RAY_USAGE_STATS_ENABLED": "0",
        # Ray would otherwise find its address by routing to a public DNS server, and bind to that.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "PYTHONPATH": os.pathsep.join(str(path) for path in sys.path if path),
    }
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage reports off, that server asks cloud metadata services.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(
            "local",
            num_cpus=usable_cores(),
            resources={"TPU": 0},  # or Ray asks a metadata service for their type
            object_store_memory=1 << 30,
            include_dashboard=False,
            logging_level="WARNING",
        )


def node_address() -> str:
    return str(ray.util.get_node_ip_address())


def _usable_nodes() -> list[dict[str, Any]]:
    """This process's own comes first."""
    own, recently = ray.get_runtime_context().get_node_id(), time.monotonic() - SHUNNED_SECONDS
    alive = [node for node in ray.nodes() if node["Alive"]]
    working = [node for node in alive if node["Resources"].keys() & {"CPU", "GPU"}]
    heard = [node for node in working if _fell_silent.get(node["NodeID"], recently) <= recently]
    return sorted(heard or alive, key=lambda node: (node["NodeID"] != own, node["NodeID"]))


class RayWorker:
    def __init__(self, spec: WorkerSpec) -> None:
        self._session = contextlib.ExitStack()
        self._session.enter_context(using_ray())
        nodes = _usable_nodes()
        cards = [node for node in nodes for _ in range(int(node["Resources"].get("GPU", 0)))]
        gpus, (index, count) = spec.needs_gpu and bool(cards), spec.place
        # Unless it must not, Ray puts an actor that reserves nothing on any node at random.
        node = (
            cards[index % len(cards)] if gpus else nodes[index * len(nodes) // count % len(nodes)]
        )
        self._node: str = node["NodeID"]
        place = Placement(0, -(-count // len(nodes)))  # Ray shows an actor only its own GPU
        threads = max(1, int(node["Resources"].get("CPU", 1)) // place.siblings)
        self._actor: Any = (
            ray.remote(concurrency_groups={"pulse": 1})(_Actor)
            .options(
                num_cpus=0,
                num_gpus=int(gpus),
                max_concurrency=1 if spec.ordered else 256,
                scheduling_strategy=NodeAffinitySchedulingStrategy(
                    self._node, soft=gpus, _spill_on_unavailable=gpus
                ),
            )
            .remote(spec._replace(place=place), threads)
        )
        self._calls: set[Future[Any]] = set()
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._cause = "A Ray actor of the engine was stopped."
        threading.Thread(target=self._watch, args=[self._actor], daemon=True).start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def forward(done: Future[Any]) -> None:
            if error := done.exception():
                self._answer(
                    future, None, EngineClosedError(f"A Ray actor of the engine died: {error}")
                )
            else:
                self._answer(future, *done.result())

        with self._lock:
            self._calls.add(future)
        if (actor := self._actor) and ray.is_initialized():  # or the call would start a new Ray
            actor.call.remote(method, *arguments).future().add_done_callback(forward)
        else:
            self._answer(future, None, EngineClosedError(self._cause))
        return future

    def kill(self) -> None:
        self._stop()
        self._session.close()

    def _stop(self) -> None:
        self._stopped.set()
        with self._lock:
            actor, self._actor, calls = self._actor, None, [*self._calls]
        for future in calls:
            self._answer(future, None, EngineClosedError(self._cause))
        if actor and ray.is_initialized():
            ray.kill(actor)

    def _answer(self, future: Future[Any], value: Any, error: BaseException | None) -> None:
        with self._lock:
            is_first = future in self._calls
            self._calls.discard(future)
        if is_first:
            settle(future, value, error)

    def _watch(self, actor: Any) -> None:
        """An actor that has died fails its calls itself. One that is starting may take any time."""
        patience = None
        while ray.is_initialized() and not self._stopped.is_set():
            pulse = actor.pulse.options(concurrency_group="pulse").remote().future()
            if not wait([pulse], patience).done:
                self._cause = (
                    f"A Ray actor of the engine was silent for {SILENCE_SECONDS:g} seconds."
                )
                _fell_silent[self._node] = time.monotonic()
                self._stop()
            elif not pulse.exception():
                patience = SILENCE_SECONDS
                self._stopped.wait(PULSE_SECONDS)
            else:
                return


class _Actor:
    """The object is built at the first call, so that the pulse goes on while a model loads."""

    def __init__(self, spec: WorkerSpec, threads: int) -> None:
        set_thread_count(threads)  # Ray limits an actor to one by default
        self._hosted, self._lock = functools.cache(lambda: Hosted(spec, threads)), threading.Lock()

    def call(self, method: str, *arguments: Any) -> tuple[Any, TypedraftError | None]:
        with self._lock:
            hosted = self._hosted()
        value, error = hosted.call(method, *arguments)
        if isinstance(error, ModelError):  # a path may be good on one machine alone
            error = ModelError(f"On the Ray node {node_address()}: {error}")
        return value, error

    def pulse(self) -> None:
        pass
