"""Adds to a step's batch what its pictures need: their rows, and their tokens' places."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from typedraft.decoding.prompt import Picture
from typedraft.decoding.spans import Span
from typedraft.engine.kernels.interface import Batch, Ints
from typedraft.engine.models.spec import ModelSpec
from typedraft.engine.models.vision import Tower

CACHED_BYTES = 256 << 20
"""Of tiles' rows. A picture that follows other text misses the prefix cache, but is found here."""


class PictureInputs:
    def __init__(self, spec: ModelSpec, open_tower: Callable[[], Tower]) -> None:
        self._spec, self._open_tower = spec, open_tower
        self._has_axes = any(each.rope and each.rope.axes for each in spec.attentions)
        # Of a model that is split over processes, only the first parts read the rows.
        self._reads_rows = spec.has_embedding or spec.layers[0].index + 1 < spec.picture_parts
        self._cache: LRUCache[tuple[int, int], NDArray[np.float32]] = LRUCache(
            CACHED_BYTES, lambda rows: rows.nbytes
        )

    def added_to(self, batch: Batch, spans: Sequence[Span]) -> Batch:
        if not any(span.pictures for span in spans):
            return batch
        indices, horizons = np.full_like(batch.positions, -1), batch.positions.copy()
        rows: list[NDArray[np.float32]] = []
        for span, first in zip(spans, batch.query_starts.tolist(), strict=False):
            for picture, number, tile in _tiles_in(span):
                start, end = max(tile.start, span.start), min(tile.stop, span.end)
                tokens = slice(first + start - span.start, first + end - span.start)
                horizons[tokens] = tile.stop - 1
                if self._reads_rows:
                    indices[tokens] = sum(map(len, rows)) + np.arange(end - start)
                    rows.append(self._rows(picture, number)[start - tile.start : end - tile.start])
        if rows:
            batch = replace(batch, picture_indices=indices, picture_rows=np.concatenate(rows))
        return replace(
            batch,
            horizons=horizons
            if self._spec.sees_ahead and (horizons > batch.positions).any()
            else None,
            rope_positions=_rope_positions(batch, spans) if self._has_axes else None,
        )

    @cached_property
    def _tower(self) -> Tower:
        return self._open_tower()

    def _rows(self, picture: Picture, tile: int) -> NDArray[np.float32]:
        if (rows := self._cache.get((picture.digest, tile))) is None:
            rows = self._cache[picture.digest, tile] = self._tower(picture.data, tile)
        return rows


def _tiles_in(span: Span) -> Iterator[tuple[Picture, int, range]]:
    for picture in span.pictures:
        for number, tile in enumerate(picture.tiles):
            if tile.start < span.end and span.start < tile.stop:
                yield picture, number, tile


def _rope_positions(batch: Batch, spans: Sequence[Span]) -> Ints:
    """A picture's tokens count on by their row and column, and text goes on after the larger."""
    places = np.repeat(batch.positions[:, None], 3, 1)
    for span, first in zip(spans, batch.query_starts.tolist(), strict=False):
        positions, own = (x[first : first + span.size] for x in (batch.positions, places))
        for picture in span.pictures:
            for tile in picture.tiles:
                inside = (positions >= tile.start) & (positions < tile.stop)
                offsets = positions[inside] - tile.start
                row, column = np.divmod(offsets, picture.columns)
                own[inside] += np.stack([0 * row, row, column], 1) - offsets[:, None]
                own[positions >= tile.stop] -= len(tile) - max(picture.rows, picture.columns)
    return places
