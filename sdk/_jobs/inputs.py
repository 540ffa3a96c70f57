"""What a command was pointed at, as keyed records: a table, standard input, or documents."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from typedraft._documents.document import Document
from typedraft._documents.html import is_a_page
from typedraft._documents.read import SUFFIXES, read_document
from typedraft._files.limits import MissingExtraError
from typedraft._jobs.folders import files_of, folder_of, is_glob
from typedraft._tables.cells import Cell, TableRow
from typedraft._tables.formats import table_rows
from typedraft._tables.header import find_column
from typedraft.decoding.errors import ConfigError

STANDARD_INPUT = Path("-")


class Record(NamedTuple):
    key: str | int
    text: str
    cells: dict[str, Cell]
    """All of a table's row, by column."""
    place: str
    """For messages: the file, and where in it."""
    error: str | None = None
    """Why a document has no text."""
    document: Document | None = None


@dataclass(frozen=True)
class Input:
    paths: Sequence[Path]
    columns: Sequence[str] = ()
    key: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    notify: Callable[[str], object] = field(default=lambda notice: None)
    remember: Callable[[Path, Callable[[Path], Document]], Document] = lambda path, read: read(path)
    """May give an earlier reading of a file."""

    @property
    def is_table(self) -> bool:
        """A .txt file is a table only if a column is named."""
        first, *others = self.paths
        is_document = first.suffix.lower() in SUFFIXES and not (
            self.columns and first.suffix.lower() == ".txt"
        )
        return not (others or is_document or first.is_dir() or is_glob(first))

    def records(self) -> Iterator[Record]:
        """Without a `key` column, a table's rows are numbered from 1."""
        if self.is_table:
            return self._rows()
        if self.columns or self.key or self.sheet:
            raise ConfigError(
                "--column, --key and --sheet are for one table, and not for documents."
            )
        return self._documents()

    def _rows(self) -> Iterator[Record]:
        with _as_a_file(self.paths[0]) as path:
            if not self.columns and self.paths[0] == STANDARD_INPUT:
                yield Record(
                    1, read_document(path, self.encoding, self.notify).text, {}, "The input"
                )
                return
            if not self.columns:
                path.stat()
                raise ConfigError(f"Name the column of {path} that holds the text, with --column.")
            options = {"sheet": self.sheet, "encoding": self.encoding}
            rows = table_rows(path, self.columns[0], notify=self.notify, **options)
            for number, row in enumerate(rows, 1):
                yield self._record(f"{self.paths[0]}, {row.place}", number, row)

    def _record(self, place: str, number: int, row: TableRow) -> Record:
        cells = [*row.cells, *[Cell.of("")] * len(row.header)]
        texts = {}
        for name in self.columns:
            cell = cells[index := find_column(f"{place},", row.header, name)]
            if isinstance(cell.value, dict | list | bytes):
                raise ConfigError(f"{place}: {name} holds {cell.value!r:.60}, which is not text.")
            texts[row.header[index].strip()] = cell.text
        text = "\n\n".join(f"{name}: {text}" for name, text in texts.items() if text.strip())
        key: str | int = number
        if self.key:
            cell = cells[find_column(f"{place},", row.header, self.key)]
            is_json_integer = type(cell.value) is int and not cell.number_format
            if (key := cell.value if is_json_integer else cell.text.strip()) == "":
                raise ConfigError(f"{place}: the key, {self.key}, is empty.")
        by_name = dict(zip(_distinct(row.header), cells, strict=False))
        return Record(key, text if len(texts) > 1 else "".join(texts.values()), by_name, place)

    def _documents(self) -> Iterator[Record]:
        read = partial(read_document, encoding=self.encoding, notify=self.notify)
        for key, path in self.documents().items():
            try:
                document = self.remember(path, read)
                yield Record(key, document.text, {}, str(path), document=document)
            except MissingExtraError:
                raise
            except ConfigError as error:
                yield Record(key, "", {}, str(path), str(error))

    def documents(self) -> dict[str, Path]:
        """By their path from the folder that they share, in the order of that."""
        files = (file for path in self.paths for file in files_of(path, self.notify))
        found = {Path(os.path.abspath(file)) for file in files if not _is_review(file)}
        root = os.path.commonpath([os.path.abspath(folder_of(path)) for path in self.paths])
        kinds = Counter(path.suffix.lower() or "no suffix" for path in found)
        if skipped := [
            f"{kind} ({n:,})" for kind, n in sorted(kinds.items()) if kind not in SUFFIXES
        ]:
            self.notify(f"These are not read as documents: {', '.join(skipped)}.")
        keyed = {p.relative_to(root).as_posix(): p for p in found if p.suffix.lower() in SUFFIXES}
        if not keyed:
            raise ConfigError(f"{self.paths[0]} has no document: none of {', '.join(SUFFIXES)}.")
        return dict(sorted(keyed.items()))


def _is_review(path: Path) -> bool:
    is_html = path.suffix.lower() in (".html", ".htm") and os.access(path, os.R_OK)
    return is_html and bool(path.stat().st_size) and is_a_page(path)


def _distinct(header: Sequence[str]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for name in map(str.strip, header):
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name} ({seen[name]})"


@contextlib.contextmanager
def _as_a_file(path: Path) -> Iterator[Path]:
    """The readers go back and forth, which a pipe cannot."""
    if path != STANDARD_INPUT:
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        with (copy := Path(folder, "standard input.txt")).open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        yield copy
