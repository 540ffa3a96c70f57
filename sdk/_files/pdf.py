"""The words on a PDF's pages, with what has been filled into its forms. It is read by PDFium."""

import ctypes
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from typedraft._files import ocr
from typedraft._files.html import RAISED, RAISED_CHARS
from typedraft._files.layout import Piece
from typedraft._files.limits import check_pages, library
from typedraft._requests.result import Box
from typedraft.decoding.errors import ConfigError

SCAN_SHARE, PICTURE_SHARE, STAMP_CHARS = 0.5, 0.08, 300
"""Pictures that cover so much of a page are a scan, or may hold text, unless more text lies on them
than a stamp has."""
DRAWN_TEXT_PATHS = 100
"""A page with no text and so many shapes has its letters as outlines."""
WORD_GAP = 0.2
"""In heights of a line."""
GRID = 10_000
_UNREADABLE = re.compile(r"[\x00-\x08\ufffd\ue000-\uf8ff]")


def open_pdf(data: bytes) -> Any:
    pdfium = library("pypdfium2")
    try:
        pdf = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        if error.err_code == pdfium.raw.FPDF_ERR_PASSWORD:
            raise ConfigError("is locked with a password") from None
        raise
    check_pages(len(pdf))
    if pdf.get_formtype() == pdfium.raw.FORMTYPE_XFA_FULL:
        raise ConfigError("is a dynamic XFA form. Print it to a PDF first")
    pdf.init_forms()
    return pdf


def attachments(pdf: Any) -> Iterator[tuple[str, bytes]]:
    """But for XML, in which an e-invoice carries its own values once more."""
    for attachment in map(pdf.get_attachment, range(pdf.count_attachments())):
        if not (name := attachment.get_name()).lower().endswith(".xml"):
            yield name, bytes(attachment.get_data())


def drawn(page: Any) -> Any:
    return page.render(scale=min(ocr.LONGEST_SIDE / max(page.get_size()), 3)).to_pil()


