"""The flags of the commands that read tables or documents."""

import argparse
import codecs
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typedraft.cli.asking import SCHEMA_HELP
from typedraft.cli.terminal import notify

if TYPE_CHECKING:
    from typedraft._interface.jobs import Input


def add_input_flags(parser: argparse.ArgumentParser, *, is_needed: bool = True) -> None:
    parser.add_argument(
        "file",
        type=Path,
        nargs="+" if is_needed else "*",
        help="a table (CSV, JSON, JSON Lines, .xlsx, Parquet), - for standard input, "
        "or documents, as a folder or a glob",
    )
    parser.add_argument("--schema", required=True, help=SCHEMA_HELP)
    parser.add_argument(
        "--column", action="append", default=[], help="of the text; several are joined"
    )
    parser.add_argument("--sheet", metavar="NAME", help="of a workbook; by default, the first")
    parser.add_argument("--encoding", type=_encoding, help="of the file; by default, a guess")


def add_review_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--examples", type=Path, metavar="FILE", help="labelled rows to show the model"
    )
    parser.add_argument("--html", type=_page, metavar="FILE", help="writes a page for review")
    parser.add_argument(
        "--precision",
        type=_share,
        metavar="P",
        help="accepts only rows so sure that at least this share of their values is right",
    )


def input_of(arguments: argparse.Namespace) -> "Input":
    from typedraft._interface.jobs import Input

    columns, key = [*dict.fromkeys(arguments.column)], getattr(arguments, "key", None)
    return Input(arguments.file, columns, key, arguments.sheet, arguments.encoding, notify)


def labels_in(
    path: Path | None, arguments: argparse.Namespace, schema: Any
) -> list[tuple[str, Any]]:
    """Checked here, so that a bad one is found before a model loads."""
    from typedraft._interface.files import is_unicode
    from typedraft._interface.jobs import Input, checked_rows, json_answer, read_labels

    if path is None:
        return []
    # The examples may be an output of ours, which is UTF-8 whatever the input is.
    encoding = None if path.is_file() and is_unicode(path) else arguments.encoding
    source, answer = Input([path], encoding=encoding, notify=notify), json_answer(schema)
    rows = read_labels(source, answer, arguments.locale, arguments.column)
    checked_rows(rows.items(), answer)
    return [*rows.values()]


def _share(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not between 0 and 1, as 0.95 is")
    return float(text)


def _page(name: str) -> Path:
    """So that it cannot be the input or the output, and fails before the work and not after."""
    from typedraft._interface.files import is_a_page

    if (path := Path(name)).suffix.lower() not in (".html", ".htm") or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{name!r} is no .html file in a folder that exists")
    if path.exists() and not is_a_page(path):
        raise argparse.ArgumentTypeError(f"{name!r} exists, and is no earlier review page")
    return path


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is no encoding of text") from None
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name
