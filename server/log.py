"""The server's log. Standard error may be a pipe that nobody reads, which must hold nothing up."""

import contextlib
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator

WAITING_LINES, FLUSH_SECONDS = 10_000, 1.0


class _Dropping(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: queue.Queue[str | None] = queue.Queue(WAITING_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        self.put(self.format(record) + "\n")

    def put(self, line: str | None) -> None:
        with contextlib.suppress(queue.Full):
            self.lines.put_nowait(line)

    def write_all(self) -> None:
        """Not through `sys.stderr`, whose lock Python would wait for as it exits."""
        with contextlib.suppress(OSError, ValueError):
            for line in iter(self.lines.get, None):
                os.write(sys.stderr.fileno(), line.encode(errors="backslashreplace"))


@contextlib.contextmanager
def logging_to_stderr(level: str) -> Iterator[None]:
    handler = _Dropping()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
    logging.getLogger("typedraft").setLevel(level.upper())
    (writer := threading.Thread(target=handler.write_all, daemon=True)).start()
    try:
        yield
    finally:
        handler.put(None)
        writer.join(FLUSH_SECONDS)
        logging.getLogger().removeHandler(handler)
