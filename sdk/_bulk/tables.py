"""Reads keys and texts from CSV, JSON Lines and Parquet files, as people save them."""

import csv
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO, TypeAlias

import chardet

from typedraft._bulk.header import find_column, find_header
from typedraft.decoding.errors import ConfigError

ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949"),
]
"""Those that are guessed. The longer the list, the worse the guesses on short files."""

Cells: TypeAlias = tuple[str, list[Any]]
"""Where a row is, and its cells in the columns that were asked for."""


def guess_encoding(path: Path) -> str | None:
    """None for Parquet."""
    with path.open("rb") as file:
        magic = file.read(4)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0") or magic.startswith(b"\x1f\x8b"):
        raise ConfigError(f"{path} is a workbook or an archive. Save it as CSV.")
    if magic == b"PAR1":
        return None
    data = path.read_bytes()
    found = chardet.detect(
        data,
        max_bytes=len(data) + 1,
        include_encodings=ENCODINGS,
        compat_names=False,
        prefer_superset=False,
    )
    if found["encoding"] is None:
        raise ConfigError(f"{path} does not look like text. If it is, name its --encoding.")
    return found["encoding"]


def read_table(
    path: Path, column: str, key: str | None, encoding: str | None
) -> Iterator[tuple[str | int, str]]:
    """Without a `key` column, rows are numbered from 1. Empty rows do not count."""
    names = [column] if key is None else [column, key]
    rows = _text_rows(path, names, encoding) if encoding else _parquet(path, names)
    for number, (place, (text, *keys)) in enumerate(rows, 1):
        if isinstance(text, dict | list | bytes):
            raise ConfigError(f"{path}, {place}: {column} holds {text!r:.60}, which is not text.")
        text = "" if text is None else str(text).replace("\r\n", "\n").strip()
        if not keys:
            yield number, text
        elif keys[0] is None or not str(keys[0]).strip():
            raise ConfigError(f"{path}, {place}: the key, {key}, is empty.")
        else:
            yield keys[0] if type(keys[0]) is int else str(keys[0]).strip(), text


def _parquet(path: Path, names: list[str]) -> Iterator[Cells]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise ConfigError("Parquet needs pyarrow. Install typedraft's `parquet` extra.") from None
    try:
        file = parquet.ParquetFile(path)
        header = file.schema_arrow.names
        columns = [header[find_column(path, header, name)] for name in names]
        batches = file.iter_batches(1024, columns=sorted(set(columns)))
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"row {number}", [row[column] for column in columns]
    except pyarrow.ArrowException as error:
        raise ConfigError(f"{path} is damaged: {error}") from error


def _text_rows(path: Path, names: list[str], encoding: str) -> Iterator[Cells]:
    try:
        with path.open(encoding=encoding) as file:
            opening = file.read(4096).lstrip()
        if not opening:
            raise ConfigError(f"{path} is empty.")
        if opening.startswith("{") or path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
            with path.open(encoding=encoding, newline="\n") as file:
                yield from _json_lines(path, file, names)
        else:
            with path.open(encoding=encoding, newline="") as file:
                yield from _delimited(path, file, names)
    except UnicodeError as error:
        raise ConfigError(f"{path} is not valid {encoding} ({error}). See --encoding.") from None


def _json_lines(path: Path, lines: Iterable[str], names: list[str]) -> Iterator[Cells]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise ConfigError(
                    f"{path}, line {number}, is not JSON ({error}). Each line must be one object."
                ) from None
            if not isinstance(row, dict):
                raise ConfigError(f"{path}, line {number}, is not a JSON object.")
            header, where = list(row), f"{path}, line {number},"
            yield (
                f"line {number}",
                [row[header[find_column(where, header, name)]] for name in names],
            )


def _delimited(path: Path, file: TextIO, names: list[str]) -> Iterator[Cells]:
    csv.field_size_limit(min(sys.maxsize, 1 << 30))
    delimiter, skipped, header = find_header(path, file, names[0])
    columns = [find_column(path, header, name) for name in names]
    file.seek(0)
    for _ in range(skipped):
        file.readline()
    reader = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=True)
    line = skipped + 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]):
                raise ConfigError(
                    f"{path}, line {line}, has {len(row)} cells, and the header has {len(header)}. "
                    f"A text that holds {delimiter!r} needs quotes around it."
                )
            if any(cell.strip() for cell in row):
                yield f"line {line}", [row[index] if index < len(row) else "" for index in columns]
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(f"{path}, from line {line}, has a stray quote ({error}).") from None
