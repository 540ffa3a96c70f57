"""The `typedraft` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from typedraft import __version__
from typedraft.cli.bench import add_bench_commands
from typedraft.cli.flags import (
    ENGINE_OPTIONS,
    Report,
    add_engine_flags,
    add_option_flag,
    command,
    engine_arguments,
    named_schema,
    positive,
)
from typedraft.decoding.errors import ConfigError, TypedraftError

SCHEMA_HELP = "a JSON Schema file, the schema itself, or module:Class"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        report: Report | None = arguments.run(arguments)
    except (TypedraftError, OSError) as error:
        print(f"typedraft: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    if report:
        print(json.dumps(report) if arguments.json else _table(report))
    return 1 if report and report.get("accepts") is False else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="typedraft", description="Typed values from a local LLM.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    generate = command(commands, "generate", _generate)
    generate.add_argument("prompt", help="the text, or - for standard input")
    generate.add_argument("--schema", help=SCHEMA_HELP)
    extract = command(commands, "extract", _extract)
    extract.add_argument("file", type=Path, help="CSV, JSON Lines or Parquet")
    extract.add_argument("--column", required=True, help="the one that holds the text")
    extract.add_argument("--schema", required=True, help=SCHEMA_HELP)
    extract.add_argument("--out", type=Path, required=True, help="a .jsonl or .csv file")
    extract.add_argument("--key", metavar="COLUMN", help="names each row; by default, its number")
    extract.add_argument("--limit", type=positive, metavar="N", help="only the first N rows")
    for asking in (generate, extract):
        asking.add_argument("--system", help="instructions for the model")
        asking.add_argument("--max-tokens", type=positive)
        asking.add_argument("--temperature", type=float)
        asking.add_argument("--seed", type=int)
        add_engine_flags(asking)

    check = command(commands, "check", _check)
    check.add_argument("schema", help=SCHEMA_HELP)
    add_option_flag(check, ENGINE_OPTIONS["grammar_backend"])
    check.add_argument("--accepts", metavar="TEXT", help="would the masks let this through?")

    serve = command(commands, "serve", _serve)
    serve.add_argument("--host", default="127.0.0.1")
    serve.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    serve.add_argument("--api-key", help="by default TYPEDRAFT_API_KEY, if that is set")
    serve.add_argument("--served-model-name", metavar="NAME")
    serve.add_argument("--describe-schema", action="store_true", help="add it to the prompt")
    serve.add_argument("--max-body-bytes", type=positive, default=8_000_000, metavar="N")
    serve.add_argument("--max-requests", type=positive, default=512, metavar="N", help="at once")
    serve.add_argument("--drain-seconds", type=positive, default=60, metavar="N")
    add_engine_flags(serve, positional=True)

    add_bench_commands(commands)
    return parser


def _table(report: Report) -> str:
    width = max(map(len, report))

    def shown(value: Any) -> str:
        if isinstance(value, list):
            return f"\n{'':{width + 2}}".join(value) or "nothing"
        return "n/a" if value is None else str(value)

    return "\n".join(f"{k.replace('_', ' '):{width}}  {shown(v)}" for k, v in report.items())


def _compiled_without_model(argument: str, backend: str = "auto") -> Any:
    """What is enforced how depends on no tokenizer, so one with a token for each byte will do."""
    from typedraft._schemas.constraint import compile_constraint
    from typedraft.decoding.vocabulary import byte_vocabulary
    from typedraft.grammars.compiler import Compiler

    return compile_constraint(Compiler(byte_vocabulary(), backend), named_schema(argument), None)


def _request_options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = ("system", "max_tokens", "temperature", "seed")
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _generate(arguments: argparse.Namespace) -> None:
    """Print one answer: validated JSON with --schema, and otherwise text."""
    from typedraft._llm import LLM

    schema = None if arguments.schema is None else _compiled_without_model(arguments.schema)
    prompt = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    model, options = engine_arguments(arguments)
    with LLM(model, **options) as llm:
        result = llm.complete(prompt, schema=schema, **_request_options(arguments))
    if result.error:
        raise result.error
    print(json.dumps(result.text) if arguments.json and schema is None else result.text)


def _extract(arguments: argparse.Namespace) -> Report:
    """Extract a value from each row of a file. Run it again to resume."""
    from typedraft._bulk.files import Extraction
    from typedraft._llm import LLM

    schema = _compiled_without_model(arguments.schema)
    job = Extraction(
        arguments.file, arguments.column, arguments.key, arguments.out, arguments.limit
    )
    model, options = engine_arguments(arguments)
    with LLM(model, **options) as llm:
        return job.run(llm._task("map", "", None, schema, _request_options(arguments)))


def _check(arguments: argparse.Namespace) -> Report:
    """Say how a schema will be enforced, with no model loaded."""
    constraint = _compiled_without_model(arguments.schema, arguments.grammar_backend or "auto")
    report: Report = {"backend": constraint.backend, "checked_after": constraint.checked_after}
    if arguments.accepts is not None:
        report["accepts"] = constraint.accepts(arguments.accepts)
    return report


def _serve(arguments: argparse.Namespace) -> None:
    """Serve a model over OpenAI's API."""
    from typedraft._engine_options import engine_config

    model, options = engine_arguments(arguments)
    config = engine_config(model, options)
    if (api_key := arguments.api_key) is None:
        api_key = os.environ.get("TYPEDRAFT_API_KEY") or None
    elif not api_key:
        raise ConfigError("--api-key is empty, which would leave the server open.")
    try:
        from typedraft.server.app import ServerOptions
        from typedraft.server.serve import serve
    except ImportError as error:
        raise ConfigError(f"{error}. Install typedraft with its `server` extra.") from None
    serving = ServerOptions(
        model_name=arguments.served_model_name or model,
        api_key=api_key,
        describe_schema=arguments.describe_schema,
        max_body_bytes=arguments.max_body_bytes,
        max_requests=arguments.max_requests,
    )
    serve(config, serving, arguments.host, arguments.port, arguments.drain_seconds)
