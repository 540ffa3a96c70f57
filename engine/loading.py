"""From a model's name to an executor, on the kernels that suit the model and the device."""

import math
from dataclasses import dataclass
from typing import Self

from typedraft.decoding import bitmask
from typedraft.decoding.errors import ConfigError, ModelError
from typedraft.decoding.params import SamplingParams
from typedraft.decoding.sampler import Logits, Sampler
from typedraft.decoding.spans import Row, Span
from typedraft.engine.config import EngineConfig
from typedraft.engine.executors.cpu import CpuExecutor
from typedraft.engine.executors.local import LocalExecutor, Model
from typedraft.engine.kernels.choose import (
    checked_path,
    choose_device,
    choose_kernels,
    has_bfloat16,
    say_quantized,
)
from typedraft.engine.kernels.cpu.native import NativeKernels
from typedraft.engine.kernels.cpu.packed_cache import PackedCache
from typedraft.engine.kernels.interface import AnyKernels, CpuKernels, Precision
from typedraft.engine.kernels.stored import FLOAT_TYPES
from typedraft.engine.limits import free_memory
from typedraft.engine.models.decoder import Decoder, DecoderLoader
from typedraft.engine.models.families import Family
from typedraft.engine.models.packer import WeightPacker
from typedraft.engine.models.registry import identify
from typedraft.engine.models.shard import WHOLE, Shard
from typedraft.engine.models.spec import ModelSpec
from typedraft.engine.models.weights.checkpoint import Checkpoint
from typedraft.engine.models.weights.files import ModelFiles
from typedraft.engine.models.weights.find import find_model
from typedraft.engine.models.weights.gguf.file import GgufFile
from typedraft.engine.models.weights.lora import Adapter, Merged
from typedraft.engine.models.weights.progress import showing_progress
from typedraft.engine.models.weights.source import Weights

KV_SHARE = 0.5
"""Of the main memory that is free once the weights are loaded."""
QUANTIZED_BYTES = {"int8": 1.06, "int4": 0.6}
"""For each weight."""


