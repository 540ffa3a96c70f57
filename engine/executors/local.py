"""What the executors that run a model in this process have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from typedraft.decoding.sampler import Logits
from typedraft.decoding.spans import Span, Verdict
from typedraft.engine.executors.pictures import PictureInputs
from typedraft.engine.executors.states import StateSlots, slot_count
from typedraft.engine.kernels.interface import AnyKernels, Batch, Outputs, Pages
from typedraft.engine.models.spec import ModelSpec
from typedraft.engine.models.vision import Tower


class Model(Protocol):
    @property
    def spec(self) -> ModelSpec:
        """Of the part that this process holds."""

    @property
    def kernels(self) -> AnyKernels: ...

    @property
    def fits_a_graph(self) -> bool: ...

    @property
    def adapters(self) -> Sequence[str]:
        """The names of those that a span may ask for."""

    @property
    def open_tower(self) -> Callable[[], Tower] | None: ...

    def forward(self, cache: Pages, states: Pages) -> Outputs[Any]: ...


def nothing() -> None:
    pass


class LocalExecutor(ABC):
    """Holds a model and its KV cache in this process."""

    hidden_states: tuple[Any, ...] = ()
    """Of the last step, where the model's layers are tapped."""

    def __init__(self, model: Model, blocks: int, block_size: int) -> None:
        kernels, spec, slots = model.kernels, model.spec, slot_count(model.spec.state_width)
        self.block_size, self.vocab_size = block_size, spec.vocab_size
        # Blocks come first, so that the memory in use is one run at the start.
        self.cache = kernels.pages((blocks, block_size * spec.cache_width), kernels.cache_dtype)
        self.states = kernels.pages((slots, spec.state_width), "float32")
        self._adapters = model.adapters
        self._slots = StateSlots(slots)
        self._pictures = PictureInputs(spec, model.open_tower) if model.open_tower else None

    def prepare(self, spans: Sequence[Span]) -> Batch:
        """Readies the cache and the states for a step, and gives its batch, without the masks."""
        for span in spans:
            if span.copy_from is not None:
                self.cache[span.blocks[span.start // self.block_size]] = self.cache[span.copy_from]
        batch = flatten(spans, self.block_size, self._adapters)
        batch = self._pictures.added_to(batch, spans) if self._pictures else batch
        return replace(batch, scans=self._slots.plan(spans))

    @abstractmethod
    def execute(
        self, spans: Sequence[Span], meanwhile: Callable[[], None] = nothing
    ) -> list[Verdict]: ...

    @abstractmethod
    def logits(self, spans: Sequence[Span]) -> list[Logits]:
        """One row for each of the spans' rows, valid until the next step."""

    @abstractmethod
    def run(self, spans: Sequence[Span]) -> None:
        """For a part of a model that has no output head."""

    @abstractmethod
    def close(self) -> None: ...


def flatten(spans: Sequence[Span], block_size: int, adapters: Sequence[str] = ()) -> Batch:
    """The batch, without its masks and scans."""
    token_ids: list[int] = []
    positions: list[int] = []
    places: list[int] = []
    logit_rows: list[int] = []
    starts = [0]
    tables = np.zeros((len(spans), max(len(span.blocks) for span in spans)), np.int32)
    for span, table in zip(spans, tables, strict=True):
        logit_rows += [starts[-1] + row.position - 1 - span.start for row in span.rows]
        token_ids += span.tokens[span.start : span.end]
        positions += range(span.start, span.end)
        places += range(span.start, span.start + span.size)
        for leaf in span.leaves:
            logit_rows.append(len(token_ids))
            token_ids.append(leaf.token)
            positions.append(leaf.position)
        starts.append(len(token_ids))
        table[: len(span.blocks)] = span.blocks
    indices, offsets = np.divmod(places, block_size)
    owners = np.repeat(np.arange(len(spans)), np.diff(starts))
    blocks = tables[owners, indices]
    asked = [-1 if span.adapter is None else adapters.index(span.adapter) for span in spans]
    return Batch(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        slots=(blocks * block_size + offsets).astype(np.int32),
        query_starts=np.array(starts, np.int32),
        block_tables=tables,
        logit_rows=np.array(logit_rows, np.int32),
        masks=np.empty((0, 0), np.uint32),
        scans=np.empty(0, np.int32),
        adapters=np.array(asked, np.int32)[owners],
    )
