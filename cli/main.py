"""The `typedraft` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import contextlib
import json
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from typedraft import __version__
from typedraft.cli import (
    bench,
    check,
    evaluate,
    export,
    extract,
    generate,
    learn,
    learn_draft,
    review,
    serve,
    tune,
)
from typedraft.cli.flags import Report
from typedraft.cli.terminal import notify, printable
from typedraft.decoding.errors import TypedraftError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with _interruptible():
            report: Report | None = arguments.run(arguments)
    except (TypedraftError, OSError) as error:
        notify(error)
        return 1
    except KeyboardInterrupt as interrupt:
        return 128 + int(interrupt.args[0] if interrupt.args else signal.SIGINT)
    if report:
        print(json.dumps(report) if arguments.json else printable(_table(report)))
    return int(bool(report and _says_no(report)))


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """A service manager's signal, or a closed terminal, ends a command as Ctrl-C does: with its
    output written."""

    def interrupt(number: int, frame: object) -> None:
        raise KeyboardInterrupt(number)

    with contextlib.ExitStack() as handlers:
        for number in (signal.SIGTERM, signal.SIGHUP):
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and signal.getsignal(number) == signal.SIG_DFL:  # nohup has set its own
                handlers.callback(signal.signal, number, signal.signal(number, interrupt))
        yield


def _says_no(report: Report) -> bool:
    every_row_failed = "rows" in report and 0 < report["rows"] == report["failed"]
    return every_row_failed or report.get("accepts") is False


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="typedraft", description="Typed values from a local LLM.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    for module in (
        generate,
        extract,
        review,
        export,
        evaluate,
        learn,
        learn_draft,
        check,
        serve,
        bench,
        tune,
    ):
        module.add_command(commands)
    return parser


def _table(report: Report) -> str:
    width = max(map(len, report))

    def shown(value: Any) -> str:
        if isinstance(value, dict):
            value = [f"{key}: {item}" for key, item in value.items()]
        if isinstance(value, list):
            lines = _columns(value) if value and isinstance(value[0], dict) else value
            return f"\n{'':{width + 2}}".join(lines) or "nothing"
        return "n/a" if value is None else str(value)

    return "\n".join(f"{k.replace('_', ' '):{width}}  {shown(v)}" for k, v in report.items())


def _columns(rows: list[Report]) -> list[str]:
    def cell(value: Any) -> str:
        text = json.dumps(value, ensure_ascii=False)  # which also escapes a terminal's controls
        return "-" if value is None else (text[1:-1] if isinstance(value, str) else text)[-60:]

    table = [
        [name.replace("_", " ") for name in rows[0]],
        *([*map(cell, r.values())] for r in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
