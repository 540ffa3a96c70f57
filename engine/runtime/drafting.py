"""Which drafter a config asks for, and its runner beside the target."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from typedraft.decoding.errors import ConfigError
from typedraft.draft_models.proposers.model import DraftRunner
from typedraft.engine.chat.tokenizer import Tokenizer
from typedraft.engine.config import EngineConfig
from typedraft.engine.core.block_pool import BlockPool
from typedraft.engine.core.step import Executor
from typedraft.engine.executors.draft_runner import PagedDraftRunner
from typedraft.engine.executors.head_runner import HeadRunner, OnStep, Watched
from typedraft.engine.executors.local import LocalExecutor, Model
from typedraft.engine.executors.translation import SameTokens, translation
from typedraft.engine.kernels.interface import CpuKernels
from typedraft.engine.models.decoder import Decoder
from typedraft.engine.models.heads import Fusing, HeadLoader
from typedraft.engine.models.heads.assistant import AssistantLoader, is_assistant
from typedraft.engine.models.heads.eagle3 import Eagle3Loader, is_eagle3
from typedraft.engine.models.heads.mtp import MtpLoader
from typedraft.engine.models.weights.checkpoint import Checkpoint
from typedraft.engine.models.weights.find import find_model
from typedraft.engine.process.workers import Placement
from typedraft.engine.runtime.device import Runtime, block_bytes, open_executor
from typedraft.engine.runtime.loading import ModelLoader

MODEL_PRECISION: Any = "int4"
HEAD_PRECISION: Any = "int8"
"""A draft model's time goes to reading its weights. A head is one layer, with little to save."""

_log = logging.getLogger(__name__)


class Drafting:
    """With no drafter. Each method is a step of building an engine, in this order."""

    taps: tuple[int, ...] = ()
    block_bytes = 0
    """What the drafter needs for each of the target's blocks."""

    def around(self, target: Model) -> Model:
        return target

    def watching(self, executor: LocalExecutor) -> Executor:
        return executor

    def runner(
        self, config: EngineConfig, blocks: int, pool: Callable[[], BlockPool]
    ) -> DraftRunner | None:
        return None


class Tapping(Drafting):
    """Drafts nothing, but shows some layers' states to one who trains a head."""

    def __init__(self, taps: tuple[int, ...], on_step: OnStep) -> None:
        self.taps, self._on_step = taps, on_step

    def watching(self, executor: LocalExecutor) -> Executor:
        return Watched(executor, self._on_step)


class _WithHead(Drafting):
    def __init__(self, loader: HeadLoader, target: ModelLoader, tokenizer: Tokenizer) -> None:
        self.taps, self._loader, self._target, self._tokenizer = (
            loader.taps,
            loader,
            target,
            tokenizer,
        )

    def around(self, target: Model) -> Model:
        assert isinstance(target, Decoder)
        config = self._target.config
        packer = self._target.packer(target.kernels)
        if config.dtype != "float32" and not target.kernels.weight_bytes:
            packer = replace(
                packer, precision=config.speculative_config.quantization or HEAD_PRECISION
            )
        head = self._head = self._loader.load(target, packer)
        self.block_bytes = (
            block_bytes(head, config.block_size) + 4 * config.block_size * head.spec.hidden_size
        )
        return Fusing(target, head.fuse)

    def watching(self, executor: LocalExecutor) -> Executor:
        config = self._target.config
        head = replace(self._head, target_caches=self._target.spec.split_cache(executor.cache))
        sizes = len(executor.cache), config.block_size, config.token_budget
        self._runner = HeadRunner(self._loader.name, head, self._tokenizer.vocabulary, *sizes)
        return Watched(executor, self._runner.on_step)

    def runner(
        self, config: EngineConfig, blocks: int, pool: Callable[[], BlockPool]
    ) -> DraftRunner:
        return self._runner


