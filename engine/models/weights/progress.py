"""Shows a long load's progress, on a terminal."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from typedraft.engine.kernels.stored import Quantized, Stored
from typedraft.engine.models.weights.files import ModelFiles
from typedraft.engine.models.weights.source import Weights

QUIET_SECONDS = 2.0


@contextlib.contextmanager
def showing_progress(weights: Weights, files: ModelFiles) -> Iterator[Weights]:
    total = sum(path.stat().st_size for path in files.paths)
    style: dict[str, Any] = {"unit": "B", "unit_scale": True, "leave": False, "disable": None}
    with tqdm(total=total, desc="Preparing the weights", delay=QUIET_SECONDS, **style) as bar:
        yield _Counted(weights, bar)


@dataclass(frozen=True)
class _Counted:
    source: Weights
    bar: Any
    seen: set[str] = field(default_factory=set)

    def __contains__(self, name: str) -> bool:
        return name in self.source

    def tensor(self, name: str, *shape: int) -> Stored:
        found = self.source.tensor(name, *shape)
        if name not in self.seen:
            self.seen.add(name)
            self.bar.update((found.blocks if isinstance(found, Quantized) else found).nbytes)
        return found
