"""Documents are read in a process of their own, so that a crash or a hang costs only one of them.

Run as a module, this is that process. It answers each request with a `None` for each page that it
has finished, and then with its result or its error.
"""

import atexit
import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from typedraft._documents.composing import Composer, PageDrawer, as_cause
from typedraft._documents.document import Page
from typedraft._files import limits
from typedraft.decoding.errors import ConfigError

_lock = threading.Lock()
_processes: dict[int, psutil.Popen] = {}
"""By the id of their parent, since a forked child needs its own."""


def ask(path: Path, page: Page | None = None) -> Any:
    """The file's `Document`, or that page of it as a JPEG."""
    with _lock:
        if os.getpid() not in _processes or _processes[os.getpid()].poll() is not None:
            _processes[os.getpid()] = _start()
        process = _processes[os.getpid()]
        try:
            process.stdin.write(pickle.dumps((str(path), path.absolute(), page)))
            while (answer := _next_answer(process, path)) is None:
                pass
        except BaseException as error:
            _stop()
            if isinstance(error, EOFError | BrokenPipeError | pickle.UnpicklingError):
                raise ConfigError(f"{path} has crashed its reader.") from None
            raise
    if isinstance(answer, Exception):
        raise answer
    return answer


def _start() -> psutil.Popen:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return psutil.Popen([sys.executable, "-P", "-m", __name__], bufsize=0, env=environment, **pipes)


@atexit.register
def _stop() -> None:
    if process := _processes.pop(os.getpid(), None):
        with process, contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _next_answer(process: psutil.Popen, path: Path) -> Any:
    deadline = time.monotonic() + limits.PAGE_SECONDS
    while not select.select([process.stdout], [], [], 0.1)[0]:
        if time.monotonic() > deadline:
            raise ConfigError(f"{path} took over {limits.PAGE_SECONDS:g} seconds for one page.")
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.memory_info().rss > limits.READER_BYTES:
                raise ConfigError(
                    f"{path} takes over {limits.READER_BYTES // limits.MB:,} MB to read."
                )

    def exactly(size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (more := process.stdout.read(min(size - len(data), 1 << 20))):
                raise EOFError
            data += more
        return bytes(data)

    return pickle.loads(exactly(int.from_bytes(exactly(8))))


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library may print

    def send(answer: Any = None) -> None:
        data = pickle.dumps(answer)
        answers.write(len(data).to_bytes(8) + data)
        answers.flush()

    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        name, path, page = pickle.load(sys.stdin.buffer)
        try:
            read = PageDrawer(page).jpeg if page else Composer(send).document
            send(read(name, path.read_bytes()))
        except limits.MissingExtraError as error:
            send(limits.MissingExtraError(f"{name} cannot be read. {error}"))
        except Exception as error:
            send(ConfigError(f"{name} {as_cause(error)}."))


if __name__ == "__main__":
    _serve()
