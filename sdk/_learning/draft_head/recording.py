"""Has the model answer prompts, and keeps its states for each token on disk."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from typedraft._files.replacing import replacing
from typedraft.decoding.spans import Span

LONGEST, KEPT_PROMPT_TOKENS = 1024, 384
"""Of a long exchange, the end of the prompt and the start of the answer are kept."""


class RecordedAnswer(NamedTuple):
    tokens: NDArray[np.int32]
    states: NDArray[np.uint16]
    """As bfloat16: [tokens, taps, hidden size]."""
    prompt_length: int


class StateRecorder:
    """`on_step` runs on the engine's thread, and `save` only while that is idle."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open: dict[int | None, tuple[list[int], int, dict[int, Any]]] = {}

    def on_step(self, spans: Sequence[Span], states: tuple[NDArray[np.float32], ...]) -> None:
        rows = iter(np.stack(states, axis=1).astype(ml_dtypes.bfloat16).view(np.uint16))
        for span in spans:
            length = span.sampler.prompt_length
            known = self._open.get(span.request, ([], 0, {}))[2]
            first = length - KEPT_PROMPT_TOKENS
            own = zip(range(span.start, span.start + span.size), rows, strict=False)
            # A guess that was wrong is overwritten by a later step.
            known |= {at: row.copy() for at, row in own if first <= at < max(first, 0) + LONGEST}
            if span.request is not None:
                self._open[span.request] = (
                    [*span.tokens[: min(span.committed, span.end)]],
                    length,
                    known,
                )

    def save(self) -> None:
        exchanges, self._open = self._open, {}
        for tokens, length, known in exchanges.values():
            positions = sorted(at for at in known if at < len(tokens))
            if len(positions) > 2:
                name = self._folder / f"{len(self.paths()):07}.npz"
                with replacing(name) as fresh, fresh.open("wb") as file:
                    np.savez(
                        file,
                        tokens=np.array(tokens, np.int32)[positions],
                        states=np.stack([known[at] for at in positions]),
                        prompt_length=length - positions[0],
                    )

    def paths(self) -> list[Path]:
        return sorted(self._folder.glob("[0-9]*.npz"))


def tokens_of(path: Path) -> NDArray[np.int32]:
    with np.load(path) as stored:
        tokens: NDArray[np.int32] = stored["tokens"]
        return tokens


def load(path: Path) -> RecordedAnswer:
    with np.load(path) as stored:
        return RecordedAnswer(stored["tokens"], stored["states"], int(stored["prompt_length"]))
