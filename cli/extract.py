"""`typedraft extract`."""

import argparse
import contextlib
import shlex
from itertools import starmap
from pathlib import Path
from typing import Any

from typedraft.cli.asking import add_request_flags, compiled_without_model, request_options
from typedraft.cli.flags import Report, command, engine_arguments, positive
from typedraft.cli.inputs import add_input_flags, add_review_flags, input_of, labels_in

SHARED_OPTIONS = ("device", "quantization")
"""Of the engine, that hold for the larger model too."""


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
    parser.add_argument(
        "--allow-unread", action="store_true", help="goes on where part of a document is not read"
    )
    add_review_flags(parser)
    parser.add_argument(
        "--labels",
        type=Path,
        metavar="FILE",
        help="rows that were not learnt from, for --precision; by default, an adapter's own",
    )
    parser.add_argument("--escalate-to", metavar="MODEL", help="answers the unsure rows")
    parser.add_argument("--escalate-quantization", choices=("int8", "int4"), help="of that model")
    add_request_flags(parser)


def _extract(arguments: argparse.Namespace) -> Report:
    """Extract a value from each row of a table, or each document. Run it again to resume."""
    from typedraft import LLM
    from typedraft._interface.calls import default_model_of, engine_of, read_options
    from typedraft._interface.jobs import Extraction, checkpoint_of, review_of_row, write_page

    def write_html(rows: Any) -> None:
        hint = f"To correct a value, run: typedraft review {shlex.quote(str(arguments.out))}"
        write_page(arguments.html, arguments.out.name, starmap(review_of_row, rows), hint)

    schema = compiled_without_model(arguments.schema)
    examples, labels = (
        labels_in(x, arguments, schema) for x in (arguments.examples, arguments.labels)
    )
    own = {"examples": examples, "allow_unread": arguments.allow_unread}
    settings = read_options(None, request_options(arguments) | own)
    model, options = engine_arguments(arguments, default_model_of(checkpoint_of(arguments.out)))
    job = Extraction(input_of(arguments), arguments.out, arguments.limit)
    with contextlib.closing(job), LLM(model, **options) as llm, contextlib.ExitStack() as stack:
        larger = None
        if arguments.escalate_to:
            shared = {name: options[name] for name in SHARED_OPTIONS if name in options}
            if quantization := arguments.escalate_quantization:
                shared["quantization"] = quantization
            larger = engine_of(stack.enter_context(LLM(arguments.escalate_to, **shared)))
        accepting = {"precision": arguments.precision, "labels": labels, "larger": larger}
        own = {"retry_failed": arguments.retry_failed, "on_rows": arguments.html and write_html}
        return job.run(engine_of(llm), settings, schema, **own, **accepting)
