"""Times bare forward passes against the machine's memory bandwidth, and measures perplexity."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from typedraft.decoding.errors import ConfigError
from typedraft.decoding.params import SamplingParams
from typedraft.decoding.sampler import Logits, Sampler, logprob_of
from typedraft.decoding.spans import Row, Span
from typedraft.engine.chat.tokenizer import Tokenizer
from typedraft.engine.config import EngineConfig
from typedraft.engine.runtime.device import open_executor
from typedraft.engine.runtime.loading import ModelLoader

STEP_SIZES = (1, 2, 4, 8, 16, 32, 64)
PREFILL = 256
CHUNK = 512


def measure_kernels(config: EngineConfig, context: int, text: Path | None) -> dict[str, Any]:
    """Each step verifies that many tokens of one sequence, after `context` others."""
    source = ModelLoader.of(config)
    vocabulary = Tokenizer(source.files, source.spec.vocab_size).vocabulary
    blocks = range(math.ceil((context + CHUNK) / config.block_size))
    model = source.load(source.runtime())
    executor = open_executor(model, len(blocks), config.block_size, CHUNK)
    sampler = Sampler(SamplingParams(), b"", 0)

    def run(tokens: Sequence[int], start: int, end: int, rows: int) -> list[Logits]:
        wanted = [Row(end - back, vocabulary.real_mask) for back in reversed(range(rows))]
        # As a request, so that a recurrent layer keeps its state after the context.
        return executor.logits([Span(tokens, start, end, blocks, sampler, wanted, 0, context)])

    filler = [index * 7 % vocabulary.size for index in range(context + CHUNK)]
    for start in range(0, context + 1, CHUNK):
        run(filler, start, start + CHUNK, 0)
    steps = {n: _median_seconds(run, filler, context, context + n, n) for n in STEP_SIZES}
    report: dict[str, Any] = {"kernels": model.kernels.name}
    report |= {f"step_of_{n}_ms": round(1e3 * seconds, 2) for n, seconds in steps.items()}
    report["decode_tokens_per_second"] = round(1 / steps[1], 1)
    report["prefill_tokens_per_second"] = round(
        PREFILL / _median_seconds(run, filler, 0, PREFILL, 1), 1
    )
    report["checkpoint_gb_per_second"] = round(source.files.size_bytes / steps[1] / 1e9, 1)
    memory = torch.rand(1 << 28)  # a hypervisor may merge pages that are all alike
    report["memory_gb_per_second"] = round(memory.nbytes / _median_seconds(memory.sum) / 1e9, 1)
    if text is not None:
        tokens = vocabulary.encode(text.read_bytes())
        if len(tokens) < 2:
            raise ConfigError(f"{text} has too little text to measure perplexity on.")
        losses = []
        for chunk in (tokens[at : at + CHUNK + 1] for at in range(0, len(tokens) - 1, CHUNK)):
            rows = run(chunk, 0, len(chunk) - 1, len(chunk) - 1)
            losses += [-logprob_of(t, row).logprob for t, row in zip(chunk[1:], rows, strict=True)]
        report["perplexity"] = round(math.exp(statistics.fmean(losses)), 4)
    executor.close()
    return report


def _median_seconds(work: Callable[..., object], *arguments: object) -> float:
    times: list[float] = []
    while len(times) < 5 or sum(times) < 0.6:
        started = time.perf_counter()
        work(*arguments)
        times.append(time.perf_counter() - started)
    return statistics.median(times)
