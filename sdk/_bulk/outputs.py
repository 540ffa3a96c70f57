"""A job's output file. It is written from the checkpoint's rows, and never over an edit."""

import contextlib
import csv
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from pathlib import Path

from typedraft._bulk.checkpoint import Row
from typedraft._bulk.sheet import Entry
from typedraft._files.cells import Cell

FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


class Output:
    def __init__(self, path: Path, notify: Callable[[str], object]) -> None:
        self.path, self._notify = path, notify

    def rewrite(self, rows: Iterable[Row], latest: Row | None, *, keep_edits: bool = True) -> None:
        """`latest` is the row that finished last."""
        fresh = self.path.with_name(self.path.name + ".partial")
        try:
            self._write(fresh, rows)
            if keep_edits and self.path.exists() and self._is_edited(fresh, latest):
                self._set_aside()
            os.replace(fresh, self.path)
        finally:
            fresh.unlink(missing_ok=True)

    @contextlib.contextmanager
    def appending(self) -> Iterator[Callable[[Row], object]]:
        """Shows rows as they finish, if the format lets it."""
        yield lambda row: None

    def _write(self, fresh: Path, rows: Iterable[Row]) -> None:
        raise NotImplementedError

    def _is_edited(self, fresh: Path, latest: Row | None) -> bool:
        raise NotImplementedError

    def _set_aside(self) -> None:
        names = (self.path.with_stem(f"{self.path.stem}.edited-{number}") for number in count(1))
        kept = self.path.rename(next(name for name in names if not name.exists()))
        self._notify(f"{self.path} differs from what this job wrote, so it is kept as {kept}.")


class JsonLines(Output):
    @contextlib.contextmanager
    def appending(self) -> Iterator[Callable[[Row], object]]:
        with self.path.open("a", encoding="utf-8", newline="", buffering=1) as out:
            yield lambda row: out.write(self._line(row))

    def _write(self, fresh: Path, rows: Iterable[Row]) -> None:
        with fresh.open("w", encoding="utf-8", newline="") as out:
            out.write(self._line(None))
            out.writelines(map(self._line, rows))

    def _is_edited(self, fresh: Path, latest: Row | None) -> bool:
        """Rows may be in any order, and a crash may have cut the latest one."""
        (found, tail), (wanted, _) = _sum_of_lines(self.path), _sum_of_lines(fresh)
        last = self._line(latest).encode()
        without_last = wanted - sum(hash(line + b"\n") for line in last.split(b"\n")[:-1])
        crashed = found in (without_last, 0) and last.startswith(tail)
        return not crashed and (found, tail) != (wanted, b"")

    def _line(self, row: Row | None) -> str:
        """None stands for the header."""
        if row is None:
            return ""
        row = {name: value for name, value in row.items() if name != "prompt"}
        return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n"


class Csv(JsonLines):
    def __init__(
        self,
        path: Path,
        notify: Callable[[str], object],
        header: list[str],
        entries: Callable[[Row], list[Entry]],
    ) -> None:
        super().__init__(path, notify)
        self._header, self._entries = header, entries

    def _line(self, row: Row | None) -> str:
        line = io.StringIO()
        if row is None:
            line.write("\ufeff")  # which tells a spreadsheet that the file is UTF-8
        cells = (
            [*map(Cell.of, self._header)] if row is None else [e.cell for e in self._entries(row)]
        )
        csv.writer(line).writerow(map(_as_text, cells))
        return line.getvalue()


def _as_text(cell: Cell) -> str:
    is_formula = cell.text.lstrip().startswith(FORMULA_STARTS) or cell.text.startswith(("\t", "\r"))
    text = cell.text.encode(errors="backslashreplace").decode()
    is_number = type(cell.value) in (int, float) and re.fullmatch(r"[-+.,\deE%]+", text)
    return f"'{text}" if is_formula and not is_number else text


def _sum_of_lines(path: Path) -> tuple[int, bytes]:
    """Of the hashes of the whole lines, which ignores their order. And what follows them."""
    total = 0
    with path.open("rb") as lines:
        for line in lines:
            if not line.endswith(b"\n"):
                return total, line
            total += hash(line)
    return total, b""
