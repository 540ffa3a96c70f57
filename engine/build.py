"""Assembles one engine, with its loop in this process."""

import contextlib
import logging

from typedraft.decoding.errors import ConfigError
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.draft_models.speculator import Speculator
from typedraft.engine.chat.tokenizer import Tokenizer
from typedraft.engine.config import EngineConfig
from typedraft.engine.core.block_pool import BlockPool
from typedraft.engine.core.loop import EngineLoop
from typedraft.engine.core.scheduler import Scheduler
from typedraft.engine.core.step import EngineCore, Executor
from typedraft.engine.executors.draft_runner import PagedDraftRunner
from typedraft.engine.handle import Engine, EngineInfo
from typedraft.engine.kernels.choose import CPU, choose_device
from typedraft.engine.loading import ModelSource, affordable_blocks, block_bytes, open_executor
from typedraft.engine.parallel.ranks import RankExecutor
from typedraft.engine.process.workers import ALONE, Placement
from typedraft.grammars.compiler import Compiler

IDLE_CACHE_TOKENS = 8192
"""Cached prefixes that a pool of the default size keeps even if that touches new main memory."""
STUCK_SECONDS, SLOWEST_FLOPS = 10.0, 20e9
"""A step is stuck once it has taken this much longer than a full one would on a slow machine."""

_log = logging.getLogger(__name__)


def build_engine(config: EngineConfig, place: Placement = ALONE) -> Engine:
    speculation, size = config.speculative_config, config.block_size
    budget = config.max_num_batched_tokens
    # Ranks choose their own, and may be on machines with other devices than this one's.
    device = (
        choose_device(config.device, place.card) if config.ranks == 1 or speculation.model else CPU
    )
    target = ModelSource.of(config)
    tokenizer = Tokenizer(target.checkpoint)
    context = config.max_model_len or target.spec.context
    if context > target.spec.context:
        raise ConfigError(
            f"max_model_len is {context}; the model's limit is {target.spec.context}."
        )
    draft = None
    if speculation.model:
        source = ModelSource.open(speculation.model, None, config.trust_remote_code)
        _check_same_tokens(tokenizer.vocabulary, Tokenizer(source.checkpoint).vocabulary)
        draft = source.load(device, "auto", speculation.quantization, place.siblings)
    identity = f"{target.checkpoint.fingerprint} {config.dtype} {config.quantization}"

    def useful(blocks: int) -> int:
        most = -(-(config.max_num_seqs * context + IDLE_CACHE_TOKENS) // size)
        return blocks if config.kv_cache_memory_bytes else min(blocks, most)

    def pool() -> BlockPool:
        keeps_all = config.kv_cache_memory_bytes or kernels == "triton"
        idle = None if keeps_all else IDLE_CACHE_TOKENS // size
        return BlockPool(blocks, size, caching=config.enable_prefix_caching, idle_limit=idle)

    with contextlib.ExitStack() as on_failure:
        executor: Executor
        if config.ranks > 1:
            executor = ranks = RankExecutor(config, target, place)
            on_failure.callback(ranks.close)
            blocks, bytes_per_block, kernels = ranks.allocate(useful)
        else:
            model = target.load(device, config.dtype, config.quantization, place.siblings)
            blocks = useful(affordable_blocks(model, draft, config, place.siblings))
            executor = open_executor(model, blocks, size, budget, eager=config.enforce_eager)
            bytes_per_block, kernels = block_bytes(model, size), model.kernels.name
        runner = None
        if draft:
            drafting = open_executor(draft, blocks, size, budget, eager=config.enforce_eager)
            runner = PagedDraftRunner(drafting, pool(), draft.spec.context, budget)
        on_failure.pop_all()
    core = EngineCore(
        Scheduler(pool(), config.max_num_seqs, budget),
        Speculator(speculation, tokenizer.vocabulary, target.spec.attention_parity, runner),
        executor,
        tokenizer.vocabulary,
        max_length=min(context, blocks * size),
        by_priority=config.scheduling_policy == "priority",
        block_bytes=bytes_per_block,
        kernels=kernels,
    )
    compiler = Compiler(tokenizer.vocabulary, config.grammar_backend)
    info = EngineInfo(identity, context, blocks * size, config.max_num_seqs)
    _log.info(
        "Loaded %s on the %s kernels, with a KV cache of %d tokens",
        *(config.model, kernels, info.kv_cache_tokens),
    )
    stuck_seconds = STUCK_SECONDS + target.checkpoint.size_bytes * budget / SLOWEST_FLOPS
    return Engine(EngineLoop(core, compiler, stuck_seconds), tokenizer, compiler, info)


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
