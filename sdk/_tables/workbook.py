"""Reads one sheet of an .xlsx file, in memory that does not grow with its text."""

import contextlib
import os
import tempfile
import warnings
import zipfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import iterparse

from typedraft._files.limits import OLD_OFFICE, WORKBOOK_BYTES, check_size, library, opening_bytes
from typedraft._tables.cells import Cell, Rows, TableRow
from typedraft._tables.header import SEARCH_ROWS, find_header_among
from typedraft._tables.number_formats import ASIAN_DATE_FORMATS, plain, shown
from typedraft._tables.sheet_layout import SheetLayout, read_layout
from typedraft.decoding.errors import ConfigError


def workbook_rows(
    path: Path, sheet: str | None, column: str, notify: Callable[[str], object]
) -> Rows:
    if opening_bytes(path) == OLD_OFFICE:
        raise ConfigError(f"{path} is an old workbook, or has a password. Save it as plain .xlsx.")
    check_size(path, WORKBOOK_BYTES)
    with path.open("rb") as file, tempfile.TemporaryFile() as spool:
        try:
            reader = _open(file, spool)
            chosen = _sheet(path, reader.wb, sheet, notify)
            layout = _layout(reader, chosen)
            if unsaved := layout.unsaved_formulas:
                notify(
                    f"{path} has {len(unsaved):,} formulas with no saved result, from {unsaved[0]} "
                    "on. To get their values, open it in a spreadsheet program and save it."
                )
            chosen.reset_dimensions()  # some programs write wrong ones
            rows = enumerate(([*map(_cell, row)] for row in chosen.iter_rows()), 1)
            filled = ((n, cells) for n, cells in rows if any(c.text.strip() for c in cells))
            first = [*islice(filled, SEARCH_ROWS)]
            texts = {number: [cell.text for cell in cells] for number, cells in first}
            at = find_header_among(f"{path}, sheet {chosen.title!r},", texts, column)
            body = ((number, cells) for number, cells in chain(first, filled) if number > at)
            for number, cells in _unmerged(body, layout):
                yield TableRow(f"row {number}", texts[at], cells)
        except ConfigError:
            raise
        except Exception as error:  # whatever the XML in a damaged file leads to
            raise ConfigError(
                f"{path} is a damaged workbook, or another archive: {error}"
            ) from error


def sheet_names(path: Path) -> list[str]:
    """None of a file that is no workbook, which reading its rows will say."""
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
        check_size(path, WORKBOOK_BYTES)
        elements = (element for _, element in iterparse(archive.open("xl/workbook.xml")))
        return [each.attrib["name"] for each in elements if each.tag.endswith("}sheet")]
    return []


class _SpooledStrings:
    """A workbook keeps all its texts in one table, which openpyxl would hold in memory."""

    def __init__(self, xml: IO[bytes], spool: IO[bytes]) -> None:
        self._spool, self._ends = spool, array("q", [0])
        unescape = library("openpyxl.utils.escape").unescape
        events = iterparse(xml, events=("start", "end"))
        _, root = next(events)
        for event, element in events:
            if event == "end" and element.tag.endswith("}si"):
                runs = [*element.iterfind("{*}t"), *element.iterfind("{*}r/{*}t")]
                text = unescape("".join(run.text or "" for run in runs))
                self._ends.append(self._ends[-1] + spool.write(text.encode(errors="replace")))
                root.clear()
        spool.flush()

    def __getitem__(self, index: int) -> str:
        start, end = self._ends[index], self._ends[index + 1]
        return os.pread(self._spool.fileno(), end - start, start).decode()


def _open(file: IO[bytes], spool: IO[bytes]) -> Any:
    excel = library("openpyxl.reader.excel")
    reader = excel.ExcelReader(file, read_only=True, data_only=True, keep_links=False)

    def read_strings() -> None:
        if part := reader.package.find(excel.SHARED_STRINGS):
            with reader.archive.open(part.PartName[1:]) as xml:
                reader.shared_strings = _SpooledStrings(xml, spool)

    reader.read_strings = read_strings
    with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it skips
        reader.read()
    return reader


def _layout(reader: Any, sheet: Any) -> SheetLayout:
    settings = reader.archive.read(reader.parser.workbook_part_name)
    with sheet._get_source() as xml:  # noqa: SLF001 (openpyxl has no public way to it)
        return read_layout(xml, is_uncalculated=b'fullCalcOnLoad="1"' in settings)


def _unmerged(
    rows: Iterable[tuple[int, list[Cell]]], layout: SheetLayout
) -> Iterator[tuple[int, list[Cell]]]:
    """A merged range has its value in its first cell only, and a person sees it in all."""
    ranges: list[tuple[int, int, int, Cell]] = []
    for number, cells in rows:
        begun = (each for each in layout.merged.get(number, ()) if each[0] <= len(cells))
        ranges = [x for x in ranges if x[2] >= number] + [(*x, cells[x[0] - 1]) for x in begun]
        for left, right, _, cell in ranges:
            cells += [Cell.of(None)] * (right - len(cells))
            cells[left - 1 : right] = [cell] * (right - left + 1)
        yield number, cells


def _sheet(path: Path, workbook: Any, name: str | None, notify: Callable[[str], object]) -> Any:
    visible = [each for each in workbook.worksheets if each.sheet_state == "visible"]
    names = ", ".join(each.title for each in visible)
    if name is None:
        if len(visible) > 1:
            notify(f"{path} has the sheets {names}. The first is read: --sheet picks another.")
        return visible[0]
    for each in workbook.worksheets:
        if each.title.strip().casefold() == name.strip().casefold():
            return each
    raise ConfigError(f"{path} has no sheet {name!r}. Its sheets: {names}.")


def _cell(cell: Any) -> Cell:
    if cell.value is None or isinstance(cell.value, str):
        return Cell.of(cell.value)
    if cell.style_array.numFmtId in ASIAN_DATE_FORMATS and type(cell.value) in (int, float):
        moment = library("openpyxl.utils.datetime").from_excel(cell.value, cell.parent.parent.epoch)
        return Cell(plain(moment), moment, "yyyy-mm-dd")
    return Cell(shown(cell.value, cell.number_format), cell.value, cell.number_format)
