"""Assembles an engine from its options."""

from dataclasses import dataclass
from typing import Any

import torch

from typedraft.decoding.errors import ConfigError, ContextLengthError, ModelError
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.draft_models.speculator import Speculator
from typedraft.engine.block_pool import BlockPool
from typedraft.engine.config import EngineConfig
from typedraft.engine.core import EngineCore
from typedraft.engine.draft_runner import PagedDraftRunner
from typedraft.engine.executor import LocalExecutor
from typedraft.engine.kernels.choose import choose_kernels
from typedraft.engine.kernels.interface import AnyKernels, Precision
from typedraft.engine.limits import free_memory
from typedraft.engine.loop import EngineLoop
from typedraft.engine.models.checkpoint import Checkpoint
from typedraft.engine.models.llama import Llama, load_llama
from typedraft.engine.models.spec import ModelSpec, read_spec
from typedraft.engine.scheduler import Scheduler
from typedraft.engine.tokenizer import Tokenizer

KV_SHARE = 0.5
"""Of the memory that is free once the weights are loaded."""
IDLE_CACHE_TOKENS = 8192
"""Cached prefixes that a pool of the default size keeps even if that touches new memory."""


@dataclass(frozen=True)
class Engine:
    loop: EngineLoop
    tokenizer: Tokenizer
    context: int
    pool_tokens: int

    def check_prompt(self, length: int) -> None:
        if length >= self.context:
            raise ContextLengthError(
                f"The prompt has {length:,} tokens, and the context holds {self.context:,}, "
                "the output included. Shorten or split the prompt."
            )
        if length >= self.pool_tokens:
            raise ContextLengthError(
                f"The prompt has {length:,} tokens, and the KV cache holds {self.pool_tokens:,}, "
                "the output included. Shorten the prompt or raise kv_cache_memory_bytes."
            )


@dataclass(frozen=True)
class ModelSource:
    """All of a model but its weights."""

    checkpoint: Checkpoint
    spec: ModelSpec
    tokenizer: Tokenizer

    @classmethod
    def open(cls, checkpoint: Checkpoint) -> "ModelSource":
        spec = read_spec(checkpoint.name, checkpoint.config)
        return cls(checkpoint, spec, Tokenizer(checkpoint))

    def load(self, kernels: AnyKernels, dtype: str, quantization: str | None) -> Llama[Any, Any]:
        precision: Precision = "int8" if quantization else "exact" if dtype == "float32" else "fast"
        needed = self.checkpoint.size_bytes * (2 if kernels.name == "torch" else 1)
        if (needed := needed // (2 if quantization else 1)) > (free := free_memory()):
            raise ModelError(
                f"{self.checkpoint.name!r} needs about {needed / 1e9:.1f} GB, and "
                f'{free / 1e9:.1f} GB are free. Use a smaller model or quantization="int8".'
            )
        # The native kernels widen 16-bit weights without loss, so float32 needs no wider copy.
        storage = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(dtype)
        return load_llama(self.checkpoint, self.spec, kernels, storage, precision)


def build_engine(config: EngineConfig) -> Engine:
    speculation = config.speculative_config
    target = ModelSource.open(Checkpoint(config.model, config.revision))
    vocabulary = target.tokenizer.vocabulary
    context = config.max_model_len or target.spec.context
    if context > target.spec.context:
        raise ConfigError(
            f"max_model_len is {context}; the model's limit is {target.spec.context}."
        )
    draft = ModelSource.open(Checkpoint(speculation.model)) if speculation.model else None
    if draft:
        _check_same_tokens(vocabulary, draft.tokenizer.vocabulary)

    kernels = choose_kernels()
    model = target.load(kernels, config.dtype, config.quantization)
    draft_model = draft.load(kernels, "auto", speculation.quantization) if draft else None
    block_bytes = config.block_size * target.spec.kv_bytes_per_token
    blocks = _block_count(config, context, block_bytes, draft.spec if draft else None)
    budget = config.max_num_batched_tokens

    def paged(model: Llama[Any, Any]) -> tuple[LocalExecutor, BlockPool]:
        idle = None if config.kv_cache_memory_bytes else IDLE_CACHE_TOKENS // config.block_size
        caching = config.enable_prefix_caching
        pool = BlockPool(blocks, config.block_size, caching=caching, idle_limit=idle)
        return LocalExecutor(model, blocks, config.block_size, budget), pool

    executor, pool = paged(model)
    runner = None
    if draft_model:
        runner = PagedDraftRunner(*paged(draft_model), draft_model.spec.context, budget)
    core = EngineCore(
        Scheduler(pool, config.max_num_seqs, budget),
        Speculator(speculation, vocabulary, target.spec.attention_parity, runner),
        executor,
        vocabulary,
        max_length=min(context, blocks * config.block_size),
        by_priority=config.scheduling_policy == "priority",
        block_bytes=block_bytes,
        kernels=kernels.name,
    )
    return Engine(EngineLoop(core), target.tokenizer, context, blocks * config.block_size)


def _block_count(
    config: EngineConfig, context: int, block_bytes: int, draft: ModelSpec | None
) -> int:
    """A draft model gets as many blocks as the target, on top of `kv_cache_memory_bytes`."""
    free = free_memory()
    if (asked := config.kv_cache_memory_bytes) is not None:
        if not block_bytes <= asked <= free:
            raise ConfigError(
                f"kv_cache_memory_bytes is {asked:,}. One block takes {block_bytes:,} bytes, "
                f"and {free:,} are free."
            )
        return asked // block_bytes
    both = block_bytes + (config.block_size * draft.kv_bytes_per_token if draft else 0)
    useful = -(-(config.max_num_seqs * context + IDLE_CACHE_TOKENS) // config.block_size)
    if not (affordable := int(free * KV_SHARE) // both):
        raise ModelError("No memory is left for the KV cache. Use a smaller model.")
    return min(affordable, useful)


def _check_same_tokens(target: Vocabulary, draft: Vocabulary) -> None:
    def text_tokens(vocabulary: Vocabulary) -> dict[int, bytes]:
        return {token: piece for token, piece in enumerate(vocabulary.pieces) if piece}

    ours, theirs = text_tokens(target), text_tokens(draft)
    if different := sorted(t for t in ours.keys() | theirs.keys() if ours.get(t) != theirs.get(t)):
        token = different[0]
        raise ConfigError(
            f"The draft model's tokenizer differs from the target's in {len(different):,} tokens "
            f"({len(theirs):,} text tokens against {len(ours):,}). Id {token} is "
            f"{theirs.get(token)!r} in the draft and {ours.get(token)!r} in the target. "
            "Choose a draft model of the same family."
        )
