"""`typedraft check`."""

import argparse
from typing import Any

from typedraft.cli.asking import SCHEMA_HELP, compiled_without_model
from typedraft.cli.flags import ENGINE_OPTIONS, Report, add_option_flag, command


def add_command(commands: Any) -> None:
    parser = command(commands, "check", _check)
    parser.add_argument("schema", help=SCHEMA_HELP)
    add_option_flag(parser, ENGINE_OPTIONS["grammar_backend"])
    parser.add_argument("--accepts", metavar="TEXT", help="would the masks let this through?")


def _check(arguments: argparse.Namespace) -> Report:
    """Say how a schema will be enforced, with no model loaded."""
    constraint = compiled_without_model(arguments.schema, arguments.grammar_backend or "auto")
    report: Report = {"backend": constraint.backend, "checked_after": constraint.checked_after}
    if arguments.accepts is not None:
        report["accepts"] = constraint.accepts(arguments.accepts)
    return report
