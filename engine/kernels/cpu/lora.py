"""Lays adapters' factors out as csrc/lora.h reads them."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from typedraft.engine.kernels.cpu import abi
from typedraft.engine.kernels.cpu.abi import PANEL, Format
from typedraft.engine.kernels.stored import Array, LowRank

STRIP, RANK_TILE = 16, 4


class Factors(NamedTuple):
    """One adapter's, for one matrix. Layers that lie side by side each read only their own ranks,
    so each strip of columns has a range of them."""

    down: Array
    up: Array
    scales: Array
    """Of each rank. They keep 16-bit factors in the middle of their range."""
    first_ranks: Array
    offsets: Array

    @property
    def native(self) -> abi.LowRank:
        kind = Format[self.down.dtype.name.upper()]
        return abi.LowRank(kind, len(self.down), *(array.ctypes.data for array in self))


def lay_out(change: LowRank, *, exact: bool) -> Factors:
    used = np.flatnonzero(change.up.any(0) & change.down.any(1))
    down, up = change.down[used], change.up[:, used]
    down_peaks, up_peaks = np.abs(down).max(1, initial=0), np.abs(up).max(0, initial=0)
    spare_ranks, dtype = -len(used) % RANK_TILE, np.float32 if exact else np.float16
    down = np.pad(down / down_peaks[:, None], [(0, spare_ranks), (0, -down.shape[1] % STRIP)])
    up = np.pad(up / up_peaks, [(0, -len(up) % PANEL), (0, 0)])
    strips = up.reshape(len(up) // STRIP, STRIP, len(used)).swapaxes(1, 2)
    is_read = np.count_nonzero(strips, axis=2) > 0
    is_kept = np.logical_or.accumulate(is_read, 1)
    is_kept &= np.logical_or.accumulate(is_read[:, ::-1], 1)[:, ::-1]
    return Factors(
        down.astype(dtype),
        strips[is_kept].astype(dtype),
        np.pad(down_peaks * up_peaks, (0, spare_ranks)).astype(np.float32),
        (is_kept.argmax(1) if len(used) else np.zeros(len(strips))).astype(np.int32),
        np.cumsum([0, *is_kept.sum(1)], dtype=np.int32),
    )


def as_natives(each: Sequence[Factors]) -> ctypes.Array[abi.LowRank]:
    return (abi.LowRank * len(each))(*(factors.native for factors in each))
