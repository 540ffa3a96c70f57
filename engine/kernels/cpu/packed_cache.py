"""Keeps a model's packed weights on disk, so that a later start only reads them."""

from collections.abc import Callable, Iterable
from pathlib import Path

from typedraft.engine.disk_cache import CacheEntry
from typedraft.engine.kernels.cpu import abi
from typedraft.engine.kernels.cpu.packing import Packed, Panels


class PackedCache:
    def __init__(
        self, sources: Iterable[Path], instruction_set: str, options: str, *, shared: bool
    ) -> None:
        variant = f"weights {instruction_set} {options}"
        self._entry = CacheEntry(sources, variant, abi.build_digest(instruction_set))
        self._used: dict[str, Packed] = {}
        self._stored: dict[str, Packed] = {}
        index, arrays = self._entry.read(shared=shared) or ({}, [])
        memories = iter(arrays)
        for name, (width, shapes) in index.items():
            parts = (
                Panels(kind, outputs, inputs, next(memories)) for kind, outputs, inputs in shapes
            )
            self._stored[name] = Packed(tuple(parts), width)

    def fetch(self, name: str, make: Callable[[], Packed]) -> Packed:
        self._used[name] = self._stored.get(name) or make()
        return self._used[name]

    def save(self) -> None:
        if self._used.keys() - self._stored.keys():
            used = self._used.items()
            index = {name: (each.width, [part[:3] for part in each.parts]) for name, each in used}
            self._entry.write(index, [part.memory for _, each in used for part in each.parts])
