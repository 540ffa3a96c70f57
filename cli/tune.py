"""`typedraft tune`."""

import argparse
import math
from pathlib import Path
from typing import Any

from typedraft._interface.calls import read_config, write_config
from typedraft.cli.flags import (
    Report,
    add_engine_flags,
    command,
    engine_arguments,
    positive,
    positive_number,
)
from typedraft.decoding.errors import ConfigError


def add_command(commands: Any) -> None:
    parser = command(commands, "tune", _tune)
    parser.add_argument("--dataset", type=Path, required=True)
    parser.add_argument(
        "--draft", nargs="+", default=[], metavar="MODEL", help="draft models to try"
    )
    parser.add_argument("--max-p99-ms", type=positive_number, default=math.inf, metavar="N")
    parser.add_argument("-n", "--count", type=positive, default=32, help="cases in each run")
    parser.add_argument("-c", "--concurrency", type=positive, default=8, help="as in production")
    parser.add_argument("--rounds", type=positive, default=2, help="runs of each setting")
    parser.add_argument("--out", type=Path, default=Path("typedraft.json"))
    add_engine_flags(parser, positional=True)


def _tune(arguments: argparse.Namespace) -> Report:
    """Search batch budgets and speculation on your own data, and write a config file."""
    from typedraft.bench.tune import engine_trial, search_space, tune
    from typedraft.bench.workload import read_cases

    if not arguments.out.parent.is_dir():
        raise ConfigError(f"The folder of --out, {arguments.out.parent}, does not exist.")
    if arguments.out.exists():
        read_config(arguments.out)  # no other kind of file is overwritten
    cases, (model, fixed) = read_cases(arguments.dataset), engine_arguments(arguments)
    model, *drafts = (
        str(Path(name).resolve()) if Path(name).is_dir() else name
        for name in (model, *arguments.draft)
    )
    trial = engine_trial(model, fixed, cases, arguments.count, arguments.concurrency)
    space = search_space(drafts, arguments.concurrency)
    free = {name: values for name, values in space.items() if name not in fixed}
    best, report = tune(trial, free, arguments.rounds, arguments.max_p99_ms)
    write_config(arguments.out, model, fixed | best)
    return {**report, "config": str(arguments.out)}
