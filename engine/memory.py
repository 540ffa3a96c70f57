"""Memory straight from the operating system: resident only once used, and returned when dropped."""

import contextlib
import math
import mmap
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Scalar = TypeVar("Scalar", bound=np.generic)

HUGE_PAGE = 2 << 20


def untouched_zeros(
    shape: tuple[int, ...], dtype: type[Scalar] | np.dtype[Scalar]
) -> NDArray[Scalar]:
    """The array is followed by readable slack, since vector loads may run past its end."""
    count = math.prod(shape)
    size = count * np.dtype(dtype).itemsize
    pages = mmap.mmap(-1, size + HUGE_PAGE + mmap.PAGESIZE, access=mmap.ACCESS_COPY)
    if size >= 8 * HUGE_PAGE:
        with contextlib.suppress(AttributeError, OSError):  # not on every system
            pages.madvise(mmap.MADV_HUGEPAGE)
    offset = -np.frombuffer(pages, np.uint8).ctypes.data % HUGE_PAGE
    return np.frombuffer(pages, dtype, count, offset).reshape(shape)


class Arena:
    """Packs many arrays side by side, so that small ones share huge pages."""

    CHUNK = 128 * HUGE_PAGE

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        size += -size % 64
        if size > len(self._free):
            self._free = untouched_zeros((max(size, self.CHUNK),), np.uint8)
        taken, self._free = self._free[:size], self._free[size:]
        return taken
