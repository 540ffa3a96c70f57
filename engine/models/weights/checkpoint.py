"""Finds a model's files, on the hub or in a folder, and reads its tensors."""

import hashlib
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from typedraft.decoding.errors import ModelError
from typedraft.engine.models.weights.hub import HubModel

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)


class Checkpoint:
    """Weights are fetched only when first needed, so that an unusable model fails before that."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        *,
        trust_remote_code: bool = False,
    ) -> None:
        self.name, self.trust_remote_code = os.fspath(model), trust_remote_code
        self.folder = Path(model).expanduser()
        self._hub = None if self.folder.is_dir() else HubModel(self.name, revision)
        if self._hub:
            self.folder = self._hub.small_files(with_code=trust_remote_code)
        self.config = self.read_json("config.json")
        if not self.config:
            raise ModelError(f"{self.name!r} has no config.json, so it is no transformers model.")

    @cached_property
    def model_config(self) -> Any:
        """The config as transformers reads it."""
        from transformers import CONFIG_MAPPING, AutoConfig

        family = self.config.get("model_type")
        if family not in CONFIG_MAPPING and not (
            self.config.get("auto_map") and self.trust_remote_code
        ):
            advice = "Upgrade transformers"
            if self.config.get("auto_map"):
                advice = "It brings code of its own: read that, then pass trust_remote_code=True"
            raise ModelError(
                f"Cannot run {self.name!r}: transformers knows no model_type {family!r}. {advice}."
            )
        try:
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
        except Exception as error:
            raise ModelError(f"The config.json of {self.name!r} is invalid: {error}") from error

    @property
    def weights_folder(self) -> Path:
        return next(iter(self._files.values())).parent

    @property
    def dtype(self) -> torch.dtype:
        declared = self.model_config.dtype
        return declared if isinstance(declared, torch.dtype) else torch.float32

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in one of the model's files, or an empty one if the file is absent."""
        try:
            content = json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read {self.folder / name}: {error}") from error
        if not isinstance(content, dict):
            raise ModelError(f"{self.folder / name} does not hold a JSON object.")
        return content

    def __contains__(self, name: str) -> bool:
        return name in self._files

    @property
    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in set(self._files.values()))

    @cached_property
    def fingerprint(self) -> str:
        """Of the configuration and of samples of the weights, so that a folder may be moved."""
        digest = hashlib.sha256(json.dumps(self.config, sort_keys=True).encode())
        for path in sorted(set(self._files.values())):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(size // 256, 4096)):
                    digest.update(os.pread(file.fileno(), 4096, offset))
        return digest.hexdigest()[:16]

    def tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            raise ModelError(f"The weights of {self.name!r} lack {name}.")
        # The file is mapped anew each time, so that its pages leave memory with the tensor.
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise ModelError(
                f"{name} in {self.name!r} has the shape {tuple(tensor.shape)}, "
                f"but config.json implies {shape}."
            )
        if tensor.dtype not in FLOAT_TYPES:
            raise ModelError(f"{name} is {tensor.dtype}. Use the model's unquantized checkpoint.")
        # Integer kernels would turn these into ordinary numbers.
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise ModelError(f"{name} in {self.name!r} holds nan or inf. Its weights are damaged.")
        return tensor

    @cached_property
    def _files(self) -> dict[str, Path]:
        index = self.read_json("model.safetensors.index.json").get("weight_map", {})
        shards = sorted(set(index.values())) or ["model.safetensors"]
        if self._hub and not all((self.folder / shard).exists() for shard in shards):
            self.folder = self._hub.download(shards)
        files: dict[str, Path] = {}
        for path in (self.folder / shard for shard in shards):
            if not path.exists():
                raise ModelError(f"{self.name!r} has no {path.name}. Weights must be safetensors.")
            try:
                with safe_open(path, "pt") as file:
                    files |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError) as error:
                raise ModelError(f"{path} is damaged ({error}). Fetch it again.") from error
        return files
