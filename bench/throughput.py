"""Runs a workload, at a fixed concurrency or at random arrivals, and reports on the run."""

import random
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from tqdm import tqdm

from typedraft.bench.clients import Client, Reply
from typedraft.bench.workload import Case

MAX_IN_FLIGHT = 1024


@dataclass(frozen=True)
class Outcome:
    case: Case
    reply: Reply
    seconds: float
    late: float = 0.0
    """How long after its arrival the request was sent. It is part of `seconds`."""

    @property
    def score(self) -> float | None:
        if self.reply.text is None:
            return None
        if self.case.request.get("tools"):
            return self.case.score_calls(self.reply.calls)
        return self.case.score(self.reply.text)

    @property
    def milliseconds(self) -> dict[str, float]:
        times = {"end_to_end": self.seconds}
        if first := self.reply.first_token_seconds:
            times["first_token"] = first + self.late
            times["per_token"] = (self.seconds - first - self.late) / max(self.reply.tokens - 1, 1)
        return {name: 1e3 * seconds for name, seconds in times.items()}


@dataclass(frozen=True)
class Run:
    outcomes: list[Outcome]
    seconds: float

    def throughput(self) -> dict[str, Any]:
        outcomes, seconds = self.outcomes, self.seconds
        scores = [outcome.score for outcome in outcomes]
        valid = [score for score in scores if score is not None]
        tokens = sum(outcome.reply.tokens for outcome in outcomes)
        steps = sum(outcome.reply.steps or 0 for outcome in outcomes)
        firsts = [(o.seconds, o.reply.first_token_seconds) for o in outcomes]
        decoding = sum(whole - first for whole, first in firsts if first)
        labelled = any(outcome.case.expected is not None for outcome in outcomes)
        categories: defaultdict[str, list[float]] = defaultdict(list)
        for outcome, score in zip(outcomes, scores, strict=True):
            categories[outcome.case.category].append(score or 0)
        by_category = [
            f"{name}: {statistics.fmean(each):.3f} of {len(each)}"
            for name, each in sorted(categories.items())
        ]
        return {
            "requests": len(outcomes),
            "valid": len(valid),
            "valid_per_minute": round(60 * len(valid) / seconds, 1),
            "accuracy": round(sum(valid) / len(outcomes), 3) if labelled else None,
            **({"by_category": by_category} if labelled and 1 < len(categories) <= 16 else {}),
            "output_tokens": tokens,
            "tokens_per_second": round(tokens / seconds, 1),
            "decode_tokens_per_second": round(tokens / decoding, 1) if decoding else None,
            "tokens_per_step": round(tokens / steps, 2) if steps else None,
            "seconds": round(seconds, 2),
        }

    def times(self) -> dict[str, list[float]]:
        """In milliseconds, of the requests that were answered."""
        times: defaultdict[str, list[float]] = defaultdict(list)
        for outcome in self.outcomes:
            for name, value in (
                outcome.milliseconds.items() if outcome.reply.text is not None else ()
            ):
                times[name].append(value)
        return times

    def percentiles(self) -> dict[str, float]:
        return {
            f"{name}_p{rank}_ms": round(float(np.percentile(values, rank)), 1)
            for name, values in self.times().items()
            for rank in (50, 90, 99)
        }

    def goodput(self, targets: dict[str, float]) -> float:
        """Valid results a second that met every target, given in milliseconds."""
        good = sum(
            outcome.score is not None
            and all(outcome.milliseconds.get(name, 0) <= most for name, most in targets.items())
            for outcome in self.outcomes
        )
        return round(good / self.seconds, 3)


def run_workload(
    client: Client, cases: list[Case], count: int, concurrency: int = 1, rate: float | None = None
) -> Run:
    """Times the first `count` cases, after one untimed request with the last.

    With a `rate`, they arrive as a Poisson process of so many a second, however many are waiting.
    """
    if len(cases) > 1:
        *cases, warm_up = cases
        client(warm_up)
    cases, chance = cases[:count], random.Random(0)
    gaps = [chance.expovariate(rate) if rate else 0 for _ in cases[1:]]

    def timed(case: Case, arrival: float) -> Outcome:
        time.sleep(max(0, arrival - time.perf_counter()))
        sent = time.perf_counter()
        reply, late = client(case), sent - arrival if rate else 0
        return Outcome(case, reply, time.perf_counter() - sent + late, late)

    started = time.perf_counter()
    with ThreadPoolExecutor(MAX_IN_FLIGHT if rate else concurrency) as pool:
        running = pool.map(timed, cases, accumulate(gaps, initial=started))
        outcomes = list(tqdm(running, total=len(cases), disable=None, leave=False))
    return Run(outcomes, time.perf_counter() - started)


def peak_memory_mb() -> int:
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) // 1_000_000