class PageReader:
    def __init__(self, page: Any) -> None:
        self._page, self._raw, self._text = page, library("pypdfium2.raw"), page.get_textpage()
        self._count = self._text.count_chars()
        sample = range(0, self._count, self._count // 50 + 1)
        angles = (self._raw.FPDFText_GetCharAngle(self._text, index) for index in sample)
        quarters = Counter(round(angle / (math.pi / 2)) % 4 for angle in angles)
        self._quarters = max(quarters, key=quarters.__getitem__, default=0)
        self.pieces = [*self._words()]
        written = "".join(piece.text for piece in self.pieces)
        self.is_garbled = len(_UNREADABLE.findall(written)) > 0.3 * len(written)
        """Its fonts do not say which letters they draw."""
        self.pieces += [*self._answers()]

    def covered_share(self) -> float:
        """Of the page, by what only OCR could read."""
        raw, pictures, paths = self._raw, list[Box](), 0
        for each in self._page.get_objects([raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_PATH]):
            paths += each.type == raw.FPDF_PAGEOBJ_PATH
            if each.type == raw.FPDF_PAGEOBJ_IMAGE:
                while each.container:  # inside a form, its bounds are not the page's
                    each = each.container
                pictures.append(self._box(*each.get_bounds()))
        if self.is_garbled or (not self.pieces and (pictures or paths >= DRAWN_TEXT_PATHS)):
            return 1.0
        share = sum((right - left) * (bottom - top) for left, top, right, bottom in {*pictures})
        over = [x for x in self.pieces if any(is_inside(x.box, box) for box in {*pictures})]
        return share if sum(len(x.text) + 1 for x in over) <= STAMP_CHARS * min(share, 1) else 0.0

    def _words(self) -> Iterator[Piece]:
        raw, rect, text, bounds = self._raw, self._raw.FS_RECTF(), "", [0.0] * 4
        last = (0.0, 0.0, 0.0, 0.0)
        for index in range(self._count):
            code = raw.FPDFText_GetUnicode(self._text, index)
            char = "-" if code in (2, 0xFFFE) else chr(min(code, 0x10FFFF))  # at a line's end
            raw.FPDFText_GetLooseCharBox(self._text, index, rect)
            own = rect.left, rect.bottom, rect.right, rect.top
            left, top, right, bottom = level = self._level(*own)
            gap, rise = max(left - last[2], last[0] - right), abs(bottom - last[3])
            is_apart = gap > WORD_GAP * (bottom - top) or rise > 0.6 * (bottom - top)
            if text and (char.isspace() or is_apart):
                yield self._piece(text, *bounds)
                text = ""
            if not char.isspace():
                is_raised = text and bottom < last[3] - 0.25 * (last[3] - last[1])
                char = (
                    char.translate(RAISED)
                    if is_raised and bottom - top < 0.85 * (last[3] - last[1])
                    else char
                )
                lows, highs = map(min, bounds[:2], own[:2]), map(max, bounds[2:], own[2:])
                bounds, text = [*lows, *highs] if text else [*own], text + char
                last = (
                    (left, last[1], right, last[3])
                    if char in RAISED_CHARS and len(text) > 1
                    else level
                )
        if text:
            yield self._piece(text, *bounds)

    def _answers(self) -> Iterator[Piece]:
        """Each stands where its field does. One with no label on its line gets the field's name."""
        raw, form = self._raw, self._page.pdf.formenv
        for index in range(raw.FPDFPage_GetAnnotCount(self._page)):
            note, rect = raw.FPDFPage_GetAnnot(self._page, index), raw.FS_RECTF()
            raw.FPDFAnnot_GetRect(note, rect)
            kind, name, value = raw.FPDFAnnot_GetSubtype(note), "", ""
            if kind == raw.FPDF_ANNOT_FREETEXT:
                value = _string(raw.FPDFAnnot_GetStringValue, note, b"Contents")
            elif kind == raw.FPDF_ANNOT_WIDGET:
                name, value = self._field(form, note)
            is_hidden = raw.FPDFAnnot_GetFlags(note) & raw.FPDF_ANNOT_FLAG_HIDDEN
            raw.FPDFPage_CloseAnnot(note)
            if value.strip() and not is_hidden:
                (left, right), (low, high) = (
                    sorted((rect.left, rect.right)),
                    sorted((rect.bottom, rect.top)),
                )
                piece = self._piece(" ".join(value.split()), left, low, right, high)
                beside = [x for x in self.pieces if piece.top <= x.middle <= piece.bottom]
                if label := min(beside, key=lambda x: abs(x.right - piece.left), default=None):
                    yield piece._replace(top=label.top, bottom=label.bottom)
                else:
                    yield piece._replace(text=f"{name}: {piece.text}" if name else piece.text)

    def _field(self, form: Any, widget: Any) -> tuple[str, str]:
        raw = self._raw
        name = _string(raw.FPDFAnnot_GetStringValue, widget, b"TU") or _string(
            raw.FPDFAnnot_GetStringValue, widget, b"T"
        )
        if form is None:
            return name, _string(raw.FPDFAnnot_GetStringValue, widget, b"V")
        name = name or _string(raw.FPDFAnnot_GetFormFieldName, form, widget)
        ticked = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
        if raw.FPDFAnnot_GetFormFieldType(form, widget) in ticked:
            is_box = raw.FPDFAnnot_GetFormFieldType(form, widget) == ticked[0]
            value = _string(raw.FPDFAnnot_GetStringValue, widget, b"V") if is_box else ""
            state = value or _string(raw.FPDFAnnot_GetStringValue, widget, b"AS")
            return name, "☐" if state in ("", "Off") else "☒"
        return name, _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)

    def _piece(self, text: str, *bounds: float) -> Piece:
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        text = re.sub("[\ufb00-\ufb06]", lambda x: unicodedata.normalize("NFKC", x[0]), text)
        return Piece(text, *self._level(*bounds), self._box(*bounds))

    def _level(self, *bounds: float) -> Box:
        left, low, right, high = bounds
        edges = [left, -high, right, -low]
        for _ in range(self._quarters):
            edges = [edges[1], -edges[2], edges[3], -edges[0]]
        return edges[0], edges[1], edges[2], edges[3]

    def _box(self, *bounds: float) -> Box:
        x, y, corners = ctypes.c_int(), ctypes.c_int(), []
        for point in (bounds[:2], bounds[2:]):
            self._raw.FPDF_PageToDevice(self._page, 0, 0, GRID, GRID, 0, *point, x, y)
            corners.append([min(max(each.value / GRID, 0), 1) for each in (x, y)])
        (left, right), (top, bottom) = map(sorted, zip(*corners, strict=True))
        return left, top, right, bottom


def is_inside(box: Box, outer: Box) -> bool:
    """By its middle."""
    x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    return outer[0] <= x <= outer[2] and outer[1] <= y <= outer[3]


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    buffer = ctypes.create_string_buffer(size := getter(*arguments, None, 0))
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(ctypes.c_ushort)), size)
    return buffer.raw[: max(size - 2, 0)].decode("utf-16-le", "replace")
