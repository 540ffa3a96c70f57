"""Finds the header of a table, which may stand below a title, and never drops a row for it."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from typedraft.decoding.errors import ConfigError

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"
"""With one column there is none to escape, so the texts' commas may be bare."""
SEARCH_ROWS = 50
MAX_TITLE_LINES = 2
"""Where titles could also be the rows of a single column."""


class NoColumnError(ConfigError):
    pass


class _Row(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """A spreadsheet pads a title with empty cells."""
        return max((index + 1 for index, cell in enumerate(self.cells) if cell.strip()), default=0)

    @property
    def is_one_cell(self) -> bool:
        return sum(bool(cell.strip()) for cell in self.cells) == 1


@dataclass(frozen=True)
class _Reading:
    """The file, if `row` were its header."""

    delimiter: str
    above: list[_Row]
    row: _Row
    below: list[_Row]

    @property
    def has_only_titles_above(self) -> bool:
        if not self.above:
            return True
        if self.row.is_one_cell:  # only an empty line tells a title from a row
            return self.is_set_apart and len(self.above) <= MAX_TITLE_LINES
        fits = 2 * sum(len(row.cells) > 1 for row in self.below) > len(self.below)
        return fits and all(row.is_one_cell or row.width < self.row.width for row in self.above)

    @property
    def is_set_apart(self) -> bool:
        """As a table is from the notes above it, by an empty line."""
        return bool(self.above) and self.row.first_line > self.above[-1].last_line + 1


def find_header(path: Path, file: TextIO, column: str) -> tuple[str, int, list[str]]:
    """The delimiter, the lines up to the first row, and the header."""
    tables = {delimiter: [*_rows(file, delimiter)] for delimiter in DELIMITERS}
    chosen = _best_reading(path, tables, column)
    delimiter = chosen.delimiter if len(chosen.row.cells) > 1 else NO_DELIMITER
    return delimiter, chosen.row.last_line, chosen.row.cells


def find_header_among(where: object, rows: Mapping[int, list[str]], column: str) -> int:
    """The number of the header, out of a sheet's first rows that are not empty."""
    width = max(map(len, rows.values()), default=0)
    table = [_Row(n, n, cells + [""] * (width - len(cells))) for n, cells in rows.items()]
    return _best_reading(where, {"": table}, column).row.first_line


def _best_reading(path: object, tables: dict[str, list[_Row]], column: str) -> _Reading:
    readings = [
        _Reading(delimiter, rows[:index], row, rows[index + 1 :])
        for delimiter, rows in tables.items()
        for index, row in enumerate(rows)
        if matching(row.cells, column)
    ]
    readings.sort(key=lambda each: (each.row.first_line, -each.row.width, -len(each.row.cells)))
    sound = [reading for reading in readings if reading.has_only_titles_above]
    if not sound:
        raise _no_header(path, column, tables, readings)
    chosen = sound[0]
    wider = next((reading for reading in sound if not reading.row.is_one_cell), chosen)
    if chosen.row.is_one_cell and wider is not chosen:
        between = [row for row in wider.above if row.first_line > chosen.row.first_line]
        all_wider = all(len(row.cells) > 1 for row in [*between, *wider.below])
        if all_wider or chosen.above or (wider.is_set_apart and len(between) < MAX_TITLE_LINES):
            chosen = wider
    return chosen


def find_column(where: object, header: Sequence[str], name: str) -> int:
    if len(found := matching(header, name)) != 1:
        problem = "has more than one column" if found else "has no column"
        raise NoColumnError(f"{where} {problem} {name!r}. Its columns: {', '.join(header)[:300]}.")
    return found[0]


def _rows(file: TextIO, delimiter: str) -> Iterator[_Row]:
    file.seek(0)
    reader, lines = csv.reader(file, delimiter=delimiter, skipinitialspace=True), 0
    for cells in islice(reader, SEARCH_ROWS):
        row, lines = _Row(lines + 1, reader.line_num, cells), reader.line_num
        is_excels_hint = lines == 1 and delimiter.join(cells).lower().startswith("sep=")
        if row.width and not is_excels_hint:
            yield row


def matching(header: Sequence[str], name: str) -> list[int]:
    def plain(text: str) -> str:
        return " ".join(text.split()).casefold()

    exact = [index for index, cell in enumerate(header) if cell == name]
    return exact or [index for index, cell in enumerate(header) if plain(cell) == plain(name)]


def _no_header(
    path: object, column: str, tables: dict[str, list[_Row]], readings: list[_Reading]
) -> ConfigError:
    early = [row for rows in tables.values() for row in rows[:5]]
    if readings:
        early = readings[0].above
    if not early:
        return ConfigError(f"{path} is empty.")
    likeliest = max(early, key=lambda row: (row.width, -row.first_line))
    message = f"{path} has no column {column!r}. Its columns: {', '.join(likeliest.cells)[:300]}."
    if readings:
        message += (
            f" That takes line {likeliest.first_line} for the header. If the header is line "
            f"{readings[0].row.first_line}, delete the lines above it."
        )
    return NoColumnError(message)
