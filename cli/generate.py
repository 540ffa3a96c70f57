"""`typedraft generate`."""

import argparse
import json
import sys
from typing import Any

from typedraft.cli.asking import (
    SCHEMA_HELP,
    add_request_flags,
    compiled_without_model,
    request_options,
)
from typedraft.cli.flags import command, engine_arguments
from typedraft.cli.terminal import printable


def add_command(commands: Any) -> None:
    parser = command(commands, "generate", _generate)
    parser.add_argument("prompt", help="the text, or - for standard input")
    parser.add_argument("--schema", help=SCHEMA_HELP)
    parser.add_argument(
        "--image", action="append", help="a picture's file, for a model that sees; may be repeated"
    )
    add_request_flags(parser)


def _generate(arguments: argparse.Namespace) -> None:
    """Print one answer: validated JSON with --schema, and otherwise text."""
    from typedraft import LLM

    schema = None if arguments.schema is None else compiled_without_model(arguments.schema)
    prompt = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    asked, (model, options) = request_options(arguments), engine_arguments(arguments)
    with LLM(model, **options) as llm:
        result = llm.complete(prompt, schema=schema, images=arguments.image, **asked)
    if result.error:
        raise result.error
    text = json.dumps(result.text) if arguments.json and schema is None else result.text
    print(printable(text) if sys.stdout.isatty() else text)
