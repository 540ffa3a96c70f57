"""Gives each cell of a table its column, so that an empty cell keeps its place.

    Date    Paid out   Paid in          Date⇥Paid out⇥Paid in
    3 May      85.00              ->    3 May⇥85.00
    4 May               240.00          4 May⇥⇥240.00

A table is a run of lines whose cells stand under each other. Rules are not needed, so this works
for a scan too.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from typedraft._documents.layout import Cell, Piece

PARAGRAPH_GAP, TABLE_GAP, WRAP_GAP = 1.2, 4.0, 0.45
"""In heights of a line: what begins a paragraph, what ends a table, and the most that stands
between two lines of one cell."""
KEPT_TABLES = 8
Row: TypeAlias = list[Cell]


class Interval(NamedTuple):
    left: float
    right: float

    def meets(self, other: "Interval") -> bool:
        return self.left < other.right and other.left < self.right

    def joined(self, other: "Interval") -> "Interval":
        return Interval(min(self.left, other.left), max(self.right, other.right))


class Columns:
    """Remembers a document's latest tables, since one may go on over the page with no heading."""

    def __init__(self) -> None:
        self._known: list[list[Interval]] = []

    def written(self, rows: Sequence[Row]) -> Iterator[tuple[str, Piece]]:
        """Each word, with the blanks that go before it."""
        above: Row = []
        for table, columns in _tables(rows):
            for row in self._aligned(table, columns):
                blank = "\n\n" if not above or _is_apart(above, row, PARAGRAPH_GAP) else "\n"
                for cell in row:
                    for index, piece in enumerate(cell):
                        yield " " if index else blank, piece
                        blank = ""
                    blank += "\t"
                above = row

    def _aligned(self, table: list[Row], columns: list[Interval]) -> list[Row]:
        if len(columns) < 2:
            return table
        columns = _under_headings(table, columns)
        wider = (x for x in self._known if len(x) > len(columns) > 2 and _fits(columns, x))
        whole = next(wider, columns)
        places = (
            [_met(each, whole)[0] for each in columns] if whole != columns else range(len(whole))
        )
        if len(whole) > 2 and len(table) > 1:
            self._known = [whole, *(x for x in self._known if x != whole)][:KEPT_TABLES]
        aligned: list[Row] = []
        for row in table:
            cells: Row = [[] for _ in whole]
            for cell in row:
                cells[places[_met(_span(cell), columns)[0]]] += cell
            if aligned and _is_wrapped(aligned[-1], cells):
                aligned[-1] = [a + b for a, b in zip(aligned[-1], cells, strict=True)]
            else:
                aligned.append(cells)
        return aligned


def _tables(rows: Sequence[Row]) -> Iterator[tuple[list[Row], list[Interval]]]:
    """Each with its columns. Any other line is a table of one."""
    table, columns = list[Row](), list[Interval]()
    for row in rows:
        goes_on = len(columns) > 1 and not _is_apart(table[-1], row, TABLE_GAP)
        if goes_on and (wider := _with_row(columns, row)):
            table, columns = [*table, row], wider
            continue
        if table:
            yield table, columns
        table, columns = [row], [*map(_span, row)]
    if table:
        yield table, columns


def _with_row(columns: list[Interval], row: Row) -> list[Interval] | None:
    """None if it is no row of that table: a cell lies across two columns, or most are new."""
    places = [_met(_span(cell), columns) for cell in row]
    if any(len(each) > 1 for each in places) or places.count([]) > len(columns) / 2:
        return None
    wider = [*columns]
    for cell, place in zip(row, places, strict=True):
        if place:
            wider[place[0]] = wider[place[0]].joined(_span(cell))
        else:
            wider.append(_span(cell))
    taken = [place[0] for place in places if place]
    return sorted(wider) if len(set(taken)) == len(taken) else None


def _under_headings(table: list[Row], columns: list[Interval]) -> list[Interval]:
    """A heading at the left of its column and figures at its right need not meet. So from the left,
    each column that has only its heading takes the nearer neighbour that has none."""
    heads, *body = [{_met(_span(cell), columns)[0] for cell in row} for row in table]
    bare = heads - set().union(*body)
    pairs = [
        (min({at, at + 1} & bare), after.left - before.right, at)
        for at, (before, after) in enumerate(pairwise(columns))
        if {at, at + 1} & bare and {at, at + 1} - heads
    ]
    if not pairs:
        return columns
    *_, at = min(pairs)
    joined = [*columns[:at], columns[at].joined(columns[at + 1]), *columns[at + 2 :]]
    return _under_headings(table, joined)


def _fits(columns: list[Interval], known: list[Interval]) -> bool:
    places = [_met(each, known) for each in columns]
    return all(len(x) == 1 for x in places) and len({x[0] for x in places}) == len(places)


def _is_wrapped(above: Row, row: Row) -> bool:
    """Whether it only has the next line of one cell of words, in a table that has others."""
    [at, *others] = [at for at, cell in enumerate(row) if cell]
    if others or not (at and above[at] and any(above[at + 1 :])):
        return False
    has_words = any(char.isalpha() for piece in row[at] for char in piece.text)
    return has_words and not _is_apart([above[at]], row, WRAP_GAP)


def _is_apart(above: Row, row: Row, gap: float) -> bool:
    upper, lower = ([piece for cell in each for piece in cell] for each in (above, row))
    space = min(x.top for x in lower) - max(x.bottom for x in upper)
    return space > gap * lower[0].height or lower[0].bottom < upper[0].top


def _span(cell: Cell) -> Interval:
    return Interval(min(x.left for x in cell), max(max(x.right, x.left + 1e-6) for x in cell))


def _met(span: Interval, columns: list[Interval]) -> list[int]:
    return [at for at, column in enumerate(columns) if span.meets(column)]
