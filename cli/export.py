"""`typedraft export`."""

import argparse
from pathlib import Path
from typing import Any

from typedraft.cli.asking import compiled_without_model
from typedraft.cli.flags import Report, command
from typedraft.cli.terminal import notify


def add_command(commands: Any) -> None:
    parser = command(commands, "export", _export)
    parser.add_argument("job", type=Path, help="an output of `typedraft extract`")
    parser.add_argument("--out", type=Path, required=True, help="a .jsonl, .csv or .xlsx file")
    parser.add_argument("--schema", help="by default the job's; a class adds its validators")


def _export(arguments: argparse.Namespace) -> Report:
    """Write a job's table with the corrections of its review, and a column `checked`."""
    from typedraft._interface.jobs import JobReview, export

    schema = arguments.schema and compiled_without_model(arguments.schema)
    return export(JobReview(arguments.job, schema), arguments.out, notify)
