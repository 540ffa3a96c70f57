"""What the commands that take a schema, or ask a model, have in common."""

import argparse
import pkgutil
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typedraft.cli.flags import add_engine_flags, add_option_flag, given_options
from typedraft.decoding.errors import ConfigError, SchemaError
from typedraft.decoding.options import declared
from typedraft.decoding.params import SamplingParams

if TYPE_CHECKING:
    from typedraft import Constraint

SCHEMA_HELP = "a JSON Schema file, the schema itself, or module:Class"
LOCALE_HELP = "of the texts, such as de_DE: it settles spellings such as 03.04.2026 and 1.234"
SAMPLING_FLAGS = ("max_tokens", "temperature", "seed")


def add_request_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", help="instructions for the model")
    add_locale_flag(parser)
    for name in SAMPLING_FLAGS:
        add_option_flag(parser, declared(SamplingParams)[name])
    add_engine_flags(parser)


def add_locale_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--locale", type=_locale, help=LOCALE_HELP)


def _locale(name: str) -> str:
    from typedraft.grammars.spellings.conventions import checked_locale

    try:
        return checked_locale(name)
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def request_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Checked here, so that a bad one is found before a model loads."""
    sampling = given_options(arguments, SAMPLING_FLAGS)
    SamplingParams(**sampling)
    return sampling | given_options(arguments, ["system", "locale"])


def compiled_without_model(argument: str, backend: str = "auto") -> "Constraint[Any]":
    """What is enforced how depends on no tokenizer, so one with a token for each byte will do."""
    from typedraft import Constraint
    from typedraft._interface.calls import compile_schema
    from typedraft.decoding.vocabulary import byte_vocabulary
    from typedraft.grammars.compiler import Compiler

    compiler = Compiler(byte_vocabulary(), backend)
    return Constraint(compile_schema(compiler, _named_schema(argument), None))


def _named_schema(argument: str) -> Any:
    """Imports `module:Class`. The SDK reads anything else, as JSON or as a path."""
    if not re.fullmatch(r"[\w.]+:[\w.]+", argument) or Path(argument).exists():
        return argument
    sys.path.insert(0, "")
    try:
        return pkgutil.resolve_name(argument)
    except (ImportError, AttributeError, ValueError) as error:
        raise SchemaError(f"Cannot import {argument!r}: {error}.") from error
