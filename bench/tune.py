"""Searches batch budgets and speculation on a workload. None of them changes an answer."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tqdm import tqdm

from typedraft import LLM
from typedraft.bench.clients import in_process
from typedraft.bench.throughput import run_workload
from typedraft.bench.workload import Case
from typedraft.decoding.errors import ConfigError

LEAST_GAIN = 1.03

Options: TypeAlias = dict[str, Any]
Trial: TypeAlias = Callable[[Options], tuple[float, float]]
"""Valid results a minute, and the 99th percentile of a request's milliseconds."""


@dataclass
class Candidate:
    options: Options
    speeds: list[float] = field(default_factory=list)
    p99s: list[float] = field(default_factory=list)

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)

    @property
    def p99(self) -> float:
        return statistics.median(self.p99s)

    def beats(self, other: "Candidate", max_p99: float) -> bool:
        """Meeting the latency limit comes first. A gain in speed must stand clear of the noise."""
        if max(self.p99, other.p99) > max_p99:
            comes_closer = other.p99 > max_p99 and self.p99 * LEAST_GAIN < other.p99
            return self.p99 <= max_p99 or comes_closer
        return self.speed > other.speed * LEAST_GAIN and min(self.speeds) > max(other.speeds)


def engine_trial(model: str, fixed: Options, cases: list[Case], count: int, clients: int) -> Trial:
    def trial(options: Options) -> tuple[float, float]:
        with LLM(model, **fixed | options) as llm:  # a new engine, so every cache is cold
            run = run_workload(in_process(llm), cases, count, clients)
        if not (speed := run.throughput()["valid_per_minute"]):
            raise ConfigError("No case of the dataset gave a valid result, so none can be timed.")
        return speed, run.percentiles()["end_to_end_p99_ms"]

    return trial


def search_space(drafts: Sequence[str], clients: int) -> dict[str, list[Any]]:
    speculation: list[Options] = [{"method": "none"}, {"method": "ngram"}]
    speculation += [{"model": draft, "quantization": q} for draft in drafts for q in (None, "int8")]
    return {
        "speculative_config": speculation,
        "max_num_batched_tokens": [128, 2048],
        "max_num_seqs": [n for n in (4, 16, 256) if (n < clients if n < 64 else clients > 64)],
    }


def tune(
    trial: Trial, space: dict[str, list[Any]], rounds: int, max_p99: float = math.inf
) -> tuple[Options, dict[str, Any]]:
    """One option after another. The winner then meets the defaults in runs of their own, since
    the runs that chose it also flatter it."""
    space = {name: values for name, values in space.items() if values}
    bar = tqdm(
        total=rounds * (sum(len(values) + 1 for values in space.values()) + 2),
        unit="run",
        disable=None,
    )

    def race(*each: Options) -> list[Candidate]:
        candidates = [Candidate(options) for options in each]
        for number in range(rounds):
            for candidate in candidates[:: -1 if number % 2 else 1]:
                speed, p99 = trial(candidate.options)
                candidate.speeds.append(speed)
                candidate.p99s.append(p99)
                bar.update()
        return candidates

    with bar:
        best: Options = {}
        for name, values in space.items():
            leader, *rivals = race(best, *(best | {name: value} for value in values))
            for rival in rivals:
                leader = rival if rival.beats(leader, max_p99) else leader
            best = leader.options
        finalists = race({}, best) if best else race({})
    defaults, challenger = finalists[0], finalists[-1]
    winner = challenger if challenger.beats(defaults, max_p99) else defaults
    if winner is defaults:
        verdict = "No setting beat the defaults by more than the noise, so the file keeps them."
    else:
        verdict = f"{winner.speed / defaults.speed:.2f} times the speed of the defaults."
    if winner.p99 > max_p99:
        verdict += f" No setting met {max_p99:g} ms: lower --concurrency, or use a smaller model."
    return winner.options, {
        "default_per_minute": round(defaults.speed, 1),
        "tuned_per_minute": round(winner.speed, 1),
        "default_p99_ms": round(defaults.p99),
        "tuned_p99_ms": round(winner.p99),
        "options": winner.options,
        "verdict": verdict,
    }
