"""Runs a workload, and reports speed beside accuracy."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tqdm import tqdm

from typedraft.bench.clients import Client
from typedraft.bench.workload import Case


def measure(client: Client, cases: list[Case], count: int, concurrency: int) -> dict[str, Any]:
    """Times the first `count` cases, after one untimed request with the last."""
    if len(cases) > 1:
        *cases, warm_up = cases
        client(warm_up)
    cases = cases[:count]
    started = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        replies = list(tqdm(pool.map(client, cases), total=len(cases), disable=None, leave=False))
    seconds = time.perf_counter() - started

    scores = [c.score(r.text) for c, r in zip(cases, replies, strict=True) if r.text is not None]
    valid = [score for score in scores if score is not None]
    tokens = sum(reply.tokens for reply in replies)
    steps = sum(reply.steps or 0 for reply in replies)
    decoding = sum(reply.decode_seconds or 0 for reply in replies)
    labelled = any(case.expected is not None for case in cases)
    return {
        "requests": len(cases),
        "concurrency": concurrency,
        "valid": len(valid),
        "valid_per_minute": round(60 * len(valid) / seconds, 1),
        "accuracy": round(sum(valid) / len(cases), 3) if labelled else None,
        "output_tokens": tokens,
        "tokens_per_second": round(tokens / seconds, 1),
        "decode_tokens_per_second": round(tokens / decoding, 1) if decoding else None,
        "tokens_per_step": round(tokens / steps, 2) if steps else None,
        "seconds": round(seconds, 2),
    }


def peak_memory_mb() -> int:
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) // 1_000_000
