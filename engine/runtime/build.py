"""Assembles one engine, with its loop in this process."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from typedraft.decoding.errors import ConfigError
from typedraft.draft_models.speculator import Speculator
from typedraft.engine.chat.tokenizer import Tokenizer
from typedraft.engine.config import EngineConfig
from typedraft.engine.core.block_pool import BlockPool
from typedraft.engine.core.loop import EngineLoop
from typedraft.engine.core.scheduler import Scheduler
from typedraft.engine.core.step import EngineCore, Executor
from typedraft.engine.handle import AdapterInfo, Engine, EngineInfo
from typedraft.engine.models.spec import ModelSpec
from typedraft.engine.process.workers import ALONE, Placement
from typedraft.engine.runtime.device import Allocation, open_executor
from typedraft.engine.runtime.drafting import Drafting, drafting_for
from typedraft.engine.runtime.loading import ModelLoader

IDLE_CACHE_TOKENS = 8192
"""Cached prefixes that a pool of the default size keeps even if that touches new main memory."""
QUANTIZED_IDLE_BYTES = 384 << 20
"""A further bound on those, for a model that was chosen to be small."""
STUCK_SECONDS, SLOWEST_FLOPS = 10.0, 20e9
"""A step is stuck once it has taken this much longer than a full one would on a slow machine."""

_log = logging.getLogger(__name__)


def build_engine(
    config: EngineConfig, place: Placement = ALONE, drafting: Drafting | None = None
) -> Engine:
    speculation, size = config.speculative_config, config.block_size
    target = ModelLoader.of(config)
    if config.ranks > 1 and config.distributed_executor_backend == "ray" and config.may_use_cards:
        # The ranks' cards need not be in this process's machine.
        runtime = replace(target, config=replace(config, device="auto")).runtime()
    else:
        runtime = target.runtime(*place)
    config = runtime.with_budgets(config)
    budget = config.token_budget
    chats = target.chats()
    tokenizer, compiler = chats[None]
    assert isinstance(tokenizer, Tokenizer)
    context = config.max_model_len or target.spec.context
    if context > target.spec.context:
        raise ConfigError(
            f"max_model_len is {context}; the model's limit is {target.spec.context}."
        )
    drafting = drafting or drafting_for(target, tokenizer, runtime, place)

    def useful(blocks: int) -> int:
        most = -(-(config.sequence_budget * context + IDLE_CACHE_TOKENS) // size)
        return blocks if config.kv_cache_memory_bytes else min(blocks, most)

    def pool() -> BlockPool:
        keeps_all = config.kv_cache_memory_bytes or cache.is_asynchronous
        idle = IDLE_CACHE_TOKENS // size
        if target.is_quantized:
            idle = min(idle, QUANTIZED_IDLE_BYTES // cache.block_bytes)
        caching = config.enable_prefix_caching
        return BlockPool(
            cache.blocks, size, caching=caching, idle_limit=None if keeps_all else idle
        )

    with contextlib.ExitStack() as on_failure:
        executor: Executor
        if config.ranks > 1:
            from typedraft.engine.parallel.ranks import RankExecutor

            executor = ranks = RankExecutor(config, target, place)
            on_failure.callback(ranks.close)
            cache = ranks.allocate(drafting.block_bytes, useful)
            runner = drafting.runner(config, cache.blocks, pool)
        else:
            model = drafting.around(target.load(runtime, taps=drafting.taps))
            blocks = useful(runtime.affordable_blocks(model, config, drafting.block_bytes))
            local = open_executor(model, blocks, size, budget, eager=config.enforce_eager)
            cache = Allocation.of(model, blocks, size)
            executor = drafting.watching(local)
            runner = drafting.runner(config, blocks, pool)
        on_failure.pop_all()
    reads = _relative_reads(target.spec) if target.spec.has_experts else None
    parity, on_card = target.spec.attention_parity, cache.is_asynchronous
    leaves = target.spec.only_attends
    speculator = Speculator(
        speculation, tokenizer.vocabulary, parity, runner, reads, on_card=on_card, leaves=leaves
    )
    core = EngineCore(
        Scheduler(pool(), config.sequence_budget, budget, whole_tiles=target.spec.sees_ahead),
        speculator,
        executor,
        tokenizer.vocabulary,
        max_length=min(context, cache.blocks * size),
        by_priority=config.scheduling_policy == "priority",
        block_bytes=cache.block_bytes,
        kernels=cache.kernels,
    )
    info = EngineInfo(
        target.identity,
        context,
        cache.blocks * size,
        config.sequence_budget,
        target.adapter.prompting if target.adapter else "",
        tuple(AdapterInfo(name, x.fingerprint, x.prompting) for name, x in target.adapters.items()),
        target.files.name,
    )
    _log.info(
        "Loaded %s on the %s kernels, with a KV cache of %d tokens",
        *(config.model, cache.kernels, info.kv_cache_tokens),
    )
    stuck_seconds = (
        STUCK_SECONDS
        + target.files.size_bytes * (4 if target.files.is_quantized else 1) * budget / SLOWEST_FLOPS
    )
    loop = EngineLoop(core, {name: chat.compiler for name, chat in chats.items()}, stuck_seconds)
    return Engine(loop, tokenizer, compiler, info, chats)


def _relative_reads(spec: ModelSpec) -> Callable[[float], float]:
    """From a table, since drafting asks for every guess."""
    tokens = np.geomspace(1, 4096, 49)
    reads = np.array([spec.weight_rows(count) for count in tokens]) / spec.weight_rows(1)
    return lambda count: float(np.interp(count, tokens, reads))
