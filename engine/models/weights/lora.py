"""A PEFT LoRA adapter, merged into the weights as they are read, or kept beside them."""

import contextlib
import hashlib
import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

from typedraft.decoding.errors import ModelError
from typedraft.engine.kernels.stored import FLOAT_TYPES, Array, LowRank, Stored, dense
from typedraft.engine.models.weights.checkpoint import Checkpoint
from typedraft.engine.models.weights.files import ModelFiles, TokenizerFiles
from typedraft.engine.models.weights.hub import explain
from typedraft.engine.models.weights.safetensors import Place, find_tensors
from typedraft.engine.models.weights.source import Weights
from typedraft.engine.models.weights.tokenizer_files import named_tokens, read_templates

FILES = ["adapter_config.json", "adapter_model.safetensors"]
PROMPTING_FILE = "typedraft.json"
OTHER_FILES = [PROMPTING_FILE, "chat_template.*", "tokenizer_config.json"]
UNAPPLIED_OPTIONS = (
    *("lora_bias", "layer_replication", "alora_invocation_tokens", "modules_to_save"),
    *("trainable_token_indices", "target_parameters"),
)
HARMLESS_VARIANTS = (
    *("use_rslora", "runtime_config", "megatron_config", "velora_config", "eva_config"),
    *("corda_config", "astra_config", "loftq_config", "lora_ga_config"),
)
"""PEFT names each variant use_X or X_config. These are applied, or matter only in training."""
PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
"""The other initialisations change the base too."""
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_TABLE = re.compile(
    r"(?:base_model\.model\.)?(lm_head|model\.embed_tokens)(?:\.base_layer)?\.weight"
)
_NOT_TEXT = re.compile(
    r"\.(vision_\w+|visual|connector|audio_tower|multi_modal_projector|embed_(vision|audio))\."
)
_REPACKAGED = re.compile(r"(-(unsloth|bnb|4bit|8bit|bf16|hf|gguf))*(:.*)?$")
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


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
        self.tables: dict[str, Place] = {}
        """Whole weights. PEFT saves the embeddings beside a LoRA of the output head."""
        self.changes_a_tower = False
        for tensor, place in find_tensors(self.paths[1]).items():
            if _NOT_TEXT.search(tensor):  # which text never passes through
                self.changes_a_tower = True
                continue
            if found := _FACTOR.fullmatch(tensor):
                self._factors.setdefault(f"{found[1]}.weight", {})[found[2]] = place
            elif found := _TABLE.fullmatch(tensor):
                self.tables[f"{found[1]}.weight"] = place
            else:
                raise self._refusal(
                    f"{place.name} is no LoRA of a linear layer, and is not applied"
                )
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
        """What it adds to the base's matrix."""
        factors = self.factors(name)
        return factors.up @ factors.down

    def factors(self, name: str) -> LowRank:
        down, up = (self._factors[name][side].read().astype(np.float32) for side in "AB")
        if not (np.isfinite(down).all() and np.isfinite(up).all()):
            raise self._refusal(f"its {name} holds nan or inf")
        up *= self._scale(name)
        return LowRank(down.T, up.T) if self._config.get("fan_in_fan_out") else LowRank(up, down)

    def chatting(self, base: TokenizerFiles) -> TokenizerFiles:
        """With the chat template that it was trained with, and that one's end token."""
        path = self.paths[0].with_name("tokenizer_config.json")
        try:
            config = json.loads(path.read_bytes()) if path.exists() else {}
            templates = read_templates(path.parent, config, {})
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._refusal(f"its chat template cannot be read ({error})") from None
        if not templates or templates == base.templates:
            return base
        named = named_tokens(config)
        known = {x["content"]: x["id"] for x in json.loads(base.description)["added_tokens"]}
        if (end := named.get("eos_token")) and end not in known:
            raise self._refusal(f"its chat template ends a turn with {end}, which the base lacks")
        ends = [*base.end_ids, *([known[end]] if end else [])]
        return replace(
            base, templates=templates, named_tokens=base.named_tokens | named, end_ids=ends
        )

    def check_base(self, base: ModelFiles) -> None:
        if base_differs(own := self.base, base):
            raise self._refusal(
                f"it was made for another base, {own!r}, and not {base.name!r}. If those are the "
                f"same weights, change base_model_name_or_path in its {FILES[0]}"
            )

    def check_shapes(self, base: Weights) -> None:
        shapes = {name: (x["B"].shape[0], x["A"].shape[1]) for name, x in self._factors.items()}
        for name, shape in [*shapes.items(), *((k, x.shape) for k, x in self.tables.items())]:
            try:
                base.tensor(_stored_name(name, base), *shape)
            except ModelError as error:
                raise self.misfit(name) from error

    def check_unmerged(self, base: Weights) -> None:
        """Whether it changes only linear layers that every token passes."""
        changed = [name for name in self.targets if ".experts." in name] + [
            name
            for name, place in self.tables.items()
            if not np.array_equal(
                place.read(), dense(base.tensor(_stored_name(name, base), *place.shape))
            )
        ]
        if changed:
            raise self._refusal(f"it changes {changed[0]}, which works only merged, as adapter=...")

    def misfit(self, name: str) -> ModelError:
        return self._refusal(f"its {name} fits no weight of this model. It is for another base")

    def _scale(self, name: str) -> float:
        down = self._factors[name]["A"]
        rank, layer = down.shape[0], _FACTOR.sub(r"\1", down.name)  # with all of its own name
        patterns = (self._config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.search(rf"(^|\.)({pattern})$", layer))
        alpha = next(own, self._config.get("lora_alpha", 8))
        return float(alpha / (rank**0.5 if self._config.get("use_rslora") else rank))

    def _check_options(self) -> None:
        config = self._config
        if config.get("peft_type") != "LORA":
            raise self._refusal(f"it is of the type {config.get('peft_type')}, and not LORA")
        variants = [x for x in config if x.startswith("use_") or x.endswith("_config")]
        unapplied = [*UNAPPLIED_OPTIONS, *(x for x in variants if x not in HARMLESS_VARIANTS)]
        if used := [option for option in unapplied if config.get(option)]:
            raise self._refusal(f"it uses {used[0]}, which is not applied")
        if (start := config.get("init_lora_weights")) not in PLAIN_STARTS:
            raise self._refusal(f"{start} may change its base. Have PEFT save it as a plain LoRA")

    def _folder(self) -> Path:
        if (folder := Path(self.name).expanduser()).is_dir():
            return folder
        with contextlib.suppress(Exception):  # it is not cached
            folder = Path(
                snapshot_download(
                    self.name, allow_patterns=FILES + OTHER_FILES, local_files_only=True
                )
            )
            if all((folder / file).exists() for file in FILES):
                return folder
        try:
            return Path(snapshot_download(self.name, allow_patterns=FILES + OTHER_FILES))
        except Exception as error:
            raise self._refusal(explain(error).rstrip(".")) from error

    def _refusal(self, reason: str) -> ModelError:
        return ModelError(f"Cannot use the adapter {self.name!r}: {reason}.")


