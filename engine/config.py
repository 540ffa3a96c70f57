"""The options of an engine."""

from dataclasses import dataclass, field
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
    speculative_config: SpeculativeConfig = field(default_factory=SpeculativeConfig)

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | PathLike) or not self.model:
            raise ConfigError(f"model must be a name on the hub or a folder, not {self.model!r}.")
        check_choice("dtype", self.dtype, ["auto", "bfloat16", "float16", "float32"])
        check_choice("quantization", self.quantization, [None, "int8"])
        check_choice("device", self.device, ["auto", "cpu"])
        check_int("max_model_len", self.max_model_len, 2, optional=True)
        check_int("max_num_seqs", self.max_num_seqs, 1)
        check_int("max_num_batched_tokens", self.max_num_batched_tokens, 1)
        check_int("block_size", self.block_size, 1)
        check_int("kv_cache_memory_bytes", self.kv_cache_memory_bytes, 1, optional=True)
        check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above_low=True)
        check_choice("enable_prefix_caching", self.enable_prefix_caching, [True, False])
        check_choice("scheduling_policy", self.scheduling_policy, ["fcfs", "priority"])
        backends = ["auto", "llguidance", "xgrammar", "outlines"]
        check_choice("grammar_backend", self.grammar_backend, backends)
        for name in ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"):
            if getattr(self, name) != 1:
                raise ConfigError(f"{name} must be 1: the engine runs in one process.")
