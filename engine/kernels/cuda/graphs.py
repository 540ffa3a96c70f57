"""Records work as CUDA graphs. Under Triton's interpreter, a "graph" runs its code again."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


class Recorder:
    """Its graphs share their memory, so only one may run at a time.

    It has a stream of its own. torch's default one for captures is shared by the process: it stays
    on the first card, and one owner's end frees the cuBLAS workspace that others' graphs use.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle() if self._stream else None

    def record(self, work: Callable[[], T]) -> Callable[[], T]:
        if self._stream is None:
            return work
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()  # compiles the kernels and makes the workspace, which a capture cannot
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        options = {"pool": self._pool, "stream": self._stream}
        with torch.cuda.graph(graph, capture_error_mode="thread_local", **options):  # type: ignore[arg-type]
            result = work()

        def replay() -> T:
            graph.replay()
            return result

        return replay
