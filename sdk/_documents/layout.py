"""Puts the words of a page into lines and cells, in reading order.

A table's row stays on its line, so a label stays beside its value. Columns of running text are read
one after the other.
"""

import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from typedraft._documents.source import Box

CELL_GAP = 0.8
"""In heights of a line."""
COLUMN_LINES, COLUMN_WORDS = 3, 4.5
"""Both sides of a gutter are running text if they have so many lines, of so many words."""


class Piece(NamedTuple):
    """A word. Its edges are in a frame in which the text is level, with one unit for both axes."""

    text: str
    left: float
    top: float
    right: float
    bottom: float
    box: Box
    """On the page as it is shown."""
    confidence: float = 1.0

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def middle(self) -> float:
        return (self.top + self.bottom) / 2


Line: TypeAlias = list[Piece]
Cell: TypeAlias = list[Piece]


def rows_of(pieces: Sequence[Piece]) -> list[list[Cell]]:
    """A page that is mostly read from the right is mirrored, so that its first cell comes first."""
    ways = Counter(direction_of(piece.text) for piece in pieces)
    if is_mirrored := ways["R"] > ways["L"]:
        pieces = [x._replace(left=-x.right, right=-x.left) for x in pieces]

    def in_order(cell: Cell) -> Cell:
        seen = cell[::-1] if is_mirrored else cell
        ways = [direction_of(piece.text) for piece in seen]
        return [seen[at] for at in reading_order(ways, from_right=is_mirrored and "R" in ways)]

    return [[*map(in_order, _cells_of(line))] for line in _by_columns(_lines_of(pieces))]


def direction_of(text: str) -> str:
    """R for a script that runs leftwards, L for any other, and a dash if it has no letter."""
    kinds = {*map(unicodedata.bidirectional, text)}
    return "R" if kinds & {"R", "AL"} else "L" if "L" in kinds else "-"


def reading_order(ways: Sequence[str], *, from_right: bool) -> list[int]:
    """For things that stand from left to right, given their directions. A stretch that runs against
    the others is read in its own."""
    order, marks = [*range(len(ways))], "".join(ways)
    if from_right:
        order, marks = order[::-1], marks[::-1]
    for run in re.finditer("L(-*L)*" if from_right else "R(-*R)*", marks):
        order[run.start() : run.end()] = order[run.start() : run.end()][::-1]
    return order


def _cells_of(line: Line) -> list[Cell]:
    cells = [[line[0]]]
    for before, piece in pairwise(line):
        cells.append([piece]) if _is_cell_gap(before, piece) else cells[-1].append(piece)
    return cells


def _is_cell_gap(before: Piece, piece: Piece) -> bool:
    return piece.left - before.right > CELL_GAP * min(piece.height, before.height)


def _lines_of(pieces: Sequence[Piece]) -> list[Line]:
    lines: list[Line] = []
    for piece in sorted(pieces, key=lambda each: each.middle):
        first = lines[-1][0] if lines else None
        if first and piece.middle - first.middle < 0.55 * min(piece.height, first.height):
            lines[-1].append(piece)
        else:
            lines.append([piece])
    return [sorted(line, key=lambda each: each.left) for line in lines]


def _by_columns(lines: list[Line]) -> Iterator[Line]:
    start = 0
    while start < len(lines):
        end, columns = _columns_from(lines, start)
        for column in columns:
            yield from _by_columns(column) if len(columns) > 1 else column
        start = end


def _columns_from(lines: list[Line], start: int) -> tuple[int, list[list[Line]]]:
    """The run of lines that a gutter divides into running text, or else that one line."""
    line = lines[start]
    edges = [b.left - b.height / 2 for a, b in pairwise(line) if _is_cell_gap(a, b)]
    if start + 1 < len(lines):  # the columns' lines need not be level with each other
        left, right = sorted((line, lines[start + 1]), key=lambda each: each[0].left)
        edges += [right[0].left - right[0].height / 2] * _is_cell_gap(left[-1], right[0])
    for edge in edges:
        end = start
        while end < len(lines) and _is_clear(lines[end], edge):
            end += 1
        words = [piece for each in lines[start:end] for piece in each]
        sides = [_lines_of([x for x in words if (x.left > edge) == side]) for side in (False, True)]
        if all(map(_is_running_text, sides)):
            return end, sides
    return start + 1, [[line]]


def _is_clear(line: Line, edge: float) -> bool:
    return not any(x.left <= edge < x.right + x.height / 2 for x in line)


def _is_running_text(lines: list[Line]) -> bool:
    if len(lines) < COLUMN_LINES:
        return False
    cells = sum(1 + sum(_is_cell_gap(*pair) for pair in pairwise(line)) for line in lines)
    words = [piece.text for line in lines for piece in line]
    has_figures = statistics.fmean(any(map(str.isdigit, word)) for word in words) > 0.2
    return len(words) / cells >= COLUMN_WORDS and not has_figures
