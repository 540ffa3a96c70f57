"""`typedraft learn`."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from typedraft.cli.asking import add_locale_flag, compiled_without_model
from typedraft.cli.flags import Report, command, given_options, positive, positive_number
from typedraft.cli.inputs import add_input_flags, input_of

OPTIONS = ("model", "system", "epochs", "rank", "learning_rate", "seed", "device")


def add_command(commands: Any) -> None:
    parser = command(commands, "learn", _learn)
    add_input_flags(parser)
    add_locale_flag(parser)
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the adapter")
    parser.add_argument("--model", help="a name on the hub, or a folder")
    parser.add_argument("--system", help="instructions for the model")
    parser.add_argument(
        "--epochs", type=positive, metavar="N", help="by default 3 to 10, fewer for more rows"
    )
    parser.add_argument("--rank", type=positive, metavar="N", help="of the LoRA (default: 16)")
    parser.add_argument(
        "--learning-rate", type=positive_number, metavar="X", help="(default: 0.001)"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="(default: 0)")
    parser.add_argument("--device", help="auto, cpu, cuda or cuda:N (default: auto)")


def _learn(arguments: argparse.Namespace) -> Report:
    """Train a LoRA on labelled rows, for `extract --adapter`."""
    from typedraft._learning.labels import read_labels
    from typedraft._learning.learn import learn
    from typedraft._learning.rows import json_answer

    schema = compiled_without_model(arguments.schema)
    rows = read_labels(input_of(arguments), json_answer(schema), arguments.locale)
    learned = learn(rows, schema=schema, out=arguments.out, **given_options(arguments, OPTIONS))
    return asdict(learned) | {"adapter": str(learned.adapter)}
