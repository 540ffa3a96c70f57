"""What a sheet's XML says beside its cells' values, which openpyxl's fast reader leaves out."""

from dataclasses import dataclass, field
from typing import IO
from xml.etree.ElementTree import iterparse

from typedraft._files.limits import library


@dataclass
class SheetLayout:
    merged: dict[int, list[tuple[int, int, int]]] = field(default_factory=dict)
    """By first row: the first column, the last column and the last row, all counted from 1."""
    unsaved_formulas: list[str] = field(default_factory=list)
    """The cells that have no result, since no spreadsheet has saved the file."""


def read_layout(xml: IO[bytes], *, is_uncalculated: bool) -> SheetLayout:
    """A program that marks its workbook as `uncalculated` may have put in zeros for results."""
    layout, boundaries = SheetLayout(), library("openpyxl.utils").range_boundaries
    rows = None
    for event, element in iterparse(xml, events=("start", "end")):
        name = element.tag.rpartition("}")[2]
        if event == "start":
            rows = element if name == "sheetData" else rows
        elif name == "c" and len(element) and element[0].tag.endswith("}f"):
            result = element.findtext("{*}v")
            if (not result and element.get("t") != "str") or (is_uncalculated and result == "0"):
                layout.unsaved_formulas.append(element.get("r", "?"))
        elif name == "row" and rows is not None:
            rows.clear()
        elif name == "mergeCell":
            left, top, right, bottom = boundaries(element.attrib["ref"])
            layout.merged.setdefault(top, []).append((left, right, bottom))
    return layout
