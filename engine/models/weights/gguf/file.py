"""A GGUF file, presented as the checkpoint that it was converted from."""

import math
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from typedraft.decoding.errors import ModelError
from typedraft.engine.kernels.cpu.packing import is_kept
from typedraft.engine.kernels.stored import FLOAT_TYPES, Quantized, Stored, dense
from typedraft.engine.models.spec import refusal
from typedraft.engine.models.weights.files import ModelFiles, TokenizerFiles
from typedraft.engine.models.weights.gguf.config import ARCHITECTURES, common_config
from typedraft.engine.models.weights.gguf.header import read_header
from typedraft.engine.models.weights.gguf.names import candidates
from typedraft.engine.models.weights.hub import gguf_parts
from typedraft.engine.models.weights.safetensors import TYPES

PAIRS_NEIGHBOURS = ("llama", "smollm3", "granite", "mistral3")
"""Their queries and keys are reordered, so that RoPE turns neighbouring dimensions together."""
NORMS_PLUS_ONE = ("gemma2", "gemma3", "qwen35", "qwen35moe")
ROUTER_SCALES = ("ffn_gate_inp.scale", "ffn_down_exps.scale")
ROPE_TENSORS = ("rope_freqs", "rope_factors_long", "rope_factors_short")


class GgufFile(ModelFiles):
    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self._paths = [path.with_name(part) for part in gguf_parts(path.name)]
        if missing := [part for part in self._paths if not part.is_file()]:
            raise ModelError(f"Cannot load {name!r}: there is no file {missing[0]}.")
        metadata, self._tensors, self._tokenizer = read_header(self._paths)
        self._architecture = str(metadata.get("general.architecture"))
        if self._architecture not in ARCHITECTURES:
            known = ", ".join(ARCHITECTURES)
            raise refusal(name, f"its architecture, {self._architecture}, is not among {known}")
        self._check_plain(metadata)
        try:
            self.config = self._read_config(metadata)
            self._unfuse()
        except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
            raise ModelError(f"The metadata of {name!r} is incomplete: {error!r}") from error
        self._quantized_kinds = {place.kind for place in self._tensors.values()} - TYPES.keys()
        self.is_quantized = bool(self._quantized_kinds)

    def _check_plain(self, metadata: dict[str, Any]) -> None:
        """Such weights would load, and give nonsense."""
        if any(".hadamard." in key for key in metadata):
            raise refusal(self.name, "its weights need a Hadamard transform of their inputs")
        scaled = (name for name in self._tensors if name.endswith(".scale"))
        own = ROUTER_SCALES if self._architecture == "gemma4" else ()
        if found := next((name for name in scaled if not name.endswith(own)), None):
            raise refusal(self.name, f"it has scales for whole tensors, such as {found}")

    def _unfuse(self) -> None:
        """Newer converters stack the delta nets' matrices that read the same input."""
        heads = self.config.get("linear_num_value_heads", 0)
        stacks = {
            "attn_qkv_gate": (
                "attn_qkv",
                "attn_gate",
                heads * self.config.get("linear_value_head_dim", 0),
            ),
            "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", heads),
        }
        for name, place in [*self._tensors.items()]:
            if (stack := name.removesuffix(".weight").rpartition(".")[2]) in stacks:
                upper, lower, lower_rows = stacks[stack]
                parts = place.split(place.shape[0] - lower_rows)
                (
                    self._tensors[name.replace(stack, upper)],
                    self._tensors[name.replace(stack, lower)],
                ) = parts

    def _read_config(self, metadata: dict[str, Any]) -> dict[str, Any]:
        fields = {k.removeprefix(f"{self._architecture}."): v for k, v in metadata.items()}
        for name in ROPE_TENSORS:
            if place := self._tensors.get(f"{name}.weight"):
                fields[name] = dense(self._read(f"{name}.weight", *place.shape)).tolist()
        config = common_config(fields)
        config |= {"vocab_size": self._tensors["token_embd.weight"].shape[0], "dtype": "bfloat16"}
        return config | ARCHITECTURES[self._architecture](fields, config)

    @property
    def model_config(self) -> Any:
        kind = self.config["model_type"]
        raise refusal(self.name, f"this kind of {kind} cannot be loaded from a GGUF file")

    @property
    def paths(self) -> list[Path]:
        return self._paths

    def tokenizer_files(self) -> TokenizerFiles:
        return self._tokenizer

    def warn_of_widening(self) -> None:
        if widened := sorted(kind for kind in self._quantized_kinds if not is_kept(kind)):
            warnings.warn(
                f"{self.name!r} has weights of the types {', '.join(widened)}. They are widened to "
                "8 bits, and so take more memory than on disk. Q4_K_M and Q4_0 files stay small.",
                RuntimeWarning,
                stacklevel=2,
            )

    def __contains__(self, name: str) -> bool:
        return any(own in self._tensors for own in candidates(name))

    def tensor(self, name: str, *shape: int) -> Stored:
        """Undoes what llama.cpp's converter did to it."""
        if name not in self:
            raise ModelError(f"The weights of {self.name!r} lack {name}.")
        found = self._read(next(own for own in candidates(name) if own in self._tensors), *shape)
        if self._architecture in PAIRS_NEIGHBOURS and re.search(r"\.[qk]_proj\.", name):
            rows = np.arange(shape[0]).reshape(-1, self.config["head_dim"] // 2, 2)
            return found[rows.swapaxes(1, 2).ravel()]
        if self._architecture in NORMS_PLUS_ONE and re.search(r"(?<!_attn\.)norm\.weight$", name):
            return dense(found).astype(np.float32) - 1
        if name.endswith(".A_log"):
            return np.log(-dense(found).astype(np.float32))
        return found

    def _read(self, name: str, *shape: int) -> Stored:
        place = self._tensors[name]
        self.check_shape(name, place.shape, shape)
        size = math.prod(shape) // place.block_inputs * place.block_bytes
        data = np.asarray(np.memmap(self._paths[place.part], np.uint8, "r", place.offset, size))
        if place.kind in TYPES:
            return data.view(FLOAT_TYPES[TYPES[place.kind]]).reshape(shape)
        rows = data.reshape(math.prod(shape[:-1]), -1, place.block_bytes)
        quantized = Quantized(place.kind, rows, place.block_inputs)
        return quantized if len(shape) == 2 else dense(quantized).reshape(shape)