@dataclass(frozen=True)
class ModelSource:
    """A model that is known to be usable, before its weights are fetched."""

    config: EngineConfig
    files: ModelFiles
    family: Family | None
    """None for a model that runs on transformers' code."""
    spec: ModelSpec
    adapter: Adapter | None

    @classmethod
    def of(cls, config: EngineConfig) -> Self:
        room = free_memory() if config.ranks == 1 else math.inf
        files = find_model(
            config.model, config.revision, trust_remote_code=config.trust_remote_code, room=room
        )
        family, spec = identify(files, config.max_model_len)
        if family is None:
            from typedraft.engine.models.fallback import inspect_fallback

            assert isinstance(files, Checkpoint)
            inspect_fallback(files, spec)
            if config.quantization:
                raise ConfigError(
                    f"{files.name!r} runs on transformers' code, which has no quantization here."
                )
        if adapter := Adapter(config.adapter) if config.adapter else None:
            adapter.check_base(files)
        return cls(config, files, family, spec, adapter)

    @property
    def identity(self) -> str:
        """Bulk checkpoints store it, so an option is added only where it is not the default."""
        config = self.config
        words = [self.files.fingerprint, config.dtype, str(config.quantization)]
        words += [f"kv={config.kv_cache_dtype}"] * (config.kv_cache_dtype != "auto")
        words += [f"adapter={self.adapter.fingerprint}"] if self.adapter else []
        return " ".join(words)

    @property
    def is_quantized(self) -> bool:
        config = self.config
        return bool(config.quantization) or (self.files.is_quantized and config.dtype != "float32")

    @property
    def dtype(self) -> str:
        return self.files.dtype if self.config.dtype == "auto" else self.config.dtype

    def choose_device(self, asked: str, index: int = 0) -> str:
        if asked == "auto" and self.is_quantized:
            say_quantized(self.files.name)
            return "cpu"
        device = choose_device(asked, index)
        return "cpu" if self._path_on(device, asked) == "cpu" else device

    def _path_on(self, device: str, asked: str) -> str:
        if device == "cpu":
            return "cpu"
        heads = {(each.heads, each.kv_heads, each.head_dim) for each in self.spec.attentions}
        shapes, eager = tuple(sorted(heads or {(2, 1, 64)})), self.config.enforce_eager
        return checked_path(asked, device, self._dtype_on(device), shapes, eager=eager)

    def _dtype_on(self, device: str) -> str:
        """A card without bfloat16 gets float16 in its place, unless the model would overflow."""
        if self.family and self.family.outgrows_float16 and self.dtype == "bfloat16":
            return "bfloat16" if has_bfloat16(device) else "float32"
        return self.dtype

    def load(self, device: str, siblings: int = 1, shard: Shard = WHOLE) -> Model:
        config, dtype = self.config, self._dtype_on(device)
        path = "graphs" if device == "cpu" else self._path_on(device, config.device)
        cache_dtype: str | None = config.kv_cache_dtype
        if cache_dtype == "auto":
            cache_dtype = "float16" if self.is_quantized and device == "cpu" else None
        native = self.family is not None
        kernels = choose_kernels(
            device, dtype, cache_dtype, native=native, siblings=siblings, path=path
        )
        self._check_memory(kernels, shard)
        if self.family is None:
            return self._load_fallback(kernels)
        if isinstance(self.files, GgufFile):
            self.files.warn_of_widening()
        weights: Weights = self.files
        if self.adapter:
            self.adapter.check_shapes(weights)
            weights = Merged(self.files, self.adapter, "float32" if config.quantization else dtype)
        with showing_progress(weights, self.files) as counted:
            weights = shard.weights(self.family.weights(counted, self.spec), self.spec)
            return shard.link(self._build(weights, kernels, shard))

    def _build(self, weights: Weights, kernels: AnyKernels, shard: Shard) -> Decoder:
        config, spec = self.config, shard.spec(self.spec)
        precision: Precision = config.quantization or (
            "exact" if config.dtype == "float32" else "fast"
        )
        # The native kernels widen 16-bit weights without loss, so float32 needs no wider copy.
        dtype = None if config.dtype in ("auto", "float32") else config.dtype
        if not isinstance(kernels, NativeKernels):
            return DecoderLoader(spec, WeightPacker(weights, kernels, precision, dtype)).load()
        sources = [*self.files.paths, *(self.adapter.paths if self.adapter else ())]
        part = (shard.rank, shard.ranks, shard.stage, shard.stages)
        cache = PackedCache(
            sources, kernels.name, f"{self.files.config} {precision} {dtype} {part}"
        )
        packer = WeightPacker(weights, kernels, precision, dtype, cache.fetch)
        decoder = DecoderLoader(spec, packer).load()
        cache.save()
        return decoder

    def _check_memory(self, kernels: AnyKernels, shard: Shard) -> None:
        """It needs only the weights' size, and so comes before their download."""
        files, device, is_native = (
            self.files,
            str(kernels.device),
            isinstance(kernels, NativeKernels),
        )
        parts = shard.ranks * shard.stages
        count = files.size_bytes / FLOAT_TYPES[files.dtype].itemsize / parts
        quantized = {name: count * size for name, size in QUANTIZED_BYTES.items()}
        if not is_native:
            needed = count * getattr(getattr(kernels, "dtype", None), "itemsize", 4)
        elif self.config.quantization and not files.is_quantized:
            needed = quantized[self.config.quantization]
        else:
            needed = files.kept_bytes / parts
        if device == "cpu":
            free = free_memory()
        else:
            import torch

            free = torch.cuda.mem_get_info(device)[0]
        if needed <= free:
            return
        advice = "Use a smaller model"
        if self.family and not files.is_quantized:
            name = next((x for x, size in quantized.items() if size <= free_memory()), None)
            way = f'quantization="{name or "int4"}" needs {quantized[name or "int4"] / 1e9:.1f} GB'
            advice = f"On a CPU, {way}, and would fit" if name else f"{advice}: even {way}"
        raise ModelError(
            f"{files.name!r} needs about {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB "
            f"are free on {device}. {advice}."
        )

    def _load_fallback(self, kernels: AnyKernels) -> Model:
        from typedraft.engine.kernels.reference import TorchOps
        from typedraft.engine.models.fallback import check_fallback, load_fallback

        assert isinstance(kernels, TorchOps) and isinstance(self.files, Checkpoint)
        model = load_fallback(self.files, self.spec, kernels, self.adapter)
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
    return block_size * model.spec.cache_width * FLOAT_TYPES[model.kernels.cache_dtype].itemsize


def affordable_blocks(model: Model, draft_bytes: int, config: EngineConfig, siblings: int) -> int:
    """A draft model gets as many blocks, of `draft_bytes` each, on top of `kv_cache_memory_bytes`.

    `siblings` processes share the main memory, and each has a GPU to itself.
    """
    size, device = block_bytes(model, config.block_size), str(model.kernels.device)
    if device == "cpu":
        free = free_memory() // siblings
        usual = int(free * KV_SHARE)
    else:
        from typedraft.engine.executors.card_memory import largest_step_bytes, memory_for_cache

        sizes = config.block_size, config.token_budget
        step = largest_step_bytes(
            model, *sizes, lambda blocks: open_executor(model, blocks, *sizes, eager=True)
        )
        free, usual = memory_for_cache(device, config.gpu_memory_utilization, step)
        context = config.max_model_len or model.spec.context
        usual = min(free, max(usual, (size + draft_bytes) * -(-context // config.block_size)))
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


def _logits_in_chunks(model: Model, tokens: list[int]) -> Logits:
    """After the last token, computed in two chunks that each follow another sequence's span."""
    executor = open_executor(model, 2, len(tokens), 2 * len(tokens))
    sampler, size = Sampler(SamplingParams(), b"", 0), model.spec.vocab_size
    last = [Row(len(tokens), bitmask.from_ids(range(size), size))]
    for start, end, rows in ((0, len(tokens) // 2, []), (len(tokens) // 2, len(tokens), last)):
        other = Span(tokens[::-1], start, end, [0], sampler)
        logits = executor.logits([other, Span(tokens, start, end, [1], sampler, rows)])
    return logits[0]