class _WithModel(Drafting):
    def __init__(
        self, config: EngineConfig, tokenizer: Tokenizer, runtime: Runtime, place: Placement
    ) -> None:
        speculation = config.speculative_config
        assert speculation.model
        own = EngineConfig(
            model=speculation.model,
            revision=speculation.revision,
            quantization=speculation.quantization,
            device=config.device,
            enforce_eager=config.enforce_eager,
            trust_remote_code=config.trust_remote_code,
        )
        source = ModelLoader.of(own)
        self._translation = _translation(tokenizer, Tokenizer(source.files, source.spec.vocab_size))
        is_native = bool(source.family) and runtime.needs.is_native and config.ranks == 1
        if is_native and not runtime.on_card and not runtime.kernels.weight_bytes:
            # On the target's threads, since two pools would spin on each other's cores.
            precision = (
                None if source.is_quantized or config.dtype == "float32" else MODEL_PRECISION
            )
            source = replace(
                source, config=replace(own, quantization=own.quantization or precision)
            )
            self._model = source.load(runtime)
        else:
            self._model = source.load(source.runtime(*place))
        self.block_bytes = block_bytes(self._model, config.block_size)

    def runner(
        self, config: EngineConfig, blocks: int, pool: Callable[[], BlockPool]
    ) -> DraftRunner:
        budget, model = config.token_budget, self._model
        executor = open_executor(
            model, blocks, config.block_size, budget, eager=config.enforce_eager
        )
        return PagedDraftRunner(executor, pool(), self._translation, model.spec.context, budget)


def drafting_for(
    target: ModelLoader, tokenizer: Tokenizer, runtime: Runtime, place: Placement
) -> Drafting:
    config = target.config
    method, name = config.speculative_config.method, config.speculative_config.model
    obstacle = _obstacle_to_heads(target, runtime)
    head: HeadLoader | None = None
    name = None if method == "mtp" and str(name) == str(config.model) else name
    if not name and (method == "mtp" or (method == "auto" and not obstacle)):
        head = built_in = MtpLoader(target.files, target.spec)
        if not built_in.exists and method == "mtp":
            raise ConfigError(
                f'{target.files.name!r} has no head for method="mtp", as Qwen3.5 has. '
                "For Gemma 4, name its assistant as the `model`."
            )
        head = head if built_in.exists else None
    elif name:
        revision = config.speculative_config.revision
        files = find_model(name, revision, trust_remote_code=config.trust_remote_code)
        if method != "eagle3" and isinstance(files, Checkpoint) and is_assistant(files.config):
            head = AssistantLoader(files, target.files, target.spec)
        elif method == "mtp":
            raise ConfigError(
                f'For method="mtp", {files.name!r} must be a checkpoint of an assistant of Gemma 4.'
            )
        elif method == "eagle3" or is_eagle3(files.config):
            if not isinstance(files, Checkpoint):
                raise ConfigError("An EAGLE-3 head is a folder with safetensors, and no GGUF file.")
            head = Eagle3Loader(files, target.files, target.spec)
    if head and obstacle:
        raise ConfigError(f"A draft head cannot run {obstacle}. Use a draft model, or lookups.")
    if head or name:
        kind = head.name if head else "draft_model"
        _log.info(
            "Drafting with %s (%s) in the steps where it pays. `llm.stats()` says which those are.",
            name or "its own head",
            kind,
        )
    if head:
        return _WithHead(head, target, tokenizer)
    return _WithModel(config, tokenizer, runtime, place) if name else Drafting()


def _obstacle_to_heads(target: ModelLoader, runtime: Runtime) -> str | None:
    if target.config.ranks > 1 or target.config.disaggregated_prefill:
        return "where a model's states are in several processes"
    if target.family is None:
        return "beside a model that runs on transformers' code"
    return (
        None
        if isinstance(runtime.kernels, CpuKernels)
        else 'on Triton\'s kernels, but only with device="cpu"'
    )


def _translation(target: Tokenizer, draft: Tokenizer) -> SameTokens:
    pairs = ((token, draft.special.get(name, -1)) for name, token in target.special.items())
    ours, theirs = target.vocabulary, draft.vocabulary
    same = {token: own for token, own in pairs if token < ours.size and 0 <= own < theirs.size}
    return translation(ours, theirs, same)
