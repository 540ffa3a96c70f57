"""From a model's name to its weights on a runtime's kernels."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

from typedraft.decoding import bitmask
from typedraft.decoding.errors import ConfigError, ModelError
from typedraft.decoding.params import SamplingParams
from typedraft.decoding.sampler import Logits, Sampler
from typedraft.decoding.spans import Row, Span
from typedraft.engine.chat.tokenizer import Tokenizer
from typedraft.engine.config import EngineConfig
from typedraft.engine.executors.local import Model
from typedraft.engine.handle import Chat
from typedraft.engine.kernels.cpu.packed_cache import PackedCache
from typedraft.engine.kernels.interface import AnyKernels, CpuKernels, Precision
from typedraft.engine.kernels.stored import FLOAT_TYPES
from typedraft.engine.limits import free_memory
from typedraft.engine.models.decoder import Decoder
from typedraft.engine.models.families import Family
from typedraft.engine.models.packer import WeightPacker
from typedraft.engine.models.registry import identify
from typedraft.engine.models.shard import WHOLE, Shard
from typedraft.engine.models.spec import ModelSpec
from typedraft.engine.models.vision import Tower, Vision, open_vision
from typedraft.engine.models.weights.checkpoint import Checkpoint
from typedraft.engine.models.weights.files import ModelFiles
from typedraft.engine.models.weights.find import find_model
from typedraft.engine.models.weights.gguf.file import GgufFile
from typedraft.engine.models.weights.lora import Adapter, Changes, Merged
from typedraft.engine.models.weights.progress import showing_progress
from typedraft.engine.models.weights.source import Weights
from typedraft.engine.runtime.device import Needs, Runtime, open_executor
from typedraft.grammars.compiler import Compiler

QUANTIZED_BYTES = {"int8": 1.06, "int4": 0.6}
"""For each weight."""


@dataclass(frozen=True)
class ModelLoader:
    """A model that is known to be usable, before its weights are fetched."""

    config: EngineConfig
    files: ModelFiles
    family: Family | None
    """None for a model that runs on transformers' code."""
    spec: ModelSpec
    adapter: Adapter | None
    adapters: dict[str, Adapter]
    """Those that are not merged."""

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
            if config.adapters:
                raise ConfigError(
                    f"{files.name!r} runs on transformers' code, which can only merge one adapter."
                )
        adapter = Adapter(config.adapter) if config.adapter else None
        adapters = {name: Adapter(place) for name, place in (config.adapters or {}).items()}
        for each in filter(None, [adapter, *adapters.values()]):
            each.check_base(files)
        return cls(config, files, family, spec, adapter, adapters)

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

    @cached_property
    def vision(self) -> Vision:
        """Raises if the model cannot be shown a picture."""
        vision = open_vision(self.files, self.spec)
        needed = self.files.config.get("mm_tokens_per_image", 256)
        if self.spec.sees_ahead and needed > self.config.token_budget:
            raise ConfigError(f"For a picture, max_num_batched_tokens must be at least {needed}.")
        for adapter in filter(None, [self.adapter, *self.adapters.values()]):
            if adapter.changes_a_tower:
                raise ConfigError(
                    f"The adapter {adapter.name!r} also changes the model's vision tower, where it "
                    "is not applied. Merge it with PEFT to use it with pictures."
                )
        return vision

    def chats(self, *, lazy: bool = False) -> dict[str | None, Chat]:
        """The model's under None, and by name each adapter's that has its own template."""
        base = self.files.tokenizer_files() if self.adapters else None
        own: dict[str | None, Adapter | None] = {None: self.adapter}
        own |= {
            name: x for name, x in self.adapters.items() if base and x.chatting(base) is not base
        }
        tokenizers = {
            name: Tokenizer(self.files, self.spec.vocab_size, x, lambda: self.vision)
            for name, x in own.items()
        }
        backend = self.config.grammar_backend
        return {
            name: Chat(tokenizer, Compiler(tokenizer.vocabulary, backend, lazy=lazy))
            for name, tokenizer in tokenizers.items()
        }

    def runtime(self, card: int = 0, siblings: int = 1) -> Runtime:
        config, family = self.config, self.family
        heads = {(each.heads, each.kv_heads, each.head_dim) for each in self.spec.attentions}
        needs = Needs(
            self.files.name,
            self.files.dtype if config.dtype == "auto" else config.dtype,
            tuple(sorted(heads or {(2, 1, 64)})),
            is_quantized=self.is_quantized,
            is_native=family is not None,
            outgrows_float16=bool(family and family.outgrows_float16),
        )
        return Runtime.resolve(config, needs, card, siblings)

    def load(self, runtime: Runtime, shard: Shard = WHOLE, taps: Collection[int] = ()) -> Model:
        config, kernels, dtype = self.config, runtime.kernels, runtime.dtype
        self._check_memory(runtime, shard)
        if self.family is None:
            return self._load_fallback(kernels)
        if isinstance(self.files, GgufFile):
            self.files.warn_of_widening()
        weights: Weights = self.files
        if self.adapter:
            self.adapter.check_shapes(weights)
            weights = Merged(self.files, self.adapter, "float32" if config.quantization else dtype)
        for adapter in self.adapters.values():
            adapter.check_shapes(weights)
            adapter.check_unmerged(weights)
        with showing_progress(weights, self.files) as counted:
            decoder = shard.link(self._build(self.family, counted, kernels, shard, taps))
        if not self.spec.picture_parts:
            return decoder
        return replace(decoder, open_tower=partial(self._load_tower, weights, kernels))

    def _load_tower(self, weights: Weights, kernels: AnyKernels) -> Tower:
        """Beside Triton's kernels, it runs on plain torch on the same card."""
        if not isinstance(kernels, CpuKernels):
            from typedraft.engine.kernels.reference import TorchKernels

            kernels = TorchKernels(device=str(kernels.device))
        return self.vision.tower(WeightPacker(weights, kernels, self._precision))

    def weights(self) -> Weights:
        """Without adapters, and under the decoder's names."""
        assert self.family
        return self.family.weights(self.files, self.spec)

    def packer(self, kernels: AnyKernels) -> WeightPacker:
        return WeightPacker(self.weights(), kernels, self._precision)

    @property
    def _precision(self) -> Precision:
        return self.config.quantization or ("exact" if self.config.dtype == "float32" else "fast")

    def _build(
        self,
        family: Family,
        weights: Weights,
        kernels: AnyKernels,
        shard: Shard,
        taps: Collection[int],
    ) -> Decoder:
        def presented(source: Weights) -> Weights:
            return shard.weights(family.weights(source, self.spec), self.spec)

        config, spec = self.config, shard.spec(self.spec)
        precision = self._precision
        # The native kernels widen 16-bit weights without loss, so float32 needs no wider copy.
        dtype = None if config.dtype in ("auto", "float32") else config.dtype
        changes = {name: presented(Changes(self.files, x)) for name, x in self.adapters.items()}
        packer = WeightPacker(presented(weights), kernels, precision, dtype, changes=changes)
        if kernels.weight_bytes:
            return family.loader(spec, packer).load(taps)
        sources = [*self.files.paths, *(self.adapter.paths if self.adapter else ())]
        part = (shard.rank, shard.ranks, shard.stage, shard.stages)
        options = f"{self.files.config} {precision} {dtype} {part}"
        cache = PackedCache(sources, kernels.name, options, shared=config.data_parallel_size > 1)
        decoder = family.loader(spec, replace(packer, fetch=cache.fetch)).load(taps)
        cache.save()
        return decoder

    def _check_memory(self, runtime: Runtime, shard: Shard) -> None:
        """It needs only the weights' size, and so comes before their download."""
        files, each = self.files, runtime.kernels.weight_bytes
        parts = shard.ranks * shard.stages
        count = files.size_bytes / FLOAT_TYPES[files.dtype].itemsize / parts
        quantized = {name: count * size for name, size in QUANTIZED_BYTES.items()}
        if each:
            needed = count * each
        elif self.config.quantization and not files.is_quantized:
            needed = quantized[self.config.quantization]
        else:
            needed = files.kept_bytes / parts
        if needed <= (free := runtime.free_bytes):
            return
        advice = "Use a smaller model"
        if self.family and not files.is_quantized:
            name = next((x for x, size in quantized.items() if size <= free_memory()), None)
            way = f'quantization="{name or "int4"}" needs {quantized[name or "int4"] / 1e9:.1f} GB'
            advice = f"On a CPU, {way}, and would fit" if name else f"{advice}: even {way}"
        raise ModelError(
            f"{files.name!r} needs about {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB "
            f"are free on {runtime.device}. {advice}."
        )

    def _load_fallback(self, kernels: AnyKernels) -> Model:
        from typedraft.engine.kernels.reference import TorchOps
        from typedraft.engine.models.fallback import check_fallback, load_fallback

        assert isinstance(kernels, TorchOps) and isinstance(self.files, Checkpoint)
        model = load_fallback(self.files, self.spec, kernels, self.adapter)
        check_fallback(model, lambda tokens: _logits_in_chunks(model, tokens))
        return model


def _logits_in_chunks(model: Model, tokens: list[int]) -> Logits:
    """After the last token, computed in two chunks that each follow another sequence's span."""
    executor = open_executor(model, 2, len(tokens), 2 * len(tokens))
    sampler, size = Sampler(SamplingParams(), b"", 0), model.spec.vocab_size
    last = [Row(len(tokens), bitmask.from_ids(range(size), size))]
    for start, end, rows in ((0, len(tokens) // 2, []), (len(tokens) // 2, len(tokens), last)):
        other = Span(tokens[::-1], start, end, [0], sampler)
        logits = executor.logits([other, Span(tokens, start, end, [1], sampler, rows)])
    return logits[0]
