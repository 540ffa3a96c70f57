"""Workers as Ray actors, and the local Ray that is started if none is running."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any
from unittest import mock

from typedraft.decoding.errors import ConfigError, EngineClosedError
from typedraft.engine.limits import set_thread_count, usable_cores
from typedraft.engine.process.workers import Hosted, Placement, WorkerSpec, settle

try:
    import ray
except ImportError as error:
    raise ConfigError("Ray is not installed. Install typedraft with its `ray` extra.") from error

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


class RayWorker:
    def __init__(self, spec: WorkerSpec) -> None:
        self._session = contextlib.ExitStack()
        self._session.enter_context(using_ray())
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = spec.needs_gpu and any(node.get("GPU") for node in nodes)
        # Ray shows an actor only its own GPU, and spreads the actors over the nodes.
        place = Placement(0, -(-spec.place.siblings // len(nodes)))
        threads = max(1, int(max(node.get("CPU", 1) for node in nodes)) // place.siblings)
        self._actor: Any = (
            ray.remote(_Actor)
            .options(
                num_cpus=0,
                num_gpus=int(gpus),
                max_concurrency=1 if spec.ordered else 256,
                scheduling_strategy="SPREAD",
            )
            .remote(spec._replace(place=place), threads)
        )

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def forward(done: Future[Any]) -> None:
            if error := done.exception():
                settle(future, None, EngineClosedError(f"A Ray actor of the engine died: {error}"))
            else:
                settle(future, *done.result())

        if (actor := self._actor) and ray.is_initialized():  # or the call would start a new Ray
            actor.call.remote(method, *arguments).future().add_done_callback(forward)
        else:
            settle(future, None, EngineClosedError("A Ray actor of the engine was stopped."))
        return future

    def kill(self) -> None:
        actor, self._actor = self._actor, None
        if actor and ray.is_initialized():
            ray.kill(actor)
        self._session.close()


class _Actor(Hosted):
    def __init__(self, spec: WorkerSpec, threads: int) -> None:
        set_thread_count(threads)  # Ray limits an actor to one by default
        super().__init__(spec, threads)
