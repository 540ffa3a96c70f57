"""A model as transformers saves it, on the hub or in a folder."""

import json
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from typedraft.decoding.errors import ModelError
from typedraft.engine.kernels.stored import Array
from typedraft.engine.models.weights.files import ModelFiles, TokenizerFiles
from typedraft.engine.models.weights.hub import HubModel
from typedraft.engine.models.weights.safetensors import Place, find_tensors
from typedraft.engine.models.weights.tokenizer_files import read_tokenizer

ONE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint(ModelFiles):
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
        self.is_quantized = bool(self.config.get("quantization_config"))

    @cached_property
    def model_config(self) -> Any:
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
        return self.paths[0].parent

    def tokenizer_files(self) -> TokenizerFiles:
        try:
            trusted = self.trust_remote_code
            return read_tokenizer(self.folder, self.read_json, trust_remote_code=trusted)
        except Exception as error:
            raise ModelError(f"Cannot load the tokenizer of {self.name!r}: {error}") from error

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

    def image_processor_config(self) -> dict[str, Any]:
        """It is fetched only now, since text needs none."""
        names = "preprocessor_config.json", "processor_config.json"
        if self._hub and not any((self.folder / name).exists() for name in names):
            self.folder = self._hub.download([*names])
        return self.read_json(names[1]).get("image_processor") or self.read_json(names[0])

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, *shape: int) -> Array:
        if name not in self._tensors:
            raise ModelError(f"The weights of {self.name!r} lack {name}.")
        self.check_shape(name, self._tensors[name].shape, shape)
        found = self._tensors[name].read().reshape(shape)
        if self._has_norms_plus_one and re.search(r"(?<!linear_attn\.)norm\.weight$", name):
            return found.astype(np.float32) - 1
        return found

    @cached_property
    def _has_norms_plus_one(self) -> bool:
        """mlx-lm adds it to Qwen3.5's, in the same step in which it turns the convolutions."""
        taps = (
            x for name, x in self._tensors.items() if name.endswith("linear_attn.conv1d.weight")
        )
        return any(place.shape[-1] == 1 for place in taps)

    @property
    def size_bytes(self) -> int:
        """Known before the download, where the index or the hub says it."""
        if self._hub and not self._is_downloaded:
            total = self.read_json(INDEX).get("metadata", {}).get("total_size")
            if size := total if isinstance(total, int) else self._hub.size_of(self._shards):
                return size
        return super().size_bytes

    @property
    def _shards(self) -> list[str]:
        """transformers leaves the old index when it saves one file over shards."""
        if (self.folder / ONE_FILE).exists():
            return [ONE_FILE]
        return sorted(set(self.read_json(INDEX).get("weight_map", {}).values())) or [ONE_FILE]

    @property
    def _is_downloaded(self) -> bool:
        return all((self.folder / shard).exists() for shard in self._shards)

    @cached_property
    def paths(self) -> list[Path]:
        shards = self._shards
        if self._hub and not self._is_downloaded:
            self.folder = self._hub.download(shards)
        for shard in shards:
            if not (self.folder / shard).exists():
                raise ModelError(f"{self.name!r} has no {shard}. Weights must be safetensors.")
        return [self.folder / shard for shard in shards]

    @cached_property
    def _tensors(self) -> dict[str, Place]:
        return {name: place for path in self.paths for name, place in find_tensors(path).items()}
