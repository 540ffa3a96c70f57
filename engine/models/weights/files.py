"""What a model's files provide, whatever their format."""

import hashlib
import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from typedraft.decoding.errors import ModelError
from typedraft.engine.kernels.stored import LowRank, Stored


@dataclass(frozen=True)
class TokenizerFiles:
    description: str
    """In the `tokenizers` library's format."""
    templates: dict[str, str]
    """Chat templates by name: "default", and for some models "tool_use"."""
    named_tokens: dict[str, str]
    """Such as `bos_token`, which templates use."""
    end_ids: list[int]
    chat_start: int | None = None
    """The token that a chat must begin with, even if its template does not write it."""


class ModelFiles(ABC):
    """A source of weights under transformers' names, with the model's config and tokenizer."""

    name: str
    config: dict[str, Any]
    is_quantized = False

    @property
    @abstractmethod
    def model_config(self) -> Any:
        """The config as transformers reads it."""

    @property
    @abstractmethod
    def paths(self) -> list[Path]:
        """Of the weights, which are fetched only now, so that an unusable model fails before."""

    @abstractmethod
    def tokenizer_files(self) -> TokenizerFiles: ...

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def tensor(self, name: str, *shape: int) -> Stored: ...

    @property
    def dtype(self) -> str:
        configs = (self.config, self.config.get("text_config") or {})
        declared = (config.get(key) for config in configs for key in ("dtype", "torch_dtype"))
        return next((name for name in declared if name in ("bfloat16", "float16")), "float32")

    @property
    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    @property
    def kept_bytes(self) -> int:
        """What the weights take on the native kernels, unless they are quantized while loading."""
        return self.size_bytes

    def in_own_order(self, name: str, matrix: LowRank) -> LowRank:
        """From transformers' order of a weight's rows and columns to the one that `tensor` has."""
        return matrix

    @cached_property
    def fingerprint(self) -> str:
        """Of the configuration and of samples of the weights, so that a folder may be moved."""
        digest = hashlib.sha256(json.dumps(self.config, sort_keys=True).encode())
        for path in self.paths:
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(size // 256, 4096)):
                    digest.update(os.pread(file.fileno(), 4096, offset))
        return digest.hexdigest()[:16]

    def check_shape(self, name: str, found: Sequence[int], wanted: Sequence[int]) -> None:
        """All dimensions before the last may be taken as one, and those of size 1 left out. A
        vector may have any shape."""

        def as_matrix(shape: Sequence[int]) -> tuple[int, int]:
            *rows, inputs = [size for size in shape if size != 1] or [1]
            return math.prod(rows), inputs

        is_flattened = len(wanted) == 1 and math.prod(found) == wanted[0]
        if as_matrix(found) != as_matrix(wanted) and not is_flattened:
            raise ModelError(
                f"{name} in {self.name!r} has the shape {tuple(found)}, "
                f"but the config implies {tuple(wanted)}."
            )
