"""A job's output file. It is written from the checkpoint's rows, and never over an edit."""

import contextlib
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from itertools import chain, count
from pathlib import Path

from typedraft._files.limits import library
from typedraft._files.replacing import append_whole, replacing
from typedraft._jobs.checkpoint import JobCheckpoint, Key, Row
from typedraft._jobs.columns import Entry, Sheet
from typedraft._tables.cells import Cell
from typedraft._tables.formula_guard import guarded
from typedraft.decoding.errors import ConfigError


def check_format(out: Path) -> None:
    if out.suffix.lower() not in (".jsonl", ".ndjson", ".csv", ".xlsx"):
        raise ConfigError(f"--out must end in .jsonl, .csv or .xlsx, and {out} does not.")
    if out.suffix.lower() == ".xlsx":
        library("openpyxl")


class OutputFile:
    def __init__(self, path: Path, notify: Callable[[str], object]) -> None:
        self.path, self._notify = path, notify

    def rewrite(self, checkpoint: JobCheckpoint, *, keep_edits: bool = True) -> None:
        with replacing(self.path) as fresh:
            self._write(fresh, checkpoint.rows())
            if keep_edits and self.path.exists() and self._is_edited(checkpoint):
                self.keep_a_copy("edited", "differs from what this job wrote")

    def write(self, rows: Iterable[Row]) -> None:
        with replacing(self.path) as fresh:
            self._write(fresh, rows)

    def keep_a_copy(self, label: str, why: str) -> None:
        names = (self.path.with_stem(f"{self.path.stem}.{label}-{number}") for number in count(1))
        with replacing(kept := next(name for name in names if not name.exists())) as fresh:
            shutil.copymode(self.path, fresh)
            shutil.copyfile(self.path, fresh)
        self._notify(f"{self.path} {why}, so it is kept as {kept}.")

    @contextlib.contextmanager
    def appending(self) -> Iterator[Callable[[Row], object]]:
        """Shows rows as they finish, if the format lets it."""
        yield lambda row: None

    def _write(self, fresh: Path, rows: Iterable[Row]) -> None:
        raise NotImplementedError

    def _is_edited(self, checkpoint: JobCheckpoint) -> bool:
        raise NotImplementedError


class Lines(OutputFile):
    """A row of None stands for the header."""

    @contextlib.contextmanager
    def appending(self) -> Iterator[Callable[[Row], object]]:
        with self.path.open("ab", buffering=0) as out:
            yield lambda row: append_whole(out, _encoded(self._line(row)))

    def _write(self, fresh: Path, rows: Iterable[Row]) -> None:
        with fresh.open("wb") as out:
            out.writelines(_encoded(self._line(row)) for row in chain([None], rows))

    def _is_edited(self, checkpoint: JobCheckpoint) -> bool:
        """Rows may be in any order, and a crash may have cut the latest one."""
        with self.path.open("rb") as lines:
            found, tail = _sum_of_lines(lines)
        for line in (self._line, self._stored_line):
            texts = (_encoded(line(row)) for row in chain([None], checkpoint.rows()))
            wanted, last = _sum_of_lines(texts)[0], _encoded(line(checkpoint.latest))
            crashed = found in (wanted - _sum_of_lines([last])[0], 0) and last.startswith(tail)
            if crashed or (found, tail) == (wanted, b""):
                return False
        return True

    def _line(self, row: Row | None) -> str:
        raise NotImplementedError

    def _stored_line(self, row: Row | None) -> str:
        """As earlier releases wrote it, whose outputs are no edits."""
        raise NotImplementedError


class JsonLines(Lines):
    def __init__(
        self, path: Path, notify: Callable[[str], object], text_of: Callable[[Key], str | None]
    ) -> None:
        super().__init__(path, notify)
        self._text_of = text_of

    def _line(self, row: Row | None) -> str:
        text = row and self._text_of(row["key"])
        return self._stored_line(row | {"text": text} if row and text else row)

    def _stored_line(self, row: Row | None) -> str:
        shown = {name: value for name, value in (row or {}).items() if name != "prompt"}
        return json.dumps(shown, ensure_ascii=False) + "\n" if row else ""


class Csv(Lines):
    def __init__(
        self,
        path: Path,
        notify: Callable[[str], object],
        sheet: Sheet,
        entries: Callable[[Row], list[Entry]],
    ) -> None:
        super().__init__(path, notify)
        self._header, self._newer, self._entries = sheet.header, sheet.newer, entries

    def _line(self, row: Row | None) -> str:
        texts = (_as_text(cell, inside=True) for cell in self._cells(row))
        return _joined(texts, is_header=row is None, quoted=',"\r\n;\t')

    def _stored_line(self, row: Row | None) -> str:
        named = zip(self._header, self._cells(row), strict=True)
        texts = (_as_text(cell, inside=False) for name, cell in named if name not in self._newer)
        return _joined(texts, is_header=row is None, quoted=',"\r\n')

    def _cells(self, row: Row | None) -> list[Cell]:
        return (
            [*map(Cell.of, self._header)] if row is None else [x.cell for x in self._entries(row)]
        )


def _as_text(cell: Cell, *, inside: bool) -> str:
    is_number = type(cell.value) in (int, float, Decimal) and re.fullmatch(
        r"[-+.,\deE%]+", cell.text
    )
    return cell.text if is_number else guarded(cell.text, inside=inside)


def _joined(texts: Iterable[str], *, is_header: bool, quoted: str) -> str:
    """The csv module quotes only for its own delimiter, and a spreadsheet may split at others."""
    cells = ('"{}"'.format(x.replace('"', '""')) if set(x) & set(quoted) else x for x in texts)
    return "\ufeff" * is_header + ",".join(cells) + "\r\n"  # the mark says that it is UTF-8


def _encoded(line: str) -> bytes:
    return line.encode(errors="backslashreplace")


def _sum_of_lines(texts: Iterable[bytes]) -> tuple[int, bytes]:
    """Of the hashes of the whole lines, which ignores their order. And what follows them."""
    total, tail = 0, b""
    for text in texts:
        *lines, tail = text.split(b"\n")
        total += sum(map(hash, lines))
    return total, tail