def _plain_name(name: str) -> str:
    return _REPACKAGED.sub("", name.rpartition("/")[2].lower())


def _is_published_as(shorter: str, longer: str, names: tuple[str, str]) -> bool:
    """Publishers put the maker before a model's name: Meta-Llama-3.1-8B, Qwen_Qwen3-4B."""
    prefix, owners = longer.removesuffix(shorter), [x.partition("/")[0].lower() for x in names]
    is_makers = prefix.endswith("_") or any(f"{x}-".startswith(prefix) for x in owners)
    return longer.endswith(shorter) and is_makers


def _stored_name(name: str, base: Weights) -> str:
    """A tied head is the embedding, until an adapter changes it."""
    return EMBEDDING if name == HEAD and name not in base else name


@dataclass(frozen=True)
class Merged:
    base: ModelFiles
    adapter: Adapter
    dtype: str
    """What a merged weight is rounded to."""

    def __contains__(self, name: str) -> bool:
        return name in self.base or name in self.adapter.targets

    def tensor(self, name: str, *shape: int) -> Stored:
        stored, tables = _stored_name(name, self.base), self.adapter.tables
        table = tables.get(name) or tables.get(stored)
        found = table.read() if table else self.base.tensor(stored, *shape)
        if name not in self.adapter.targets:
            return found
        change = self.base.in_own_order(name, self.adapter.factors(name))
        merged: Array = dense(found).astype(np.float32) + change.up @ change.down
        return merged.astype(FLOAT_TYPES[self.dtype], copy=False)


@dataclass(frozen=True)
class Changes:
    """An adapter's change to each matrix, under the base's names. A family or a rank renames and
    cuts these as it does the weights."""

    base: ModelFiles
    adapter: Adapter

    def __contains__(self, name: str) -> bool:
        return name in self.base

    def tensor(self, name: str, *shape: int) -> Any:
        if name not in self.adapter.targets:
            return LowRank.zero(*shape)
        return self.base.in_own_order(name, self.adapter.factors(name))


def base_differs(own: str, base: ModelFiles) -> bool:
    """By content or by name, where the model that an adapter or a head names can be told."""
    if own and Path(own, "config.json").exists() and isinstance(base, Checkpoint):
        return Checkpoint(own).fingerprint != base.fingerprint
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", own) and not Path(base.name).expanduser().exists():
        shorter, longer = sorted(map(_plain_name, (own, base.name)), key=len)
        return not _is_published_as(shorter, longer, (own, base.name))
    return False
