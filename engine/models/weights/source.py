"""Where the decoder gets its weights. A source may be a file, or another source transformed."""

from typing import Protocol

from typedraft.engine.kernels.stored import Stored


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def tensor(self, name: str, *shape: int) -> Stored:
        """Mapped anew each time, so that it leaves memory once it is packed.

        Raises `ModelError` if it is missing or has another shape.
        """
