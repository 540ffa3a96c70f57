"""What the commands share: declaring one, and the flags that are `LLM`'s options."""

import argparse
import json
import math
import pkgutil
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from typedraft.decoding.errors import SchemaError

Report: TypeAlias = dict[str, Any]

BACKENDS = ["auto", "llguidance", "xgrammar", "outlines"]
ENGINE_FLAGS: dict[str, Callable[[str], Any]] = {
    "revision": str,
    "dtype": str,
    "quantization": str,
    "device": str,
    "max_model_len": int,
    "max_num_seqs": int,
    "max_num_batched_tokens": int,
    "block_size": int,
    "kv_cache_memory_bytes": int,
    "gpu_memory_utilization": float,
    "enable_prefix_caching": bool,
    "scheduling_policy": str,
    "grammar_backend": str,
    "tensor_parallel_size": int,
    "pipeline_parallel_size": int,
    "data_parallel_size": int,
    "distributed_executor_backend": str,
    "disaggregated_prefill": bool,
    "enforce_eager": bool,
    "trust_remote_code": bool,
    "speculative_config": json.loads,
}


def command(group: Any, name: str, run: Callable[..., Report | None]) -> argparse.ArgumentParser:
    added: argparse.ArgumentParser = group.add_parser(
        name, help=run.__doc__, description=run.__doc__
    )
    added.add_argument("--json", action="store_true", help="print one line of JSON")
    added.set_defaults(run=run)
    return added


def add_engine_flags(parser: argparse.ArgumentParser, *, positional: bool = False) -> None:
    where = "a name on the hub, or a folder"
    if positional:
        parser.add_argument("model", nargs="?", help=where)
    else:
        parser.add_argument("--model", help=where)
    group = parser.add_argument_group("engine options, as in LLM(...)")
    group.add_argument("--config", type=Path, help="from `typedraft tune`; flags override it")
    for name, convert in ENGINE_FLAGS.items():
        flag = "--" + name.replace("_", "-")
        if convert is bool:
            group.add_argument(flag, action=argparse.BooleanOptionalAction)
        else:
            group.add_argument(flag, type=convert, metavar="X")


def engine_arguments(arguments: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    from typedraft._engine_options import default_model, read_config

    model, options = read_config(arguments.config) if arguments.config else (default_model(), {})
    given = {
        name: value for name in ENGINE_FLAGS if (value := getattr(arguments, name)) is not None
    }
    return arguments.model or model, options | given


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def named_schema(argument: str) -> Any:
    """Imports `module:Class`. The SDK reads anything else, as JSON or as a path."""
    if not re.fullmatch(r"[\w.]+:[\w.]+", argument) or Path(argument).exists():
        return argument
    sys.path.insert(0, "")
    try:
        return pkgutil.resolve_name(argument)
    except (ImportError, AttributeError, ValueError) as error:
        raise SchemaError(f"Cannot import {argument!r}: {error}.") from error
