"""From a model's name to an executor, on the kernels that suit the model and the device."""

from dataclasses import dataclass
from os import PathLike
from typing import Self

import torch

from typedraft.decoding import bitmask
from typedraft.decoding.errors import ConfigError, ModelError
from typedraft.decoding.params import SamplingParams
from typedraft.decoding.sampler import Sampler
from typedraft.decoding.spans import Row, Span
from typedraft.engine.config import EngineConfig
from typedraft.engine.executors.cpu import CpuExecutor
from typedraft.engine.executors.local import LocalExecutor, Model
from typedraft.engine.kernels.choose import choose_kernels
from typedraft.engine.kernels.interface import AnyKernels, CpuKernels, Precision
from typedraft.engine.kernels.reference import TorchOps
from typedraft.engine.limits import free_memory
from typedraft.engine.models.decoder import DecoderLoader
from typedraft.engine.models.families import Family
from typedraft.engine.models.registry import identify
from typedraft.engine.models.shard import WHOLE, Shard
from typedraft.engine.models.spec import ModelSpec
from typedraft.engine.models.weights.checkpoint import Checkpoint

KV_SHARE = 0.5
"""Of the main memory that is free once the weights are loaded."""


@dataclass(frozen=True)
class ModelSource:
    """A model that is known to be usable, before its weights are fetched."""

    checkpoint: Checkpoint
    family: Family | None
    """None for a model that runs on transformers' code."""
    spec: ModelSpec

    @classmethod
    def open(
        cls,
        model: str | PathLike[str],
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> Self:
        checkpoint = Checkpoint(model, revision, trust_remote_code=trust_remote_code)
        family, spec = identify(checkpoint.name, checkpoint.model_config)
        if family is None:
            from typedraft.engine.models.fallback import inspect_fallback

            inspect_fallback(checkpoint, spec)
        return cls(checkpoint, family, spec)

    @classmethod
    def of(cls, config: EngineConfig) -> Self:
        return cls.open(config.model, config.revision, config.trust_remote_code)

    def load(
        self,
        device: torch.device,
        dtype: str,
        quantization: str | None,
        siblings: int = 1,
        shard: Shard = WHOLE,
    ) -> Model:
        checkpoint, family = self.checkpoint, self.family
        if quantization and family is None:
            raise ConfigError(
                f"{checkpoint.name!r} runs on transformers' code, which has no quantization here."
            )
        asked = checkpoint.dtype if dtype == "auto" else getattr(torch, dtype)
        kernels = choose_kernels(device, asked, native=family is not None, siblings=siblings)
        self._check_memory(kernels, quantization, shard)
        if family is None:
            return self._load_fallback(kernels)
        precision: Precision = "exact" if dtype == "float32" else "fast"
        loader = DecoderLoader(
            shard.spec(self.spec),
            shard.weights(family.weights(checkpoint, self.spec), self.spec),
            kernels,
            "int8" if quantization else precision,
            # The native kernels widen 16-bit weights without loss, so float32 needs no wider copy.
            None if dtype in ("auto", "float32") else asked,
        )
        return shard.link(loader.load())

    def _check_memory(self, kernels: AnyKernels, quantization: str | None, shard: Shard) -> None:
        checkpoint, device = self.checkpoint, kernels.device
        growth = 0.5 if quantization else 1.0
        if isinstance(kernels, TorchOps):
            growth = kernels.dtype.itemsize / checkpoint.dtype.itemsize
        needed = checkpoint.size_bytes * growth / (shard.ranks * shard.stages)
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()
        if needed > free:
            raise ModelError(
                f"{checkpoint.name!r} needs about {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB "
                f'are free on {device}. Use a smaller model, or on a CPU, quantization="int8".'
            )

    def _load_fallback(self, kernels: AnyKernels) -> Model:
        from typedraft.engine.models.fallback import check_fallback, load_fallback

        assert isinstance(kernels, TorchOps)
        model = load_fallback(self.checkpoint, self.spec, kernels)
        check_fallback(model, lambda tokens: _logits_in_chunks(model, tokens))
        return model


def open_executor(
    model: Model, blocks: int, block_size: int, max_tokens: int, *, eager: bool = False
) -> LocalExecutor:
    if isinstance(model.kernels, CpuKernels):
        return CpuExecutor(model, blocks, block_size, max_tokens)
    from typedraft.engine.executors.gpu import GpuExecutor

    graphs = model.fits_a_graph and not eager
    return GpuExecutor(model, blocks, block_size, max_tokens, graphs=graphs)


def block_bytes(model: Model, block_size: int) -> int:
    return block_size * model.spec.cache_width * model.kernels.dtype.itemsize


def affordable_blocks(
    model: Model, draft: Model | None, config: EngineConfig, siblings: int
) -> int:
    """A draft model gets as many blocks as the target, on top of `kv_cache_memory_bytes`.

    `siblings` processes share the main memory, and each has a GPU to itself.
    """
    size, on_gpu = block_bytes(model, config.block_size), model.kernels.device.type == "cuda"
    if on_gpu:
        from typedraft.engine.executors.gpu import memory_for_cache

        limits = config.gpu_memory_utilization, config.block_size, config.max_num_batched_tokens
        free = memory_for_cache(model, *limits)
    else:
        free = free_memory() // siblings
    if (asked := config.kv_cache_memory_bytes) is not None:
        if not size <= asked <= free:
            raise ConfigError(
                f"kv_cache_memory_bytes is {asked:,}. One block takes {size:,} bytes, "
                f"and {free:,} are free."
            )
        return asked // size
    size += block_bytes(draft, config.block_size) if draft else 0
    if not (blocks := int(free * (1 if on_gpu else KV_SHARE)) // size):
        raise ModelError("No memory is left for the KV cache. Use a smaller model.")
    return blocks


def _logits_in_chunks(model: Model, tokens: list[int]) -> torch.Tensor:
    """After the last token, computed in two chunks that each follow another sequence's span."""
    executor = open_executor(model, 2, len(tokens), 2 * len(tokens))
    sampler, size = Sampler(SamplingParams(), b"", 0), model.spec.vocab_size
    last = [Row(len(tokens), bitmask.from_ids(range(size), size))]
    for start, end, rows in ((0, len(tokens) // 2, []), (len(tokens) // 2, len(tokens), last)):
        other = Span(tokens[::-1], start, end, [0], sampler)
        logits = executor.logits([other, Span(tokens, start, end, [1], sampler, rows)])
    return torch.from_numpy(logits[0])
