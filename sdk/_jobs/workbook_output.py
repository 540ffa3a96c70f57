"""A job's output as an .xlsx file, with real numbers and dates, and unsure cells marked."""

import contextlib
import datetime
import errno
import io
import math
import os
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any

from typedraft._files.limits import library
from typedraft._jobs.checkpoint import JobCheckpoint, Row
from typedraft._jobs.columns import ITEMS_KEY, TEXT_FORMAT, Entry, Sheet, sheet_titles
from typedraft._jobs.outputs import OutputFile
from typedraft._tables.cells import Cell
from typedraft.decoding.errors import ConfigError

MAX_ROWS, MAX_CHARS, MAX_DIGITS = 1_048_575, 32_767, 15
CUT = " [cut: a cell holds no more]"
MARK = b"written by typedraft"
"""The archive's comment, which no spreadsheet keeps when it saves."""
UNSURE_COLOUR = "FFF2CC"
WIDTHS = {"key": 22, "value": 12, "confidence": 12, "sources": 12, "error": 24, "text": 70}
_NOT_XML = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)"
)


class Workbook(OutputFile):
    def __init__(
        self,
        path: Path,
        notify: Callable[[str], object],
        layout: Sheet,
        entries: Callable[[Row], list[Entry]],
    ) -> None:
        super().__init__(path, notify)
        self._layout, self._entries, self._openpyxl = layout, entries, library("openpyxl")
        self._unsure = self._openpyxl.styles.PatternFill("solid", fgColor=UNSURE_COLOUR)

    def _write(self, fresh: Path, rows: Iterable[Row]) -> None:
        book = self._openpyxl.Workbook(write_only=True)
        titles = ["Results", *sheet_titles(self._layout.lists).values()]
        sheets, packed = [*map(book.create_sheet, titles)], io.BytesIO()
        try:
            self._fill(sheets, rows)
            book.save(packed)  # on a full disk, its half-written archive would fail once more
        except BaseException as error:
            for sheet in 2 * sheets:  # or their two open generators would, when they are collected
                with contextlib.suppress(Exception):
                    sheet.close()
            if str(error).startswith("IO_"):  # lxml's own error for a failed write
                code = getattr(errno, str(error).removeprefix("IO_"), errno.EIO)
                raise OSError(code, os.strerror(code), tempfile.gettempdir()) from None
            raise
        with zipfile.ZipFile(packed, "a") as archive:
            archive.comment = MARK
        fresh.write_bytes(packed.getbuffer())

    def _fill(self, sheets: list[Any], rows: Iterable[Row]) -> None:
        """The first sheet has the rows, and each of the others the items of one list."""
        layout, counts = self._layout, [1] * len(sheets)
        headers = [layout.header, *([ITEMS_KEY, *members] for members in layout.lists.values())]
        for sheet, header in zip(sheets, headers, strict=True):
            self._begin(sheet, header)
        for row in rows:
            items = (layout.item_entries(row, name) for name in layout.lists)
            for at, lines in enumerate([[self._entries(row)], *items]):
                for entries in lines:
                    sheets[at].append([self._cell(sheets[at], entry) for entry in entries])
                    counts[at] += 1
        if max(counts) > MAX_ROWS + 1:
            raise ConfigError(f"A list has more than {MAX_ROWS:,} items. Write to .csv or .jsonl.")
        for sheet, header, count in zip(sheets, headers, counts, strict=True):
            sheet.auto_filter.ref = (
                f"A1:{self._openpyxl.utils.get_column_letter(len(header))}{count}"
            )

    def _begin(self, sheet: Any, header: list[str]) -> None:
        letter = self._openpyxl.utils.get_column_letter
        sheet.freeze_panes = "B2"
        sheet.sheet_format.defaultRowHeight, sheet.sheet_format.customHeight = 15, True
        for number, name in enumerate(header, 1):
            sheet.column_dimensions[letter(number)].width = WIDTHS.get(name, max(len(name) + 4, 20))
        titles = [self._cell(sheet, Entry(Cell.of(name))) for name in header]
        for title in titles:
            title.font = self._openpyxl.styles.Font("Calibri", 11, bold=True)
        sheet.append(titles)

    def _is_edited(self, checkpoint: JobCheckpoint) -> bool:
        with self.path.open("rb") as file:
            file.seek(max(self.path.stat().st_size - len(MARK), 0))
            return file.read() not in (MARK, b"")

    def _cell(self, sheet: Any, entry: Entry) -> Any:
        text, value, number_format = entry.cell
        cell = self._openpyxl.cell.WriteOnlyCell(sheet)
        if number_format == TEXT_FORMAT:
            cell.number_format = number_format
        if _fits_a_cell(value):
            cell.value = value
            cell.number_format = number_format or cell.number_format
        elif text:
            text = _NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
            cell.value = text if len(text) <= MAX_CHARS else text[: MAX_CHARS - len(CUT)] + CUT
            cell.data_type = "s"  # or one that begins with = would be a formula
        if entry.is_unsure:
            cell.fill = self._unsure
        return cell


def _fits_a_cell(value: Any) -> bool:
    """As a number or a date, with nothing lost."""
    if isinstance(value, int | Decimal):
        return len(Decimal(value).as_tuple().digits) <= MAX_DIGITS
    if isinstance(value, datetime.date | datetime.time):
        return getattr(value, "tzinfo", None) is None and getattr(value, "year", 1900) >= 1900
    return isinstance(value, datetime.timedelta) or (
        isinstance(value, float) and math.isfinite(value)
    )
