"""A PEFT LoRA adapter, which is merged into the weights as they are read."""

import contextlib
import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from typedraft.decoding.errors import ModelError
from typedraft.engine.kernels.stored import FLOAT_TYPES, Array, Stored, dense
from typedraft.engine.models.weights.checkpoint import Checkpoint
from typedraft.engine.models.weights.files import ModelFiles
from typedraft.engine.models.weights.hub import explain
from typedraft.engine.models.weights.safetensors import Place, find_tensors
from typedraft.engine.models.weights.source import Weights

FILES = ["adapter_config.json", "adapter_model.safetensors"]
PROMPTING_FILE = "typedraft.json"
UNAPPLIED_OPTIONS = (
    *("use_dora", "use_qalora", "lora_bias", "layer_replication", "alora_invocation_tokens"),
    *("trainable_token_indices", "target_parameters", "arrow_config"),
)
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_REPACKAGED = re.compile(r"(-(unsloth|bnb|4bit|8bit|bf16|hf|gguf))*(:.*)?$")


class Adapter:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        folder = self._folder()
        self.paths = [folder / file for file in FILES]
        if missing := [path.name for path in self.paths if not path.exists()]:
            raise self._refusal(f"it has no {missing[0]}, so it is no PEFT adapter in safetensors")
        try:
            self._config = dict(json.loads(self.paths[0].read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise self._refusal(f"its {FILES[0]} cannot be read ({error})") from None
        self._check_options()
        prompting = folder / PROMPTING_FILE
        self.prompting = prompting.read_text("utf-8", "replace") if prompting.exists() else ""
        """What `typedraft learn` wrote of it. Only the SDK reads that."""
        self._factors: dict[str, dict[str, Place]] = {}
        for tensor, place in find_tensors(self.paths[1]).items():
            if not (found := _FACTOR.fullmatch(tensor)):
                raise self._refusal(
                    f"{place.name} is no LoRA of a linear layer, and is not applied"
                )
            self._factors.setdefault(f"{found[1]}.weight", {})[found[2]] = place
        if not self._factors or any(len(pair) != 2 for pair in self._factors.values()):
            raise self._refusal("its weights are not pairs of lora_A and lora_B")

    @property
    def base(self) -> str:
        """The model that it was made for, or nothing if it does not say."""
        return str(self._config.get("base_model_name_or_path") or "")

    @property
    def targets(self) -> list[str]:
        return [*self._factors]

    @property
    def fingerprint(self) -> str:
        options = [self._scale(name) for name in self._factors]
        return hashlib.sha256(f"{options}".encode() + self.paths[1].read_bytes()).hexdigest()[:16]

    def change(self, name: str) -> Array:
        down, up = (self._factors[name][side].read().astype(np.float32) for side in "AB")
        product: Array = (up * self._scale(name)) @ down
        return product.T if self._config.get("fan_in_fan_out") else product

    def check_base(self, base: ModelFiles) -> None:
        """By name or by content, where the adapter's own base can be told."""
        own = self.base
        if own and Path(own, "config.json").exists() and isinstance(base, Checkpoint):
            same = Checkpoint(own).fingerprint == base.fingerprint
        elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", own) and not Path(base.name).expanduser().exists():
            same = _plain_name(own) == _plain_name(base.name)
        else:
            same = True
        if not same:
            raise self._refusal(f"it was made for another base, {own!r}, and not {base.name!r}")

    def check_shapes(self, base: Weights) -> None:
        for name, pair in self._factors.items():
            try:
                base.tensor(name, pair["B"].shape[0], pair["A"].shape[1])
            except ModelError as error:
                raise self.misfit(name) from error

    def misfit(self, name: str) -> ModelError:
        return self._refusal(f"its {name} fits no weight of this model. It is for another base")

    def _scale(self, name: str) -> float:
        rank, layer = self._factors[name]["A"].shape[0], name.removesuffix(".weight")
        patterns = (self._config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.search(rf"(^|\.)({pattern})$", layer))
        alpha = next(own, self._config.get("lora_alpha", 8))
        return float(alpha / (rank**0.5 if self._config.get("use_rslora") else rank))

    def _check_options(self) -> None:
        config = self._config
        if config.get("peft_type") != "LORA":
            raise self._refusal(f"it is of the type {config.get('peft_type')}, and not LORA")
        if used := [option for option in UNAPPLIED_OPTIONS if config.get(option)]:
            raise self._refusal(f"it uses {used[0]}, which is not applied")
        if re.match(
            "pissa|olora|corda|loftq|lora_ga", start := str(config.get("init_lora_weights"))
        ):
            raise self._refusal(f"{start} changed its base. Have PEFT save it as a plain LoRA")

    def _folder(self) -> Path:
        if (folder := Path(self.name).expanduser()).is_dir():
            return folder
        with contextlib.suppress(Exception):  # it is not cached
            folder = Path(
                snapshot_download(
                    self.name, allow_patterns=[*FILES, PROMPTING_FILE], local_files_only=True
                )
            )
            if all((folder / file).exists() for file in FILES):
                return folder
        try:
            return Path(snapshot_download(self.name, allow_patterns=[*FILES, PROMPTING_FILE]))
        except Exception as error:
            raise self._refusal(explain(error).rstrip(".")) from error

    def _refusal(self, reason: str) -> ModelError:
        return ModelError(f"Cannot use the adapter {self.name!r}: {reason}.")


def _plain_name(name: str) -> str:
    return _REPACKAGED.sub("", name.rpartition("/")[2].lower())


@dataclass(frozen=True)
class Merged:
    base: Weights
    adapter: Adapter
    dtype: str
    """What a merged weight is rounded to."""

    def __contains__(self, name: str) -> bool:
        return name in self.base

    def tensor(self, name: str, *shape: int) -> Stored:
        found = self.base.tensor(name, *shape)
        if name not in self.adapter.targets:
            return found
        merged = dense(found).astype(np.float32) + self.adapter.change(name)
        return merged.astype(FLOAT_TYPES[self.dtype], copy=False)
