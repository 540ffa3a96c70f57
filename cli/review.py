"""`typedraft review`."""

import argparse
from pathlib import Path
from typing import Any

from typedraft.cli.asking import compiled_without_model
from typedraft.cli.flags import command
from typedraft.cli.terminal import notify
from typedraft.decoding.checks import check_int


def add_command(commands: Any) -> None:
    parser = command(commands, "review", _review)
    parser.add_argument("out", type=Path, help="an output of `typedraft extract`")
    parser.add_argument("--port", type=int, default=8765, help="0 takes a free one (default: 8765)")
    parser.add_argument("--schema", help="by default the job's; a class adds its validators")


def _review(arguments: argparse.Namespace) -> None:
    """Check and correct a job's rows on a local page. What you accept becomes a file of labels."""
    from typedraft._interface.jobs import JobReview, ReviewServer

    check_int("--port", arguments.port, 0)
    review = JobReview(arguments.out, arguments.schema and compiled_without_model(arguments.schema))
    try:
        server = ReviewServer(review, arguments.port)
    except (OSError, OverflowError) as error:
        raise OSError(f"Port {arguments.port}: {error}. Choose another --port.") from None
    with server:
        notify(f"Open {server.url} in a browser. Keep that address to yourself. Ctrl-C ends this.")
        server.serve_forever()
