"""A step's inputs at fixed addresses and in a few sizes, as CUDA graphs need them."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from typedraft.engine.kernels.interface import Batch
from typedraft.engine.kernels.reference import Inputs

TILE = 16
"""The most tokens of one span that one attention program takes."""


class Shape(NamedTuple):
    tokens: int
    tiles: int


def shape_of(batch: Batch) -> Shape:
    return Shape(len(batch.token_ids), int((-(-np.diff(batch.query_starts) // TILE)).sum()))


class Staged:
    """A tensor on the device, and a pinned twin to fill on the host.

    A copy runs later than it is asked for, so the device must be waited for between two uses.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, *shape: int) -> None:
        with torch.inference_mode(False):  # or another thread could not write to them
            is_card = device.type == "cuda"
            self._host = torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=is_card)
            self.device = torch.zeros(shape, dtype=dtype, device=device)
        self.host = self._host.numpy()

    def send(self, rows: int) -> torch.Tensor:
        return self.device[:rows].copy_(self._host[:rows], non_blocking=True)


class StepBuffers:
    """All inputs lie in one buffer, with the block tables last, so a step is one short copy."""

    def __init__(self, device: torch.device, max_tokens: int, table_width: int) -> None:
        self._part = max_tokens + -max_tokens % 4  # keeps each part aligned to 16 bytes
        self._buffer = Staged(device, torch.int32, 9 * self._part + max_tokens * table_width)

    def load(self, batch: Batch, padded: Shape | None = None) -> Inputs:
        """Tokens and logit rows are each `padded` to its tokens, and tiles to its tiles.

        Padding writes no key, since its slot is -1, and is in no tile, so it reads none either.
        """
        part, host, width = self._part, self._buffer.host, batch.block_tables.shape[1]
        places = batch.positions[batch.query_starts[:-1]].tolist()
        tiles = [
            number
            for span, (start, end) in enumerate(pairwise(batch.query_starts.tolist()))
            for first in range(start, end, TILE)
            for number in (
                first,
                min(TILE, end - first),
                span * width,
                places[span] + first - start,
            )
        ]
        arrays = (batch.token_ids, batch.positions, batch.slots, batch.logit_rows, batch.adapters)
        host[: 9 * part] = 0
        host[2 * part : 3 * part] = -1
        for index, values in enumerate((*arrays, np.array(tiles, np.int32))):
            host[index * part :][: len(values)] = values
        host[9 * part :][: batch.block_tables.size] = batch.block_tables.ravel()
        self._buffer.send(9 * part + batch.block_tables.size)
        tokens, count = padded or shape_of(batch)
        inputs = self.views(tokens, tokens if padded else len(batch.logit_rows), count)
        if not len(batch.scans):
            return inputs
        starts = batch.query_starts
        layout = (starts[:-1], np.diff(starts), np.arange(len(batch.scans)) * width)
        scans = np.column_stack([batch.scans, *layout]).astype(np.int32)
        return inputs._replace(scans=torch.from_numpy(scans).to(self._buffer.device.device))

    def views(self, tokens: int, logit_rows: int, tiles: int) -> Inputs:
        part, device = self._part, self._buffer.device
        token_ids, positions, slots, rows, adapters = device[: 5 * part].view(5, part)
        return Inputs(
            token_ids[:tokens],
            positions[:tokens],
            slots[:tokens],
            rows[:logit_rows],
            adapters[:tokens],
            device[5 * part :][: 4 * tiles].view(tiles, 4),
            device[9 * part :],
        )
