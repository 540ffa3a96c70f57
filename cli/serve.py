"""`typedraft serve`."""

import argparse
import json
import os
from typing import Any

from typedraft._interface.calls import engine_config
from typedraft.cli.asking import add_locale_flag
from typedraft.cli.flags import add_engine_flags, command, engine_arguments, positive
from typedraft.decoding.errors import ConfigError


def add_command(commands: Any) -> None:
    parser = command(commands, "serve", _serve)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    parser.add_argument("--api-key", help="by default TYPEDRAFT_API_KEY, if that is set")
    parser.add_argument("--served-model-name", metavar="NAME")
    parser.add_argument(
        "--lora-modules",
        nargs="+",
        type=_lora_module,
        default=[],
        metavar="NAME=PATH",
        help="adapters that a request picks as its model",
    )
    parser.add_argument("--enable-lora", action="store_true", help="vLLM needs it; it does nothing")
    parser.add_argument("--describe-schema", action="store_true", help="add it to the prompt")
    add_locale_flag(parser)
    parser.add_argument(
        "--allowed-origins",
        type=_listed,
        default=(),
        metavar="URLS",
        help="web pages that may call the server: with commas between, or a JSON list",
    )
    parser.add_argument(
        "--allowed-hosts",
        type=_listed,
        metavar="NAMES",
        help="names that the server answers to beside localhost, such as a reverse proxy's",
    )
    parser.add_argument("--max-body-bytes", type=positive, default=8_000_000, metavar="N")
    parser.add_argument("--max-requests", type=positive, default=512, metavar="N", help="at once")
    parser.add_argument("--drain-seconds", type=positive, default=60, metavar="N")
    parser.add_argument("--log-level", choices=["info", "warning", "error"], default="info")
    add_engine_flags(parser, positional=True)


def _serve(arguments: argparse.Namespace) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs."""
    if modules := arguments.lora_modules:
        arguments.adapters = {**(arguments.adapters or {}), **dict(modules)}
    model, options = engine_arguments(arguments)
    config = engine_config(model, options)
    names = [
        arguments.served_model_name or model,
        *(dict(modules).keys() ^ (config.adapters or {})),
    ]
    names += [name for name, _ in modules]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"Two models or adapters have the name {twice[0]!r}.")
    if (api_key := arguments.api_key) is None:
        api_key = os.environ.get("TYPEDRAFT_API_KEY") or None
    elif not api_key:
        raise ConfigError("--api-key is empty, which would leave the server open.")
    try:
        from typedraft.server.app import ServerOptions
        from typedraft.server.log import logging_to_stderr
        from typedraft.server.serve import serve
    except ImportError as error:
        raise ConfigError(f"{error}. Install typedraft with its `server` extra.") from None
    serving = ServerOptions(
        model_name=arguments.served_model_name or model,
        api_key=api_key,
        describe_schema=arguments.describe_schema,
        locale=arguments.locale,
        max_body_bytes=arguments.max_body_bytes,
        max_requests=arguments.max_requests,
        allowed_origins=arguments.allowed_origins,
        allowed_hosts=arguments.allowed_hosts,
    )
    with logging_to_stderr(arguments.log_level):
        serve(config, serving, arguments.host, arguments.port, arguments.drain_seconds)


def _lora_module(text: str) -> tuple[str, str]:
    """In either of vLLM's spellings."""
    match json.loads(text) if text.startswith("{") else text.partition("="):
        case {"name": str(name), "path": str(path)} | (name, "=", path):
            return name, path
    raise argparse.ArgumentTypeError(f"{text!r} is not NAME=PATH")


def _listed(text: str) -> tuple[str, ...]:
    listed = json.loads(text) if text.startswith("[") else text.split(",")
    return tuple(str(origin).strip().rstrip("/") for origin in listed)
