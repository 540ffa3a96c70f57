"""Reads keys and texts from CSV, JSON Lines and Parquet files, as people save them."""

import codecs
import csv
import functools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO, TypeAlias

from typedraft.decoding.errors import ConfigError

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 50
BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}

Cells: TypeAlias = tuple[str, list[Any]]
"""Where a row is, and its cells in the columns that were asked for."""


def read_table(path: Path, column: str, key: str | None) -> Iterator[tuple[str | int, str]]:
    """Without a `key` column, rows are numbered from 1. Empty rows do not count."""
    names = [column] if key is None else [column, key]
    with path.open("rb") as file:
        magic = file.read(4)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0") or magic.startswith(b"\x1f\x8b"):
        raise ConfigError(f"{path} is a workbook or an archive. Save it as CSV.")
    rows = _parquet(path, names) if magic == b"PAR1" else _text_rows(path, names)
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


def _matching(header: Sequence[str], name: str) -> list[int]:
    def plain(text: str) -> str:
        return " ".join(text.split()).casefold()

    exact = [index for index, cell in enumerate(header) if cell == name]
    return exact or [index for index, cell in enumerate(header) if plain(cell) == plain(name)]


def _find(where: object, header: Sequence[str], name: str) -> int:
    if len(found := _matching(header, name)) != 1:
        problem = "has more than one column" if found else "has no column"
        raise ConfigError(f"{where} {problem} {name!r}. Its columns: {', '.join(header)[:300]}.")
    return found[0]


def _parquet(path: Path, names: list[str]) -> Iterator[Cells]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise ConfigError("Parquet needs pyarrow. Install typedraft's `parquet` extra.") from None
    try:
        file = parquet.ParquetFile(path)
        header = file.schema_arrow.names
        columns = [header[_find(path, header, name)] for name in names]
        batches = file.iter_batches(1024, columns=sorted(set(columns)))
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"row {number}", [row[column] for column in columns]
    except pyarrow.ArrowException as error:
        raise ConfigError(f"{path} is damaged: {error}") from error


def _text_rows(path: Path, names: list[str]) -> Iterator[Cells]:
    encoding = _encoding(path)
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
        raise ConfigError(f"{path} is not valid {encoding} ({error}). Save it as UTF-8.") from None


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
        if named := next((name for bom, name in BOMS.items() if start.startswith(bom)), None):
            return named
        if start.count(0) > len(start) / 8:
            return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
        file.seek(0)
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        valid = invalid = 0
        for chunk in chain(iter(functools.partial(file.read, 1 << 20), b""), [b""]):
            text = decoder.decode(chunk, final=not chunk)
            bad = len(re.findall("[\udc80-\udcff]", text))
            invalid, valid = invalid + bad, valid + len(re.findall("[^\0-\x7f]", text)) - bad
    # A few cp1252 pairs happen to be UTF-8 too, but only a few.
    if invalid and valid > invalid / 20:
        raise ConfigError(f"{path} mixes UTF-8 with another encoding. Save it as UTF-8.")
    return "cp1252" if invalid else "utf-8"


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
            yield f"line {number}", [row[header[_find(where, header, name)]] for name in names]


def _delimited(path: Path, file: TextIO, names: list[str]) -> Iterator[Cells]:
    csv.field_size_limit(min(sys.maxsize, 1 << 30))
    delimiter, skipped, header = _header(path, file, names[0])
    columns = [_find(path, header, name) for name in names]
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


def _header(path: Path, file: TextIO, column: str) -> tuple[str, int, list[str]]:
    """The delimiter, the lines up to the first row, and the first header that has `column`.

    A title may happen to be the column's name, so a header of one cell is the last resort.
    """
    found, widest = [], list[str]()
    for delimiter in DELIMITERS:
        file.seek(0)
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        for row in islice(reader, HEADER_SEARCH_ROWS):
            filled = sum(bool(cell.strip()) for cell in row)
            widest = row if filled > len(widest) and reader.line_num < 6 else widest
            if _matching(row, column):
                found.append((filled == 1, reader.line_num, -len(row), delimiter, row))
    if not found:
        _find(path, widest, column)
    _, lines, _, delimiter, header = min(found)
    # With one column there is no delimiter to escape, so the texts' commas may be bare.
    return delimiter if len(header) > 1 else "\x1f", lines, header
