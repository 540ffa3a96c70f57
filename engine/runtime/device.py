"""Where a model runs, and on which kernels. That is decided once, and all else asks `Runtime`."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from typedraft.decoding.errors import ConfigError, ModelError
from typedraft.engine.config import EngineConfig
from typedraft.engine.executors.cpu import CpuExecutor
from typedraft.engine.executors.local import LocalExecutor, Model
from typedraft.engine.kernels import choose
from typedraft.engine.kernels.interface import AnyKernels, CpuKernels
from typedraft.engine.kernels.stored import FLOAT_TYPES
from typedraft.engine.limits import free_memory

KV_SHARE = 0.5
"""Of the main memory that is free once the weights are loaded."""


@dataclass(frozen=True)
class Needs:
    """What a model asks of a device."""

    name: str
    dtype: str
    heads: tuple[tuple[int, int, int], ...]
    """Each shape of attention: its query heads, its KV heads, and their size."""
    is_quantized: bool
    is_native: bool
    """Whether our own decoder runs it, and not transformers' code."""
    outgrows_float16: bool


@dataclass(frozen=True)
class Runtime:
    config: EngineConfig
    needs: Needs
    device: str
    dtype: str
    path: str = "graphs"
    """On a card, the fastest way that has passed its check."""
    siblings: int = 1
    """The processes that share this machine's cores and main memory. Each has a card to itself."""

    @classmethod
    def resolve(
        cls, config: EngineConfig, needs: Needs, card: int = 0, siblings: int = 1
    ) -> "Runtime":
        asked = config.device
        if asked == "auto" and needs.is_quantized:
            choose.say_quantized(needs.name)
        elif (device := choose.choose_device(asked, card)) != "cpu":
            dtype, eager = _dtype_on(device, needs), config.enforce_eager
            if (
                path := choose.checked_path(asked, device, dtype, needs.heads, eager=eager)
            ) != "cpu":
                return cls(config, needs, device, dtype, path, siblings)
        return cls(config, needs, "cpu", _dtype_on("cpu", needs), siblings=siblings)

    @property
    def on_card(self) -> bool:
        return self.device != "cpu"

    @cached_property
    def kernels(self) -> AnyKernels:
        cache_dtype: str | None = self.config.kv_cache_dtype
        if cache_dtype == "auto":
            cache_dtype = "float16" if self.needs.is_quantized and not self.on_card else None
        return choose.choose_kernels(
            self.device,
            self.dtype,
            cache_dtype,
            native=self.needs.is_native,
            siblings=self.siblings,
            path=self.path,
        )

    @property
    def free_bytes(self) -> int:
        if not self.on_card:
            return free_memory()
        import torch

        return torch.cuda.mem_get_info(self.device)[0]

    def with_budgets(self, config: EngineConfig) -> EngineConfig:
        """A card takes larger steps."""
        return config.for_a_card(choose.card_bytes(self.device)) if self.on_card else config

    def affordable_blocks(self, model: Model, config: EngineConfig, draft_bytes: int) -> int:
        """A draft model gets as many blocks, of `draft_bytes` each, beside those asked for."""
        size = block_bytes(model, config.block_size)
        if self.on_card:
            free, usual = self._room_on_card(model, config, size + draft_bytes)
        else:
            free = free_memory() // self.siblings
            usual = int(free * KV_SHARE)
        if (asked := config.kv_cache_memory_bytes) is not None:
            if not size <= asked <= free:
                raise ConfigError(
                    f"kv_cache_memory_bytes is {asked:,}. One block takes {size:,} bytes, "
                    f"and {free:,} are free."
                )
            return asked // size
        if not (blocks := usual // (size + draft_bytes)):
            raise ModelError("No memory is left for the KV cache. Use a smaller model.")
        return blocks

    def _room_on_card(self, model: Model, config: EngineConfig, block: int) -> tuple[int, int]:
        from typedraft.engine.executors.card_memory import largest_step_bytes, memory_for_cache

        sizes = config.block_size, config.token_budget
        step = largest_step_bytes(
            model, *sizes, lambda blocks: open_executor(model, blocks, *sizes, eager=True)
        )
        free, usual = memory_for_cache(self.device, config.gpu_memory_utilization, step)
        context = config.max_model_len or model.spec.context
        return free, min(free, max(usual, block * -(-context // config.block_size)))


class Allocation(NamedTuple):
    """An executor's KV cache and kernels, as the engine's core has to know them."""

    blocks: int
    block_bytes: int
    kernels: str
    is_asynchronous: bool

    @classmethod
    def of(cls, model: Model, blocks: int, block_size: int) -> "Allocation":
        kernels = model.kernels
        return cls(blocks, block_bytes(model, block_size), kernels.name, kernels.is_asynchronous)


def open_executor(
    model: Model, blocks: int, block_size: int, max_tokens: int, *, eager: bool = False
) -> LocalExecutor:
    if isinstance(model.kernels, CpuKernels):
        return CpuExecutor(model, blocks, block_size, max_tokens)
    from typedraft.engine.executors.gpu import GpuExecutor

    graphs = model.fits_a_graph and not eager
    return GpuExecutor(model, blocks, block_size, max_tokens, graphs=graphs)


def block_bytes(model: Model, block_size: int) -> int:
    return block_size * model.spec.cache_width * FLOAT_TYPES[model.kernels.cache_dtype].itemsize


def _dtype_on(device: str, needs: Needs) -> str:
    """A card without bfloat16 gets float16 in its place, unless the model would overflow."""
    would_overflow = needs.outgrows_float16 and needs.dtype == "bfloat16"
    return "float32" if would_overflow and not choose.has_bfloat16(device) else needs.dtype
