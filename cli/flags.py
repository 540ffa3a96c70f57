"""What the commands share: declaring one, and the flags that are `LLM`'s options."""

import argparse
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import Field
from pathlib import Path
from typing import Any, TypeAlias, get_args

from typedraft._interface.calls import default_model, read_config
from typedraft.decoding.options import choices_of, declared
from typedraft.engine.config import EngineConfig

Report: TypeAlias = dict[str, Any]

ENGINE_OPTIONS = declared(EngineConfig)
FLAG_TYPES: dict[Any, tuple[Callable[[str], Any], str]] = {
    str: (str, "TEXT"),
    int: (int, "N"),
    float: (float, "X"),
}


def command(group: Any, name: str, run: Callable[..., Report | None]) -> argparse.ArgumentParser:
    added: argparse.ArgumentParser = group.add_parser(
        name, help=run.__doc__, description=run.__doc__
    )
    added.add_argument("--json", action="store_true", help="print one line of JSON")
    added.set_defaults(run=run)
    return added


def add_engine_flags(parser: argparse.ArgumentParser, *, positional: bool = False) -> None:
    where = "a name on the hub, a folder, a GGUF file, or owner/repo:Q4_K_M"
    if positional:
        parser.add_argument("model", nargs="?", help=where)
    else:
        parser.add_argument("--model", help=where)
    group = parser.add_argument_group("engine options, as in LLM(...)")
    group.add_argument("--config", type=Path, help="from `typedraft tune`; flags override it")
    for option in ENGINE_OPTIONS.values():
        add_option_flag(group, option)


def add_option_flag(parser: Any, option: Field[Any]) -> None:
    """The flag is None unless it is given, so that it overrides no default and no config."""
    flag, meaning = "--" + option.name.replace("_", "-"), option.metadata["meaning"]
    if isinstance(option.default, str | int | float):
        meaning += f" (default: {option.default})"
    if option.type is bool:
        parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=meaning)
    elif choices := [choice for choice in choices_of(option.type) if choice]:
        parser.add_argument(flag, metavar=f"{{{','.join(choices)}}}", help=meaning)
    else:
        kind = (get_args(option.type) or [option.type])[0]
        convert, metavar = FLAG_TYPES.get(kind, (json.loads, "JSON"))
        parser.add_argument(flag, type=convert, metavar=metavar, help=meaning)


def given_options(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def engine_arguments(
    arguments: argparse.Namespace, default_of_job: str | None = None
) -> tuple[str, dict[str, Any]]:
    model, options = read_config(arguments.config) if arguments.config else (None, {})
    options |= given_options(arguments, ENGINE_OPTIONS)
    model = arguments.model or model or default_model(options, default_of_job)
    return model, options


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)
