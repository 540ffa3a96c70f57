"""`typedraft learn-draft`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typedraft.cli.flags import Report, add_engine_flags, command, engine_arguments, positive_number
from typedraft.cli.terminal import notify
from typedraft.decoding.errors import ConfigError

if TYPE_CHECKING:
    from typedraft._interface.training import Asked


def add_command(commands: Any) -> None:
    parser = command(commands, "learn-draft", _learn_draft)
    parser.add_argument(
        "prompts", type=Path, help='JSON Lines of {"text": ...}, or of requests in OpenAI\'s format'
    )
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the head")
    parser.add_argument(
        "--minutes", type=positive_number, default=90, help="about how long it takes (default: 90)"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="(default: 0)")
    add_engine_flags(parser)


def _learn_draft(arguments: argparse.Namespace) -> Report:
    """Train a draft head on the model's own answers to your prompts. Run it again to resume."""
    from typedraft._interface.training import learn_draft

    prompts, (model, options) = _prompts(arguments.prompts), engine_arguments(arguments)
    budget = {"minutes": arguments.minutes, "seed": arguments.seed}
    return learn_draft(prompts, arguments.out, model, options, **budget)


def _prompts(path: Path) -> "list[Asked]":
    import json

    from typedraft._interface.calls import as_messages
    from typedraft._interface.files import guess_encoding
    from typedraft._interface.training import Asked

    prompts = []
    lines = path.read_bytes().decode(guess_encoding(path, notify)).split("\n")
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line) if line.strip() else None
            if row is not None:
                request = row.get("request", row)
                options = {key: request[key] for key in ("tools", "tool_choice") if key in request}
                if shape := (request.get("response_format") or {}).get("json_schema"):
                    options["schema"] = shape["schema"]
                prompts.append(Asked(as_messages(request.get("messages") or row["text"]), options))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ConfigError(
                f'{path}, line {number}, is no object with "text" or "messages".'
            ) from None
    return prompts
