"""Reads the rows of CSV, JSON, JSON Lines, Parquet and workbook files."""

import csv
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from typedraft._files.encodings import guess_encoding
from typedraft._files.limits import OLD_OFFICE, WORKBOOK_BYTES, check_size, library, opening_bytes
from typedraft._tables.cells import Cell, Rows, TableRow
from typedraft._tables.header import find_header
from typedraft._tables.workbook import workbook_rows
from typedraft.decoding.errors import ConfigError


def table_rows(
    path: Path,
    column: str,
    *,
    sheet: str | None,
    encoding: str | None,
    notify: Callable[[str], object],
) -> Rows:
    """Those that are not empty. The header is the row that has `column`."""
    magic = opening_bytes(path)
    if magic in (b"PK\x03\x04", OLD_OFFICE):
        return workbook_rows(path, sheet, column, notify)
    if sheet is not None:
        raise ConfigError(f"--sheet is for a workbook, and {path} is none.")
    if magic.startswith(b"\x1f\x8b"):
        raise ConfigError(f"{path} is an archive. Unpack it first.")
    if magic == b"PAR1":
        return _parquet(path)
    return _text_rows(path, column, encoding or guess_encoding(path, notify), notify)


def _parquet(path: Path) -> Rows:
    pyarrow, parquet = library("pyarrow", "parquet"), library("pyarrow.parquet", "parquet")
    try:
        batches = parquet.ParquetFile(path).iter_batches(1024)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield _of_object(path, f"row {number}", row)
    except pyarrow.ArrowException as error:
        raise ConfigError(f"{path} is damaged: {error}") from error


def _text_rows(path: Path, column: str, encoding: str, notify: Callable[[str], object]) -> Rows:
    try:
        with path.open(encoding=encoding) as file:
            opening = file.read(4096).lstrip()
        is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
        if not opening:
            raise ConfigError(f"{path} is empty.")
        if opening.startswith("[") and (is_json or opening[1:].lstrip().startswith("{")):
            yield from _json_array(path, encoding)
        elif opening.startswith("{") or is_json:
            with path.open(encoding=encoding, newline="\n") as file:
                yield from _json_lines(path, file)
        else:
            with path.open(encoding=encoding, newline="") as file:
                yield from _delimited(path, file, column, notify)
    except UnicodeError as error:
        raise ConfigError(f"{path} is not valid {encoding} ({error}). See --encoding.") from None


def _json_array(path: Path, encoding: str) -> Rows:
    check_size(path, WORKBOOK_BYTES)  # it is read at once
    text = path.read_text(encoding)
    try:
        rows = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not JSON ({error}).") from None
    for number, row in enumerate(rows, 1):
        yield _of_object(path, f"item {number}", row)


def _json_lines(path: Path, lines: Iterable[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise ConfigError(
                    f"{path}, line {number}, is not JSON ({error}). Each line must be one object, "
                    "or the file one array."
                ) from None
            yield _of_object(path, f"line {number}", row)


def _of_object(path: Path, place: str, row: Any) -> TableRow:
    if not isinstance(row, dict):
        raise ConfigError(f"{path}, {place}, is not a JSON object.")
    return TableRow(place, [*row], [*map(Cell.of, row.values())])


def _delimited(path: Path, file: TextIO, column: str, notify: Callable[[str], object]) -> Rows:
    csv.field_size_limit(min(sys.maxsize, 1 << 30))
    delimiter, skipped, header = find_header(path, file, column)
    file.seek(0)
    for _ in range(skipped):
        file.readline()
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for each in file:
            taken.append(each.rstrip("\r\n"))
            yield each

    line = skipped + 1
    try:
        for row in csv.reader(lines(), delimiter=delimiter, strict=True, skipinitialspace=True):
            if any(cell.strip() for cell in row[len(header) :]):
                raise ConfigError(
                    f"{path}, line {line}, has {len(row)} cells, and the header has {len(header)}. "
                    f"A text that holds {delimiter!r} needs quotes around it."
                )
            rows, literal = [row], [each.split(delimiter) for each in taken]
            if len(header) > 1 and len(taken) > 1 and {*map(len, literal)} == {len(header)}:
                where = f"{path}, lines {line} to {line + len(taken) - 1},"
                if delimiter == "\t":  # texts hardly hold tabs, and many programs never quote
                    notify(f"{where} stand between two stray quotes, and are read as rows.")
                    rows = literal
                elif any(map(_are_alike, zip(*literal, strict=True))):
                    notify(f"{where} look like rows, but stand in quotes, and so are one row.")
            for number, cells in enumerate(rows, line):
                if any(cell.strip() for cell in cells):
                    yield TableRow(f"line {number}", header, [*map(Cell.of, cells)])
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        raise ConfigError(f"{path}, from line {line}, has a stray quote ({error}).") from None


def _are_alike(cells: Iterable[str]) -> bool:
    """As the ids, dates or labels of one column are."""
    return len({re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", cell)) for cell in cells}) == 1
