"""Runs the spans of a step on a CPU."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from typedraft.decoding import bitmask
from typedraft.decoding.sampler import Logits
from typedraft.decoding.spans import Span, Verdict, verify
from typedraft.engine.executors.local import LocalExecutor, Model, nothing
from typedraft.engine.kernels.interface import Batch, CpuKernels


class CpuExecutor(LocalExecutor):
    row_order: list[int]
    """Where each of the last step's rows stands among those that the model selected."""

    def __init__(self, model: Model, blocks: int, block_size: int, max_tokens: int) -> None:
        super().__init__(model, blocks, block_size)
        assert isinstance(model.kernels, CpuKernels)
        self._kernels, cache, states = model.kernels, self.cache, self.states
        self._forward = model.kernels.compile(lambda: model.forward(cache, states), max_tokens)

    def execute(
        self, spans: Sequence[Span], meanwhile: Callable[[], None] = nothing
    ) -> list[Verdict]:
        meanwhile()
        rows = iter(self.logits(spans))
        return [verify(span, list(islice(rows, len(span.all_rows)))) for span in spans]

    def logits(self, spans: Sequence[Span]) -> list[Logits]:
        batch, order = self._batch(spans)
        logits, self.hidden_states = self._forward(batch)
        self.row_order = np.argsort(order).tolist()
        return [logits[index] for index in self.row_order]

    def run(self, spans: Sequence[Span]) -> None:
        self._forward(self._batch(spans)[0])

    def close(self) -> None:
        self._kernels.close()

    def _batch(self, spans: Sequence[Span]) -> tuple[Batch, NDArray[np.intp]]:
        batch = self.prepare(spans)
        masks = np.array([row.mask for span in spans for row in span.all_rows], np.uint32)
        masks = masks.reshape(len(batch.logit_rows), bitmask.word_count(self.vocab_size))
        # With wide masks side by side, the output head multiplies them in one pass over each panel.
        order = np.argsort(-np.count_nonzero(masks, axis=1), kind="stable")
        return replace(batch, logit_rows=batch.logit_rows[order], masks=masks[order]), order
