"""Runs the spans of a step through a model."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from typedraft.decoding import bitmask
from typedraft.decoding.sampler import Logits
from typedraft.decoding.spans import Span, Verdict, verify
from typedraft.engine.kernels.interface import AnyKernels, Batch
from typedraft.engine.memory import untouched_zeros
from typedraft.engine.models.spec import ModelSpec


class Model(Protocol):
    @property
    def spec(self) -> ModelSpec:
        """Of the part that this process holds."""

    @property
    def kernels(self) -> AnyKernels: ...

    def forward(self, cache: torch.Tensor) -> Any: ...


def cache_shape(spec: ModelSpec, blocks: int, block_size: int) -> tuple[int, ...]:
    """Blocks come first, so that the memory in use is one run at the start."""
    return blocks, spec.layers, spec.kv_heads, 2, block_size * spec.head_dim


class LocalExecutor:
    """Holds a model and its KV cache in this process."""

    def __init__(self, model: Model, blocks: int, block_size: int, max_tokens: int):
        shape = cache_shape(model.spec, blocks, block_size)
        cache = self.cache = torch.from_numpy(untouched_zeros(shape, np.float32))
        self._block_size = block_size
        self.vocab_size = model.spec.vocab_size
        self._kernels = model.kernels
        self._forward = model.kernels.compile(lambda: model.forward(cache), max_tokens)

    def execute(self, spans: Sequence[Span]) -> list[Verdict]:
        rows = iter(self.logits(spans))
        return [verify(span, list(islice(rows, len(span.rows)))) for span in spans]

    def logits(self, spans: Sequence[Span]) -> list[Logits]:
        """One row for each of the spans' rows, valid until the next step."""
        batch, order = self._batch(spans)
        logits = self._forward(batch)
        return [logits[index] for index in np.argsort(order).tolist()]

    def run(self, spans: Sequence[Span]) -> None:
        """For a part of a model that has no output head."""
        self._forward(self._batch(spans)[0])

    def _batch(self, spans: Sequence[Span]) -> tuple[Batch, NDArray[np.intp]]:
        batch = flatten(spans, self._block_size)
        masks = np.array([row.mask for span in spans for row in span.rows], np.uint32)
        masks = masks.reshape(len(batch.logit_rows), bitmask.word_count(self.vocab_size))
        # With wide masks side by side, the output head multiplies them in one pass over each panel.
        order = np.argsort(-np.count_nonzero(masks, axis=1), kind="stable")
        return replace(batch, logit_rows=batch.logit_rows[order], masks=masks[order]), order

    def close(self) -> None:
        self._kernels.close()


def flatten(spans: Sequence[Span], block_size: int) -> Batch:
    """The batch, without its masks."""
    token_ids: list[int] = []
    positions: list[int] = []
    logit_rows: list[int] = []
    starts = [0]
    tables = np.zeros((len(spans), max(len(span.blocks) for span in spans)), np.int32)
    for span, table in zip(spans, tables, strict=True):
        logit_rows += [starts[-1] + row.position - 1 - span.start for row in span.rows]
        token_ids += span.tokens[span.start : span.end]
        positions += range(span.start, span.end)
        starts.append(len(token_ids))
        table[: len(span.blocks)] = span.blocks
    indices, offsets = np.divmod(positions, block_size)
    blocks = tables[np.repeat(np.arange(len(spans)), np.diff(starts)), indices]
    return Batch(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        slots=(blocks * block_size + offsets).astype(np.int32),
        query_starts=np.array(starts, np.int32),
        block_tables=tables,
        logit_rows=np.array(logit_rows, np.int32),
        masks=np.empty((0, 0), np.uint32),
    )
