"""Where the processes of one engine meet to set up torch.distributed."""

import contextlib
import socket
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from torch.distributed import FileStore, TCPStore  # type: ignore[attr-defined]

LOOPBACK = "127.0.0.1"
TIMEOUT = timedelta(minutes=30)


class Rendezvous(NamedTuple):
    """A private file on one machine, and a port on a cluster."""

    where: str
    port: int | None = None

    def store(self) -> Any:
        if self.port is None:
            return FileStore(self.where)
        return TCPStore(self.where, self.port, timeout=TIMEOUT)

    def interface(self) -> str:
        """The one through which this machine reaches the others."""
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((self.where, self.port) if self.port else (LOOPBACK, 1))  # sends nothing
            own = probe.getsockname()[0]
        interfaces = psutil.net_if_addrs().items()
        return next(name for name, ends in interfaces if any(end.address == own for end in ends))


@contextlib.contextmanager
def host_rendezvous(address: str = LOOPBACK) -> Iterator[Rendezvous]:
    if address == LOOPBACK:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            yield Rendezvous(str(Path(folder, "store")))
        return
    # The socket is bound here, since the store itself would listen on every interface.
    listener = socket.create_server((address, 0))
    port = listener.getsockname()[1]
    store = TCPStore(address, port, None, True, TIMEOUT, False, master_listen_fd=listener.detach())
    yield Rendezvous(address, store.port)
