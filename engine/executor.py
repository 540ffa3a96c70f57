"""Runs the spans of a step through a model."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from typedraft.decoding import bitmask
from typedraft.decoding.sampler import Logits
from typedraft.decoding.spans import Span, Verdict, verify
from typedraft.engine.kernels.interface import Batch
from typedraft.engine.memory import untouched_zeros
from typedraft.engine.models.llama import Llama


class LocalExecutor:
    """Holds a model and its KV cache in this process."""

    def __init__(self, model: Llama[Any, Any], blocks: int, block_size: int, max_tokens: int):
        spec = model.spec
        # Blocks come first, so that the memory in use is one run at the start.
        shape = (blocks, spec.layers, spec.kv_heads, 2, block_size * spec.head_dim)
        cache = torch.from_numpy(untouched_zeros(shape, np.float32))
        self._block_size = block_size
        self.vocab_size = spec.vocab_size
        self._kernels = model.kernels
        self._forward = model.kernels.compile(lambda: model.forward(cache), max_tokens)

    def execute(self, spans: Sequence[Span]) -> list[Verdict]:
        rows = iter(self.logits(spans))
        return [verify(span, list(islice(rows, len(span.rows)))) for span in spans]

    def logits(self, spans: Sequence[Span]) -> list[Logits]:
        """One row for each of the spans' rows, valid until the next step."""
        batch, order = flatten(spans, self._block_size, self.vocab_size)
        logits = self._forward(batch)
        return [logits[index] for index in order]

    def close(self) -> None:
        self._kernels.close()


def flatten(spans: Sequence[Span], block_size: int, vocab_size: int) -> tuple[Batch, list[int]]:
    """The batch, and where each of the spans' rows is among its logit rows."""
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

    masks = np.array([row.mask for span in spans for row in span.rows], np.uint32)
    masks = masks.reshape(len(logit_rows), bitmask.word_count(vocab_size))
    # With wide masks side by side, the output head multiplies them in one pass over each panel.
    order = np.argsort(-np.count_nonzero(masks, axis=1), kind="stable")
    batch = Batch(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        slots=(blocks * block_size + offsets).astype(np.int32),
        query_starts=np.array(starts, np.int32),
        block_tables=tables,
        logit_rows=np.array(logit_rows, np.int32)[order],
        masks=masks[order],
    )
    return batch, np.argsort(order).tolist()
