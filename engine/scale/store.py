"""torch.distributed's key-value store, where the processes of one engine meet."""

import socket
from datetime import timedelta

from torch.distributed import TCPStore  # type: ignore[attr-defined]

LOOPBACK = "127.0.0.1"
PATIENCE = timedelta(minutes=30)


def own_address(backend: str) -> str:
    """With Ray, this must be asked while a worker is running."""
    if backend == "mp":
        return LOOPBACK
    from typedraft.engine.scale.on_ray import node_address

    return node_address()


def host_store(address: str) -> TCPStore:
    """The socket is bound here, since the store itself would listen on every interface."""
    listener = socket.create_server((address, 0))
    port = listener.getsockname()[1]
    return TCPStore(address, port, None, True, PATIENCE, False, master_listen_fd=listener.detach())


def join_store(address: str, port: int, timeout: timedelta = PATIENCE) -> TCPStore:
    return TCPStore(address, port, timeout=timeout)
