"""An object in another process, whose methods are called from this one."""

import contextlib
import itertools
import logging
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol

from typedraft.decoding.errors import ConfigError, EngineClosedError, ModelError, TypedraftError
from typedraft.engine.limits import set_thread_count, thread_count, usable_cores

# A fresh interpreter, so that the user's script needs no main guard.
BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from typedraft.engine.process.workers import serve; serve(int(sys.argv[1]))"
)

_log = logging.getLogger(__name__)


class Placement(NamedTuple):
    """Where a process stands among those that share a machine's cores, memory and GPUs."""

    card: int = 0
    siblings: int = 1

    def split(self, index: int, parts: int, cards_each: int = 1) -> "Placement":
        return Placement(self.card + index * cards_each, self.siblings * parts)


ALONE = Placement()


class Worker(Protocol):
    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Fails with `EngineClosedError` if the process is gone."""

    def kill(self) -> None: ...


class WorkerSpec(NamedTuple):
    """What a worker runs: `factory(place, *arguments)`, built before its first call."""

    factory: Callable[..., object]
    arguments: tuple[Any, ...]
    place: Placement
    ordered: bool = False
    """Whether calls run one after another. Otherwise each has a thread."""
    needs_gpu: bool = False


def start_worker(backend: str, spec: WorkerSpec) -> Worker:
    if backend == "mp":
        return ProcessWorker(spec)
    from typedraft.engine.process.on_ray import RayWorker

    return RayWorker(spec)


def gather(futures: Sequence[Future[Any]]) -> list[Any]:
    """Raises as soon as any fails, since the others may be waiting for that one."""
    for future in wait(futures, return_when=FIRST_EXCEPTION).done:
        future.result()
    return [future.result() for future in futures]


def check_same_model(identities: Iterable[str]) -> None:
    if len(set(identities)) > 1:
        raise ModelError(
            "The model's files differ between the machines. Copy or download them anew."
        )


def stop_all(workers: Iterable[Worker], grace_seconds: float = 5.0) -> None:
    """Each may first stop workers of its own."""
    workers = list(workers)
    wait([worker.call("close") for worker in workers], grace_seconds)
    for worker in workers:
        worker.kill()


class Hosted:
    """The worker's side. An error in building the object is the answer to every call."""

    def __init__(self, spec: WorkerSpec, threads: int) -> None:
        self._object: object = None
        self._error: Exception | None = None
        try:
            set_thread_count(max(1, min(threads, thread_count())))
            self._object = spec.factory(spec.place, *spec.arguments)
        except Exception as error:
            self._error = error

    def call(self, method: str, *arguments: Any) -> tuple[Any, TypedraftError | None]:
        try:
            if self._error:
                raise self._error
            return getattr(self._object, method)(*arguments), None
        except TypedraftError as error:
            return None, error
        except BaseException as error:  # a native library may raise outside Exception
            _log.exception("A worker failed in %s", method)
            return None, ModelError(f"A worker process failed: {error!r}")


def settle(future: Future[Any], value: Any, error: BaseException | None) -> None:
    if error is None:
        future.set_result(value)
    else:
        future.set_exception(error)


class ProcessWorker:
    """A child process on a socket pair. It ends when that closes, so it never outlives this one."""

    def __init__(self, spec: WorkerSpec) -> None:
        try:
            opening = pickle.dumps(spec)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ConfigError(f"The options cannot be sent to another process: {error}.") from error
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", BOOT, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._pipe = Connection(ours.detach())
        self._calls: dict[int, Future[Any]] | None = {}
        self._numbers, self._lock = itertools.count(), threading.Lock()
        # Writes have a thread of their own, so that a worker that stalls blocks no caller.
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._outbox.put(opening)
        for work in (self._read, self._write):
            threading.Thread(target=work, daemon=True).start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        message = pickle.dumps((number := next(self._numbers), method, arguments))
        with self._lock:
            if self._calls is not None:
                self._calls[number] = future
                self._outbox.put(message)
                return future
        future.set_exception(self._gone())
        return future

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            for message in iter(self._outbox.get, None):
                self._pipe.send_bytes(message)

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while self._calls is not None:
                match self._pipe.recv():
                    case logging.LogRecord() as record:
                        if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                            logger.handle(record)
                    case number, value, error:
                        settle(self._calls.pop(number), value, error)
        self.kill()
        with self._lock:
            unanswered, self._calls = self._calls or {}, None
        self._outbox.put(None)
        for future in unanswered.values():
            future.set_exception(self._gone())

    def _gone(self) -> EngineClosedError:
        status = self._process.returncode
        return EngineClosedError(
            f"The engine's process {self._process.pid} died (status {status})."
        )


class _Forwarder(QueueHandler):
    def __init__(self, send: Callable[[object], None]) -> None:
        super().__init__(queue.SimpleQueue())
        self._send = send

    def enqueue(self, record: logging.LogRecord) -> None:
        self._send(record)


def serve(descriptor: int) -> None:
    """The main function of a `ProcessWorker`'s child."""
    # A terminal or a service manager signals the whole group, and the parent decides when to stop.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    os.set_inheritable(descriptor, False)
    pipe, lock = Connection(descriptor), threading.Lock()
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                inbox.put(pipe.recv_bytes())
        os._exit(0)

    def send(message: object) -> None:
        with lock, contextlib.suppress(OSError):
            pipe.send(message)

    def answer(number: int, method: str, arguments: tuple[Any, ...]) -> None:
        send((number, *hosted.call(method, *arguments)))

    # The parent's handlers decide what becomes of this process's log.
    logger = logging.getLogger("typedraft")
    logger.setLevel(logging.INFO)
    logger.addHandler(_Forwarder(send))
    threading.Thread(target=listen, daemon=True).start()
    spec: WorkerSpec = pickle.loads(inbox.get())
    hosted = Hosted(spec, usable_cores() // spec.place.siblings)
    while True:
        call = pickle.loads(inbox.get())
        if spec.ordered:
            answer(*call)
            continue
        try:
            threading.Thread(target=answer, args=call, daemon=True).start()
        except RuntimeError:  # a cap on memory or threads, under which calls wait their turn
            answer(*call)
