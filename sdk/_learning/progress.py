"""Keeps a training run's state on disk, so that an interrupted one can go on."""

import contextlib
import io
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch

from typedraft._files.replacing import replacing

VERSION, SAVE_SECONDS = 1, 30.0


class Progress:
    """`state` is the loop's own. It and the weights are restored if `job` is the one that saved."""

    def __init__(
        self,
        path: Path,
        job: str,
        weights: Sequence[torch.Tensor],
        optimizer: torch.optim.Optimizer,
        state: dict[str, Any],
    ) -> None:
        self._path, self._weights, self._optimizer, self._state = path, weights, optimizer, state
        self._header = {"version": VERSION, "job": job}
        self._saved, self._is_whole = time.monotonic(), True
        stored = torch.load(path, map_location="cpu", weights_only=True) if path.exists() else {}
        if stored.get("header") == self._header:
            logging.getLogger(__name__).info("Going on from %s.", path)
            with torch.no_grad():
                for weight, value in zip(weights, stored["weights"], strict=True):
                    weight.copy_(value)
            optimizer.load_state_dict(stored["optimizer"])
            state |= stored["state"]

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """What is interrupted in here is half changed, and must not be saved."""
        self._is_whole = False
        yield
        self._is_whole = True
        if time.monotonic() - self._saved > SAVE_SECONDS:
            self._save()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._is_whole and not (kind and issubclass(kind, Exception)):
            self._save()

    def _save(self) -> None:
        weights = [weight.detach() for weight in self._weights]
        content = {"header": self._header, "weights": weights, "state": self._state}
        # torch's own error for a failed write names neither the cause nor the file.
        torch.save(content | {"optimizer": self._optimizer.state_dict()}, data := io.BytesIO())
        with replacing(self._path) as fresh:
            fresh.write_bytes(data.getbuffer())
        self._saved = time.monotonic()
