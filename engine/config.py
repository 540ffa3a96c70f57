"""The options of an engine."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

from typedraft.decoding.checks import check_int, check_number
from typedraft.decoding.errors import ConfigError
from typedraft.decoding.options import check_choices, option
from typedraft.draft_models.config import SpeculativeConfig

CPU_SEQUENCES, CPU_TOKENS = 64, 512
CARD_SEQUENCES, CARD_TOKENS, SMALL_CARD_TOKENS = 256, 2048, 1024
SMALL_CARD_BYTES = 20e9
"""The logits of a full step take gigabytes, which such a card needs for its cache."""


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: str | PathLike[str]
    revision: str | None = option(None, "A branch, tag or commit of a model on the hub.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = option(
        "auto", "The type that weights are rounded to. By default, the checkpoint's."
    )
    quantization: Literal["int8", "int4"] | None = option(
        None, "Shrinks the weights as they load. Only on the native CPU kernels."
    )
    kv_cache_dtype: Literal["auto", "bfloat16", "float16", "float32"] = option(
        "auto", "By default float16 for a quantized model. Otherwise float32, or on a GPU `dtype`."
    )
    adapter: str | PathLike[str] | None = option(
        None, "A PEFT LoRA, as a folder or a name on the hub. It is merged into the weights."
    )
    adapters: Mapping[str, str | PathLike[str]] | None = option(
        None,
        "PEFT LoRAs by name, which are not merged. Each request may pick one as its `adapter`.",
    )
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
    max_model_len: int | None = option(
        None, "The most tokens of prompt and output together. By default, the model's limit."
    )
    max_num_seqs: int | None = option(
        None, "The most requests in one step. By default 64, and on a GPU 256."
    )
    max_num_batched_tokens: int | None = option(
        None,
        "The most tokens in one step. By default 512, and on a GPU 2,048, or under 20 GB 1,024.",
    )
    block_size: int = option(16, "The tokens in one block of the KV cache.")
    kv_cache_memory_bytes: int | None = option(
        None,
        "The size of the KV cache, which is touched only as it is used. By default it is half of "
        "the free memory, and idle prefixes are kept up to 8,192 tokens, and for a quantized "
        "model 384 MiB.",
    )
    gpu_memory_utilization: float = option(0.9, "The share of a GPU's memory to use.")
    enable_prefix_caching: bool = option(True, "Computes a common start of prompts only once.")
    scheduling_policy: Literal["fcfs", "priority"] = option(
        "priority", '"fcfs" serves requests as they arrive, and ignores their priorities.'
    )
    grammar_backend: Literal["auto", "llguidance", "xgrammar", "outlines"] = option(
        "auto", "The library that computes masks. By default it suits each constraint."
    )
    tensor_parallel_size: int = option(1, "Processes that share out each layer.")
    pipeline_parallel_size: int = option(1, "Stages that share out the layers.")
    data_parallel_size: int = option(1, "Replicas of the whole engine.")
    distributed_executor_backend: Literal["mp", "ray"] = option(
        "mp", "Whether workers are local processes or Ray actors."
    )
    disaggregated_prefill: bool = option(False, "Computes prompts in another process.")
    enforce_eager: bool = option(False, "Uses no CUDA graphs.")
    trust_remote_code: bool = option(False, "Lets a model run Python code of its own.")
    speculative_config: SpeculativeConfig = option(
        SpeculativeConfig(), "How to guess ahead: a `SpeculativeConfig`, or its fields as JSON."
    )

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | PathLike) or not self.model:
            raise ConfigError(f"model must be a name on the hub or a path, not {self.model!r}.")
        if not isinstance(self.adapter, str | PathLike | None):
            raise ConfigError(
                f"adapter must be a name on the hub or a folder, not {self.adapter!r}."
            )
        self._check_adapters()
        check_choices(self)
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(self.device)):
            raise ConfigError(f"device must be auto, cpu, cuda or cuda:N, not {self.device!r}.")
        check_int("max_model_len", self.max_model_len, 2, optional=True)
        check_int("max_num_seqs", self.max_num_seqs, 1, optional=True)
        check_int("max_num_batched_tokens", self.max_num_batched_tokens, 1, optional=True)
        check_int("block_size", self.block_size, 1)
        check_int("kv_cache_memory_bytes", self.kv_cache_memory_bytes, 1, optional=True)
        check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above_low=True)
        for name in ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"):
            check_int(name, getattr(self, name), 1)
        if self.disaggregated_prefill and (self.ranks > 1 or not self.enable_prefix_caching):
            raise ConfigError(
                "disaggregated_prefill needs the prefix cache, and a model that is not split."
            )

    def _check_adapters(self) -> None:
        adapters = {} if self.adapters is None else self.adapters
        if not isinstance(adapters, Mapping) or not all(
            name and isinstance(name, str) and place and isinstance(place, str | PathLike)
            for name, place in adapters.items()
        ):
            raise ConfigError(f"adapters must map names to folders, not {adapters!r:.200}.")
        if adapters and self.adapter:
            raise ConfigError(
                "adapter is merged into the base that adapters were made for. Name it among them."
            )

    @property
    def ranks(self) -> int:
        """The processes that one copy of the model is split over."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def may_use_cards(self) -> bool:
        return self.device != "cpu"

    @property
    def sequence_budget(self) -> int:
        return self.max_num_seqs or CPU_SEQUENCES

    @property
    def token_budget(self) -> int:
        return self.max_num_batched_tokens or CPU_TOKENS

    def for_a_card(self, memory_bytes: float = SMALL_CARD_BYTES) -> Self:
        tokens = SMALL_CARD_TOKENS if memory_bytes < SMALL_CARD_BYTES else CARD_TOKENS
        return replace(
            self,
            max_num_seqs=self.max_num_seqs or CARD_SEQUENCES,
            max_num_batched_tokens=self.max_num_batched_tokens or tokens,
        )

    def with_absolute_paths(self) -> Self:
        """For a process that has another working directory."""
        draft = replace(self.speculative_config, model=_absolute(self.speculative_config.model))
        paths = {"model": _absolute(self.model), "adapter": _absolute(self.adapter)}
        paths["adapters"] = {name: _absolute(x) for name, x in (self.adapters or {}).items()}
        return replace(self, speculative_config=draft, **paths)


def _absolute(name: Any) -> Any:
    return str(path.absolute()) if name and (path := Path(name).expanduser()).exists() else name
