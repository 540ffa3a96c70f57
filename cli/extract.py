"""`typedraft extract`."""

import argparse
from pathlib import Path
from typing import Any

from typedraft.cli.asking import (
    SCHEMA_HELP,
    add_request_flags,
    compiled_without_model,
    request_options,
)
from typedraft.cli.flags import Report, command, engine_arguments, positive


def add_command(commands: Any) -> None:
    parser = command(commands, "extract", _extract)
    parser.add_argument("file", type=Path, help="CSV, JSON Lines or Parquet")
    parser.add_argument("--column", required=True, help="the one that holds the text")
    parser.add_argument("--schema", required=True, help=SCHEMA_HELP)
    parser.add_argument("--out", type=Path, required=True, help="a .jsonl or .csv file")
    parser.add_argument("--key", metavar="COLUMN", help="names each row; by default, its number")
    parser.add_argument("--limit", type=positive, metavar="N", help="only the first N rows")
    add_request_flags(parser)


def _extract(arguments: argparse.Namespace) -> Report:
    """Extract a value from each row of a file. Run it again to resume."""
    from typedraft._bulk.files import Extraction
    from typedraft._bulk.rows import plan_rows
    from typedraft._llm import LLM, engine_of
    from typedraft._requests.options import read_options

    schema = compiled_without_model(arguments.schema)
    settings = read_options(None, request_options(arguments))
    job = Extraction(
        arguments.file, arguments.column, arguments.key, arguments.out, arguments.limit
    )
    model, options = engine_arguments(arguments)
    with LLM(model, **options) as llm:
        return job.run(plan_rows(engine_of(llm), settings, schema))
