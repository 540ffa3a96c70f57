"""What the families that see have in common: transformers' preprocessing, and a cache of it."""

import hashlib
import threading
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import transformers
from cachetools import LRUCache
from numpy.typing import NDArray

from typedraft.decoding.errors import ConfigError, ModelError
from typedraft.engine import images
from typedraft.engine.models.packer import WeightPacker
from typedraft.engine.models.vision import Tiles, Tower
from typedraft.engine.models.weights.checkpoint import Checkpoint

CACHED_BYTES = 128 << 20


class BaseVision(ABC):
    placeholder: str
    token: str
    first_weight: ClassVar[str]
    """The name of one of the tower's weights, after the prefix that all of them have."""
    prefixes: ClassVar[tuple[str, ...]]
    """Releases of transformers have differed in it."""

    def __init__(self, files: Checkpoint) -> None:
        images.pillow()
        self.config = files.model_config
        found = [prefix for prefix in self.prefixes if f"{prefix}.{self.first_weight}" in files]
        if not found:
            raise ModelError(f"{files.name!r} lacks the weights of its vision tower.")
        if not (options := files.image_processor_config()):
            raise ModelError(f"{files.name!r} has no preprocessor_config.json, as pictures need.")
        self.prefix = found[0]
        self.processor = getattr(transformers, self.processor_name()).from_dict(options)
        self._cache: LRUCache[bytes, Tiles] = LRUCache(CACHED_BYTES, lambda x: x.patches.nbytes)
        self._lock = threading.Lock()

    @abstractmethod
    def processor_name(self) -> str: ...

    @abstractmethod
    def cut(self, picture: Any) -> Tiles: ...

    @abstractmethod
    def tower(self, packer: WeightPacker) -> Tower: ...

    def tiles(self, picture: bytes) -> Tiles:
        digest = hashlib.sha256(picture).digest()
        with self._lock:
            if found := self._cache.get(digest):
                return found
        found = self.cut(images.decode(picture))
        with self._lock:
            self._cache[digest] = found
        return found

    def processed(self, picture: Any, **options: Any) -> Any:
        """The pixels stay bytes until the tower needs them, in a quarter of the memory."""
        try:
            return self.processor([picture], do_rescale=False, do_normalize=False, **options)
        except ValueError as error:
            raise ConfigError(f"The model cannot take a picture of this shape: {error}") from None

    def normalised(self, picture: bytes, tile: int) -> NDArray[np.float32]:
        """A row for each patch."""
        processor, patches = self.processor, self.tiles(picture).patches[tile]
        values: NDArray[np.float32] = patches.astype(np.float32)
        values *= processor.rescale_factor if processor.do_rescale else 1
        if processor.do_normalize:
            values -= np.array(processor.image_mean, np.float32).reshape(-1, 1)
            values /= np.array(processor.image_std, np.float32).reshape(-1, 1)
        return values.reshape(len(values), -1)


def as_patches(tiles: Any, size: int) -> NDArray[np.uint8]:
    """From square [tiles, colours, height, width]. An edge of less than a patch is lost."""
    pixels = np.asarray(tiles).astype(np.uint8)
    side = pixels.shape[-1] // size
    squares = pixels[..., : side * size, : side * size].reshape(-1, 3, side, size, side, size)
    return squares.transpose(0, 2, 4, 1, 3, 5).reshape(-1, side * side, 3, size * size)


def in_squares(rows: NDArray[np.float32], size: int) -> NDArray[np.float32]:
    """Gathers a square grid's neighbouring rows, as [squares, size * size, width]."""
    side = round(len(rows) ** 0.5) // size
    squares = rows.reshape(side, size, side, size, -1).swapaxes(1, 2)
    return squares.reshape(side * side, size * size, -1)
