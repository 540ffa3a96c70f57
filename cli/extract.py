"""`typedraft extract`."""

import argparse
import codecs
import sys
from pathlib import Path
from typing import Any

from typedraft.cli.asking import (
    SCHEMA_HELP,
    add_request_flags,
    compiled_without_model,
    request_options,
)
from typedraft.cli.flags import Report, command, engine_arguments, positive
from typedraft.decoding.errors import ConfigError


def add_command(commands: Any) -> None:
    parser = command(commands, "extract", _extract)
    parser.add_argument("file", type=Path, help="CSV, JSON Lines or Parquet")
    parser.add_argument(
        "--column", required=True, action="append", help="the one that holds the text"
    )
    parser.add_argument("--schema", required=True, help=SCHEMA_HELP)
    parser.add_argument("--out", type=Path, required=True, help="a .jsonl or .csv file")
    parser.add_argument("--key", metavar="COLUMN", help="names each row; by default, its number")
    parser.add_argument("--encoding", type=_encoding, help="of the file; by default, a guess")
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
    [column, *further] = dict.fromkeys(arguments.column)
    if further:
        raise ConfigError(
            f"--column takes one column. Join {column} and {further[0]} into one first."
        )
    job = Extraction(
        arguments.file,
        column,
        arguments.key,
        arguments.out,
        arguments.limit,
        arguments.encoding,
        _notify,
    )
    model, options = engine_arguments(arguments)
    with LLM(model, **options) as llm:
        return job.run(plan_rows(engine_of(llm), settings, schema))


def _notify(notice: str) -> None:
    print(f"typedraft: {notice}", file=sys.stderr)


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is no encoding of text") from None
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name
