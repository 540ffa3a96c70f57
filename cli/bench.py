"""`typedraft bench`."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typedraft.cli.flags import (
    ENGINE_OPTIONS,
    Report,
    add_engine_flags,
    add_option_flag,
    command,
    engine_arguments,
    positive,
    positive_number,
)

if TYPE_CHECKING:
    from typedraft.bench.clients import Client
    from typedraft.bench.throughput import Run
    from typedraft.bench.workload import Case

TARGETS = {
    "first_token": "--max-ttft-ms",
    "per_token": "--max-tpot-ms",
    "end_to_end": "--max-e2e-ms",
}


def add_command(commands: Any) -> None:
    benchmarks = commands.add_parser("bench", help="Measure speed and accuracy.")
    kinds = benchmarks.add_subparsers(required=True, metavar="KIND")
    throughput = command(kinds, "throughput", _throughput)
    latency = command(kinds, "latency", _latency)
    serve = command(kinds, "serve", _serve)
    for timed in (throughput, latency, serve):
        timed.add_argument("--dataset", type=Path, help="JSON Lines; by default, made-up orders")
        timed.add_argument("-n", "--count", type=positive, default=32, help="cases to time")
        timed.add_argument("--plot", type=Path, metavar="FILE", help="draw the times here")
        peer = timed.add_mutually_exclusive_group()
        peer.add_argument("--base-url", help="time this OpenAI-compatible server instead")
        peer.add_argument("--baseline", action="store_true", help="time transformers + xgrammar")
        peer.add_argument("--unconstrained", action="store_true", help="same prompts, no grammar")
    for closed_loop in (throughput, latency):
        closed_loop.add_argument("-c", "--concurrency", type=positive, default=1)
    serve.add_argument("--request-rate", type=positive_number, default=1.0, help="a second")
    for name, flag in TARGETS.items():
        serve.add_argument(flag, dest=name, type=positive_number, metavar="N", help="for goodput")

    kernels = command(kinds, "kernels", _kernels)
    kernels.add_argument("--context", type=positive, default=64, help="tokens before each step")
    kernels.add_argument("--perplexity", type=Path, metavar="FILE", help="also score this text")
    accuracy = command(kinds, "accuracy", _accuracy)
    accuracy.add_argument("--dataset", type=Path, required=True)
    accuracy.add_argument("-n", "--count", type=positive, default=100, help="cases to score")
    accuracy.add_argument("--examples", type=int, choices=range(33), default=4, metavar="N")
    schemas = command(kinds, "schemas", _schemas)
    schemas.add_argument("--dataset", type=Path, required=True)
    schemas.add_argument("-n", "--count", type=positive, help="schemas to try; by default, all")
    schemas.add_argument("--model", help="whose tokenizer to use")
    add_option_flag(schemas, ENGINE_OPTIONS["grammar_backend"])
    command(kinds, "gpu", _gpu)
    host = command(kinds, "host", _host)
    host.add_argument("--dataset", type=Path, help="JSON Lines; by default, made-up orders")
    host.add_argument("-c", "--concurrency", type=positive, default=64)
    host.add_argument("--step-ms", type=positive_number, default=6.0, help="of the simulated card")
    host.add_argument("--seconds", type=positive_number, default=5.0, help="to time")
    for benchmark in (throughput, latency, serve, kernels, accuracy, host):
        add_engine_flags(benchmark)


@contextlib.contextmanager
def _client(arguments: argparse.Namespace, extras: Report, *, stream: bool) -> Iterator["Client"]:
    """Adds to `extras` what is known of the engine after the run."""
    from typedraft import LLM
    from typedraft.bench import clients
    from typedraft.bench.throughput import peak_memory_mb

    model, options = engine_arguments(arguments)
    if arguments.base_url:
        yield clients.over_http(arguments.base_url, arguments.model, stream=stream)
    elif arguments.baseline:
        yield clients.with_transformers(model)
    else:
        with LLM(model, **options) as llm:
            yield (clients.without_masks if arguments.unconstrained else clients.in_process)(llm)
            stats = llm.stats()
        extras["kv_cache_mb"] = stats.kv_cache_bytes // 1_000_000
        extras["accepted"] = [
            f"{name}: {counts.accepted} of {counts.drafted}"
            for name, counts in stats.acceptance_by_proposer.items()
        ]
    extras["peak_memory_mb"] = None if arguments.base_url else peak_memory_mb()


def _run(
    arguments: argparse.Namespace, concurrency: int, rate: float | None, *, stream: bool
) -> tuple["Run", Report]:
    from typedraft.bench import plot
    from typedraft.bench.throughput import run_workload
    from typedraft.bench.workload import made_up_cases, read_cases

    if arguments.plot:
        plot.check_can_plot(arguments.plot)
    count, extras = arguments.count, Report()
    cases: list[Case] = (
        read_cases(arguments.dataset) if arguments.dataset else made_up_cases(count + 1)
    )
    with _client(arguments, extras, stream=stream) as client:
        run = run_workload(client, cases, count, concurrency, rate)
    if arguments.plot:
        load = f"{rate:g} requests a second" if rate else f"{concurrency} at a time"
        speed = run.throughput()["valid_per_minute"]
        plot.plot_times(arguments.plot, f"{load}: {speed:g} valid results a minute", run.times())
    return run, extras


def _throughput(arguments: argparse.Namespace) -> Report:
    """Run a workload: valid results a minute, accuracy, tokens a second and a step, memory."""
    run, extras = _run(arguments, arguments.concurrency, None, stream=False)
    return {"concurrency": arguments.concurrency, **run.throughput(), **extras}


def _latency(arguments: argparse.Namespace) -> Report:
    """Percentiles of the time to the first token, for each token, and in all."""
    run, _ = _run(arguments, arguments.concurrency, None, stream=True)
    counts = {name: run.throughput()[name] for name in ("requests", "valid", "accuracy")}
    return {"concurrency": arguments.concurrency, **counts, **run.percentiles()}


def _serve(arguments: argparse.Namespace) -> Report:
    """Send requests at random times, at a given rate: percentiles, and goodput under targets."""
    run, _ = _run(arguments, 1, arguments.request_rate, stream=True)
    targets = {name: most for name in TARGETS if (most := getattr(arguments, name))}
    return {
        "request_rate": arguments.request_rate,
        **run.throughput(),
        **run.percentiles(),
        "targets_ms": targets,
        "goodput_per_second": run.goodput(targets),
    }


def _kernels(arguments: argparse.Namespace) -> Report:
    """Time bare forward passes, beside the machine's memory bandwidth."""
    from typedraft._interface.calls import engine_config
    from typedraft.bench.kernels import measure_kernels

    config = engine_config(*engine_arguments(arguments))
    return measure_kernels(config, arguments.context, arguments.perplexity)


