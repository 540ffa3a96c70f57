"""Single matrix products on the native kernels, for training, which runs no recorded model."""

import threading
import weakref

import numpy as np
from numpy.typing import NDArray

from typedraft.engine.kernels.cpu import abi
from typedraft.engine.kernels.cpu.packing import Packer, Panels
from typedraft.engine.kernels.interface import Precision

Floats = NDArray[np.float32]


class Products:
    """Each thread that multiplies gets `threads` of its own. Both sides of a matrix are whole
    panels."""

    def __init__(self, instruction_set: str, threads: int) -> None:
        self._library, self._threads, self._own = (
            abi.load(instruction_set),
            threads,
            threading.local(),
        )
        self._packer = Packer(instruction_set, self._library, self._context)

    @property
    def _context(self) -> int:
        if not hasattr(self._own, "context"):
            self._own.context = self._library.td_open(self._threads)
            weakref.finalize(self, self._library.td_close, self._own.context)
        context: int = self._own.context
        return context

    def pack(self, weights: Floats, precision: Precision) -> Panels:
        return self._packer.pack([weights], precision).parts[0]

    def multiply(self, x: Floats, matrix: Panels, out: Floats) -> None:
        """out = x @ weights.T, where both are contiguous."""
        assert x.shape == (len(out), matrix.inputs) and out.shape[1] == matrix.outputs
        op = abi.Op(kind=abi.Kind.LINEAR, matrix=matrix.matrix)
        op.input = abi.Rows(x.ctypes.data, matrix.inputs, matrix.inputs)
        op.output = abi.Rows(out.ctypes.data, matrix.outputs, matrix.outputs)
        self._library.td_run(self._context, op, 1, abi.Batch(tokens=len(x)))
