"""A GGUF file, presented as the checkpoint that it was converted from."""

import math
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from typedraft.decoding.errors import ModelError
from typedraft.engine.kernels.cpu.packing import is_kept
from typedraft.engine.kernels.stored import FLOAT_TYPES, LowRank, Quantized, Stored, dense
from typedraft.engine.models.spec import refusal
from typedraft.engine.models.weights.files import ModelFiles, TokenizerFiles
from typedraft.engine.models.weights.gguf.config import ARCHITECTURES, common_config
from typedraft.engine.models.weights.gguf.header import Place, read_header
from typedraft.engine.models.weights.gguf.names import candidates
from typedraft.engine.models.weights.hub import gguf_parts
from typedraft.engine.models.weights.safetensors import TYPES

PAIRS_NEIGHBOURS = ("llama", "smollm3", "granite", "granitemoe", "granitehybrid", "mistral3")
"""Their queries and keys are reordered, so that RoPE turns neighbouring dimensions together."""
NORMS_PLUS_ONE = ("gemma2", "gemma3", "qwen35", "qwen35moe")
ROUTER_SCALES = ("ffn_gate_inp.scale", "ffn_down_exps.scale")
PAIRED = {"gate": "up", "up": "gate"}
WIDENED_BYTES = 1.06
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
        self.is_quantized = any(place.kind not in TYPES for place in self._tensors.values())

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

    @property
    def kept_bytes(self) -> int:
        widened = [self._tensors[name] for name in self._widened]
        added = (
            math.prod(x.shape) * (WIDENED_BYTES - x.block_bytes / x.block_inputs) for x in widened
        )
        return self.size_bytes + int(sum(added))

    @property
    def _widened(self) -> list[str]:
        """Of a type that the kernels lack, or packed together with a matrix of another type."""

        def twin(name: str) -> Place:
            swapped = re.sub(r"ffn_(gate|up)", lambda x: f"ffn_{PAIRED[x[1]]}", name)
            return self._tensors.get(swapped, self._tensors[name])

        return [
            name
            for name, place in self._tensors.items()
            if place.kind not in TYPES
            and (not is_kept(place.kind) or twin(name).kind != place.kind)
        ]

    def warn_of_widening(self) -> None:
        if kinds := sorted({self._tensors[name].kind for name in self._widened}):
            warnings.warn(
                f"Some weights of {self.name!r}, of the types {', '.join(kinds)}, are widened to 8 "
                f"bits, so it takes {self.kept_bytes / 1e9:.1f} GB. A Q4_K_M file stays small.",
                RuntimeWarning,
                stacklevel=2,
            )

    def in_own_order(self, name: str, matrix: LowRank) -> LowRank:
        """The converter deals a delta net's value heads out to its key heads in turn."""
        part = re.search(r"linear_attn\.(in_proj_\w+|out_proj)\.weight", name)
        if not (part and self.config.get("tiled_value_heads")):
            return matrix
        keys, values = (self.config[f"linear_num_{kind}_heads"] for kind in ("key", "value"))
        width = 1 if part[1] in ("in_proj_a", "in_proj_b") else self.config["linear_value_head_dim"]
        order = np.arange(values * width).reshape(keys, -1, width).swapaxes(0, 1).ravel()
        if part[1] == "out_proj":
            return matrix[:, order]
        first = matrix.shape[0] - len(order)  # queries and keys come before the values
        return matrix[np.concatenate([np.arange(first), first + order])]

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
