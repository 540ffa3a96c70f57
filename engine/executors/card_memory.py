"""How much of a card's memory the KV cache may take."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from typedraft.decoding import bitmask
from typedraft.decoding.errors import ModelError
from typedraft.decoding.params import SamplingParams
from typedraft.decoding.sampler import Sampler
from typedraft.decoding.spans import Row, Span
from typedraft.engine.executors.local import LocalExecutor, Model

CACHE_PER_WEIGHT, SMALLEST_CACHE_BYTES = 4, 2_000_000_000
"""By default the cache takes no more than so many times the weights, however large the card."""
SPARE_BYTES = 500_000_000
"""For CUDA's own needs."""


class CardMemory(NamedTuple):
    most: int
    usual: int


def memory_for_cache(device: str, utilization: float, step: int) -> CardMemory:
    """The engine's share of the card, less what it has and what the largest step needs. As in
    vLLM, other processes count only where they leave less than that."""
    own, (free, total) = torch.cuda.memory_reserved(device), torch.cuda.mem_get_info(device)
    # The graphs keep about as much again as the largest step takes.
    if (left := min(int(total * utilization) - own, free - SPARE_BYTES) - 2 * step) <= 0:
        raise ModelError(
            f"{(total - free) / 1e9:.1f} of the GPU's {total / 1e9:.1f} GB are in use, which "
            "leaves no room for the KV cache. Raise gpu_memory_utilization, or use a smaller model."
        )
    return CardMemory(left, min(left, max(CACHE_PER_WEIGHT * own, SMALLEST_CACHE_BYTES)))


def largest_step_bytes(
    model: Model, block_size: int, max_tokens: int, open_eager: Callable[[int], LocalExecutor]
) -> int:
    """By a trial. `open_eager` gives an executor with so many blocks."""
    device, length = model.kernels.device, min(max_tokens, model.spec.context)
    blocks = range(-(-length // block_size))
    mask = bitmask.from_ids([0], model.spec.vocab_size)
    rows = [Row(position + 1, mask) for position in range(length)]
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    trial = open_eager(len(blocks))
    trial.execute([Span([0] * length, 0, length, blocks, Sampler(SamplingParams(), b"", 0), rows)])
    step = torch.cuda.max_memory_allocated(device) - before
    trial.close()
    del trial
    torch.cuda.empty_cache()
    return step
