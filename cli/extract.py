"""`typedraft extract`."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

from typedraft.cli.asking import add_request_flags, compiled_without_model, request_options
from typedraft.cli.flags import Report, command, engine_arguments, positive
from typedraft.cli.inputs import add_input_flags, add_review_flags, examples_of, input_of


def add_command(commands: Any) -> None:
    parser = command(commands, "extract", _extract)
    add_input_flags(parser)
    parser.add_argument("--out", type=Path, required=True, help="a .jsonl, .csv or .xlsx file")
    parser.add_argument("--key", metavar="COLUMN", help="names each row; by default, its number")
    parser.add_argument("--limit", type=positive, metavar="N", help="only the first N rows")
    parser.add_argument(
        "--retry-failed",
        action="store_true",
        help="runs failed rows again; --max-tokens may differ",
    )
    add_review_flags(parser)
    add_request_flags(parser)


def _extract(arguments: argparse.Namespace) -> Report:
    """Extract a value from each row of a table, or each document. Run it again to resume."""
    from typedraft._bulk.files import Extraction, checkpoint_of
    from typedraft._llm import LLM, engine_of
    from typedraft._requests.options import read_options
    from typedraft._stored import default_model_of

    schema = compiled_without_model(arguments.schema)
    examples = {"examples": examples_of(arguments, schema)}
    settings = read_options(None, request_options(arguments) | examples)
    model, options = engine_arguments(arguments, default_model_of(checkpoint_of(arguments.out)))
    job = Extraction(input_of(arguments), arguments.out, arguments.limit)
    with contextlib.closing(job), LLM(model, **options) as llm:
        retry, html = arguments.retry_failed, arguments.html
        return job.run(engine_of(llm), settings, schema, retry_failed=retry, html=html)