def _accuracy(arguments: argparse.Namespace) -> Report:
    """Score extraction with the SDK's own prompt and a few examples, by confidence."""
    from typedraft import LLM
    from typedraft.bench.accuracy import measure_accuracy
    from typedraft.bench.workload import read_cases

    cases, (model, options) = read_cases(arguments.dataset), engine_arguments(arguments)
    with LLM(model, **options) as llm:
        return measure_accuracy(llm, cases, arguments.count, arguments.examples)


def _schemas(arguments: argparse.Namespace) -> Report:
    """Try the masks on schemas with valid and invalid instances, with no weights loaded."""
    from typedraft._interface.calls import default_model
    from typedraft.bench.schemas import measure_schemas
    from typedraft.bench.workload import read_rows
    from typedraft.engine.chat.tokenizer import Tokenizer
    from typedraft.engine.config import EngineConfig
    from typedraft.engine.runtime.loading import ModelLoader

    rows = [row for _, row in read_rows(arguments.dataset, "schema")][: arguments.count]
    source = ModelLoader.of(EngineConfig(model=arguments.model or default_model()))
    vocabulary = Tokenizer(source.files, source.spec.vocab_size).vocabulary
    return measure_schemas(rows, vocabulary, arguments.grammar_backend or "auto")


def _gpu(arguments: argparse.Namespace) -> Report:
    """Time a GPU beside transformers, on random weights in the shape of a 1B Llama."""
    from typedraft.bench.gpu import measure_gpu

    return measure_gpu()


def _host(arguments: argparse.Namespace) -> Report:
    """Time the host's part of a step, beside a simulated card that replays the expected outputs."""
    from typedraft._interface.calls import engine_config
    from typedraft.bench.host import measure_host
    from typedraft.bench.workload import made_up_cases, read_cases

    cases = read_cases(arguments.dataset) if arguments.dataset else made_up_cases(200)
    config = engine_config(*engine_arguments(arguments))
    return measure_host(config, cases, arguments.concurrency, arguments.step_ms, arguments.seconds)
