"""The options of an engine."""

import re
from dataclasses import dataclass, field, fields
from os import PathLike

from typedraft.decoding.checks import check_choice, check_int, check_number
from typedraft.decoding.errors import ConfigError
from typedraft.draft_models.config import SpeculativeConfig


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: str | PathLike[str]
    revision: str | None = None
    dtype: str = "auto"
    quantization: str | None = None
    device: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 512
    block_size: int = 16
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float = 0.9
    enable_prefix_caching: bool = True
    scheduling_policy: str = "priority"
    grammar_backend: str = "auto"
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    distributed_executor_backend: str = "mp"
    disaggregated_prefill: bool = False
    enforce_eager: bool = False
    trust_remote_code: bool = False
    speculative_config: SpeculativeConfig = field(default_factory=SpeculativeConfig)

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | PathLike) or not self.model:
            raise ConfigError(f"model must be a name on the hub or a folder, not {self.model!r}.")
        check_choice("dtype", self.dtype, ["auto", "bfloat16", "float16", "float32"])
        check_choice("quantization", self.quantization, [None, "int8"])
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(self.device)):
            raise ConfigError(f"device must be auto, cpu, cuda or cuda:N, not {self.device!r}.")
        check_int("max_model_len", self.max_model_len, 2, optional=True)
        check_int("max_num_seqs", self.max_num_seqs, 1)
        check_int("max_num_batched_tokens", self.max_num_batched_tokens, 1)
        check_int("block_size", self.block_size, 1)
        check_int("kv_cache_memory_bytes", self.kv_cache_memory_bytes, 1, optional=True)
        check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above_low=True)
        for flag in (option.name for option in fields(self) if option.type is bool):
            check_choice(flag, getattr(self, flag), [True, False])
        check_choice("scheduling_policy", self.scheduling_policy, ["fcfs", "priority"])
        backends = ["auto", "llguidance", "xgrammar", "outlines"]
        check_choice("grammar_backend", self.grammar_backend, backends)
        for name in ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"):
            check_int(name, getattr(self, name), 1)
        check_choice(
            "distributed_executor_backend", self.distributed_executor_backend, ["mp", "ray"]
        )
        if self.disaggregated_prefill and (self.ranks > 1 or not self.enable_prefix_caching):
            raise ConfigError(
                "disaggregated_prefill needs the prefix cache, and a model that is not split."
            )

    @property
    def ranks(self) -> int:
        """The processes that one copy of the model is split over."""
        return self.tensor_parallel_size * self.pipeline_parallel_size
