"""The `typedraft` command."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from typedraft import __version__
from typedraft.decoding.errors import TypedraftError

BACKENDS = ["auto", "llguidance", "xgrammar", "outlines"]
ENGINE_FLAGS: dict[str, Callable[[str], Any]] = {
    "dtype": str,
    "quantization": str,
    "revision": str,
    "max_model_len": int,
    "max_num_seqs": int,
    "max_num_batched_tokens": int,
    "block_size": int,
    "kv_cache_memory_bytes": int,
    "grammar_backend": str,
    "speculative_config": json.loads,
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        report: dict[str, Any] = arguments.run(arguments)
    except (TypedraftError, OSError) as error:
        print(f"typedraft: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    print(json.dumps(report) if arguments.json else _table(report))
    return 1 if report.get("accepts") is False else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="typedraft", description="Typed values from a local LLM.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(group: Any, name: str, run: Callable[..., Any]) -> argparse.ArgumentParser:
        added: argparse.ArgumentParser = group.add_parser(
            name, help=run.__doc__, description=run.__doc__
        )
        added.add_argument("--json", action="store_true", help="print one line of JSON")
        added.set_defaults(run=run)
        return added

    check = command(commands, "check", _check)
    check.add_argument("schema", help="a JSON Schema file, the schema itself, or module:Class")
    check.add_argument("--grammar-backend", choices=BACKENDS, default="auto")
    check.add_argument("--accepts", metavar="TEXT", help="would the masks let this through?")

    benchmarks = commands.add_parser("bench", help="Measure speed and accuracy.")
    kinds = benchmarks.add_subparsers(required=True, metavar="KIND")
    throughput = command(kinds, "throughput", _throughput)
    throughput.add_argument("--dataset", type=Path, help="JSON Lines; by default, made-up orders")
    throughput.add_argument("-n", "--count", type=_positive, default=32, help="cases to time")
    throughput.add_argument("-c", "--concurrency", type=_positive, default=1)
    peer = throughput.add_mutually_exclusive_group()
    peer.add_argument("--base-url", help="time this OpenAI-compatible server instead")
    peer.add_argument(
        "--baseline", action="store_true", help="time transformers + xgrammar instead"
    )
    kernels = command(kinds, "kernels", _kernels)
    kernels.add_argument("--context", type=_positive, default=64, help="tokens before each step")
    kernels.add_argument("--perplexity", type=Path, metavar="FILE", help="also score this text")
    accuracy = command(kinds, "accuracy", _accuracy)
    accuracy.add_argument("--dataset", type=Path, required=True)
    accuracy.add_argument("-n", "--count", type=_positive, default=100, help="cases to score")
    accuracy.add_argument("--examples", type=int, choices=range(33), default=4, metavar="N")
    schemas = command(kinds, "schemas", _schemas)
    schemas.add_argument("--dataset", type=Path, required=True)
    schemas.add_argument("-n", "--count", type=_positive, help="schemas to try; by default, all")
    schemas.add_argument("--model", help="whose tokenizer to use")
    schemas.add_argument("--grammar-backend", choices=BACKENDS, default="auto")
    for benchmark in (throughput, kernels, accuracy):
        benchmark.add_argument("--model", help="a name on the hub, or a folder")
        for name, convert in ENGINE_FLAGS.items():
            flag = "--" + name.replace("_", "-")
            benchmark.add_argument(flag, type=convert, help=f"as LLM({name}=...)")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in ENGINE_FLAGS if (value := getattr(arguments, name)) is not None}


def _table(report: dict[str, Any]) -> str:
    width = max(map(len, report))

    def shown(value: Any) -> str:
        if isinstance(value, list):
            return f"\n{'':{width + 2}}".join(value) or "nothing"
        return "n/a" if value is None else str(value)

    return "\n".join(f"{k.replace('_', ' '):{width}}  {shown(v)}" for k, v in report.items())


def _check(arguments: argparse.Namespace) -> dict[str, Any]:
    """Say how a schema will be enforced, with no model loaded."""
    from typedraft.server.check import compile_without_model

    constraint = compile_without_model(arguments.schema, arguments.grammar_backend)
    report: dict[str, Any] = {
        "backend": constraint.backend,
        "checked_after": constraint.checked_after,
    }
    if arguments.accepts is not None:
        report["accepts"] = constraint.accepts(arguments.accepts)
    return report


def _throughput(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run a workload: valid results a minute, accuracy, tokens a second and a step, memory."""
    from typedraft._llm import LLM, default_model
    from typedraft.bench import clients, workload
    from typedraft.bench.throughput import measure, peak_memory_mb

    if arguments.dataset:
        cases = workload.read_cases(arguments.dataset)
    else:
        cases = workload.made_up_cases(arguments.count + 1)
    plan = (cases, arguments.count, arguments.concurrency)
    if arguments.base_url:
        report = measure(clients.over_http(arguments.base_url, arguments.model), *plan)
        return {**report, "peak_memory_mb": None}
    if arguments.baseline:
        report = measure(clients.with_transformers(arguments.model or default_model()), *plan)
        return {**report, "peak_memory_mb": peak_memory_mb()}
    with LLM(arguments.model, **_engine_options(arguments)) as llm:
        report = measure(clients.in_process(llm), *plan)
        stats = llm.stats()
    return {
        **report,
        "peak_memory_mb": peak_memory_mb(),
        "kv_cache_mb": stats.kv_cache_bytes // 1_000_000,
        "accepted": [
            f"{name}: {counts.accepted} of {counts.drafted}"
            for name, counts in stats.acceptance_by_proposer.items()
        ],
    }


def _kernels(arguments: argparse.Namespace) -> dict[str, Any]:
    """Time bare forward passes, beside the machine's memory bandwidth."""
    from typedraft._llm import default_model
    from typedraft.bench.kernels import measure_kernels
    from typedraft.engine.config import EngineConfig

    config = EngineConfig(model=arguments.model or default_model(), **_engine_options(arguments))
    return measure_kernels(config, arguments.context, arguments.perplexity)


def _accuracy(arguments: argparse.Namespace) -> dict[str, Any]:
    """Score extraction with the SDK's own prompt and a few examples, by confidence."""
    from typedraft._llm import LLM
    from typedraft.bench.accuracy import measure_accuracy
    from typedraft.bench.workload import read_cases

    cases = read_cases(arguments.dataset)
    with LLM(arguments.model, **_engine_options(arguments)) as llm:
        return measure_accuracy(llm, cases, arguments.count, arguments.examples)


def _schemas(arguments: argparse.Namespace) -> dict[str, Any]:
    """Try the masks on schemas with valid and invalid instances, with no weights loaded."""
    from typedraft._llm import default_model
    from typedraft.bench.schemas import measure_schemas
    from typedraft.bench.workload import read_rows
    from typedraft.engine.models.checkpoint import Checkpoint
    from typedraft.engine.tokenizer import Tokenizer

    rows = [row for _, row in read_rows(arguments.dataset, "schema")][: arguments.count]
    vocabulary = Tokenizer(Checkpoint(arguments.model or default_model())).vocabulary
    return measure_schemas(rows, vocabulary, arguments.grammar_backend)
