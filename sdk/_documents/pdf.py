"""The words that a person sees on a PDF's page. PDFium finds the words and their order."""

import ctypes
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from typedraft._documents.html import RAISED
from typedraft._documents.layout import Piece, direction_of, reading_order
from typedraft._documents.painted import Paint, hidden
from typedraft._documents.pdf_forms import answers
from typedraft._documents.source import Box
from typedraft._files.limits import check_pages, library
from typedraft.decoding.errors import ConfigError

DRAWN_PIXELS, DRAWN_SCALE = 5_000_000, 3.0
DRAWN_TEXT_PATHS = 100
"""A page with no text and so many shapes has its letters as outlines."""
SMALLEST_PICTURE = 10
"""In points. A smaller one is a bullet."""
SLANT = 10
"""Words whose directions differ by so many degrees are laid out apart."""
GRID = 1_000_000
_UNREADABLE = re.compile(r"[\x00-\x08\ufffd\ue000-\uf8ff]")
_ACCENTS = {
    **{
        x: unicodedata.normalize("NFKD", x)[-1]
        for x in "\xb4\xa8\xaf\xb8\u02d8\u02d9\u02da\u02db\u02dc\u02dd"
    },
    "`": "\u0300",
    "\u02c6": "\u0302",
    "\u02c7": "\u030c",
}
"""From an accent that stands by itself to the one that joins a letter."""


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
    for attachment in map(pdf.get_attachment, range(pdf.count_attachments())):
        yield attachment.get_name(), bytes(attachment.get_data())


def drawn(page: Any, **options: Any) -> Any:
    width, height = page.get_size()
    scale = min(math.sqrt(DRAWN_PIXELS / (width * min(height, 2 * width))), DRAWN_SCALE)
    return page.render(scale=scale, **options).to_pil()


class _Char(NamedTuple):
    text: str
    owner: int
    """The index of its text object."""
    bounds: Box
    follows_blank: bool


class PageReader:
    def __init__(self, page: Any) -> None:
        self._page, self._raw = page, library("pypdfium2.raw")
        self._to_shares = self._page_matrix()
        self._objects: list[Any] = []
        self._slants: list[int] = []
        self.pictures = [*self._pictures()]
        """Where they are on the page."""
        self.by_slant: dict[int, list[Piece]] = defaultdict(list)
        self.layer: set[Box] = set()
        """The boxes of the words that are not painted, but are a scan's own text layer."""
        if chars := [*self._chars()]:
            self._add_words(chars)
        self._add_answers()
        written = "".join(piece.text for pieces in self.by_slant.values() for piece in pieces)
        paths = page.get_objects([self._raw.FPDF_PAGEOBJ_PATH])
        is_garbled = len(_UNREADABLE.findall(written)) > 0.3 * len(written)
        if is_garbled or (not written and sum(1 for _ in paths) >= DRAWN_TEXT_PATHS):
            # Its fonts do not say which letters they draw, or its letters are outlines.
            self.by_slant, self.pictures, self._objects = {}, [(0, 0, 1, 1)], []

    def only_pictures(self) -> Any:
        """The page with nothing else on it, for the OCR."""
        with hidden(self._objects):
            whole = drawn(self._page, draw_annots=False, may_draw_forms=False)
        paper = library("PIL.Image").new("RGB", whole.size, "white")
        for box in self.pictures:
            edges = [round(x * side) for x, side in zip(box, whole.size * 2, strict=True)]
            paper.paste(whole.crop(edges), edges[:2])
        return paper

    def _chars(self) -> Iterator[_Char]:
        raw, text, rect = self._raw, self._page.get_textpage(), self._raw.FS_RECTF()
        owners, matrix, follows_blank = dict[int, int](), raw.FS_MATRIX(), True
        for index in range(text.count_chars()):
            code = raw.FPDFText_GetUnicode(text.raw, index)
            char = "-" if code in (2, 0xFFFE) else chr(min(code, 0x10FFFF))  # at a line's end
            if char.isspace() or not (owner := raw.FPDFText_GetTextObject(text.raw, index)):
                follows_blank = True
                continue
            if (address := ctypes.addressof(owner.contents)) not in owners:
                owners[address] = len(self._objects)
                raw.FPDFText_GetMatrix(text.raw, index, matrix)
                self._objects.append(owner)
                slant = math.degrees(math.atan2(matrix.b, matrix.a))
                self._slants.append(round(slant / SLANT) * SLANT % 360)
            raw.FPDFText_GetLooseCharBox(text.raw, index, rect)
            bounds = rect.left, rect.bottom, rect.right, rect.top
            yield _Char(char, owners[address], bounds, follows_blank)
            follows_blank = False

    def _add_words(self, chars: list[_Char]) -> None:
        paint, owners = Paint(self._page, self._objects), np.array([x.owner for x in chars])
        bounds, slants = np.array([x.bounds for x in chars]), np.array(self._slants)[owners]
        boxes, level = self._boxes(bounds), _level(bounds, slants)
        shown = paint.shows(boxes, owners).tolist()
        heights = level[:, 3] - level[:, 1]
        gaps = np.maximum(level[1:, 0] - level[:-1, 2], level[:-1, 0] - level[1:, 2])
        is_far = np.maximum(gaps, abs(np.diff(level[:, 3]))) > 0.6 * np.maximum(
            heights[1:], heights[:-1]
        )
        is_far |= np.diff(slants) != 0
        starts = [n for n, x in enumerate(chars) if x.follows_blank or is_far[n - 1]]
        edges, boxes = level.tolist(), boxes.tolist()
        for start, end in pairwise([*starts, len(chars)]):
            kept = [n for n in range(start, end) if shown[n] or self._lacks_glyph(chars[n])]
            whole = _around(boxes[start:end])
            if (
                not kept
                and any(is_inside(whole, x) for x in self.pictures)
                and paint.has_ink(whole)
            ):
                kept = [start, end - 1]
                self.layer.add(whole)
            if kept:
                own = slice(kept[0], kept[-1] + 1)
                text = _spelled([x.text for x in chars[own]], edges[own])
                piece = Piece(text, *_around(edges[own]), _around(boxes[own]))
                self.by_slant[int(slants[start])].append(piece)

    def _lacks_glyph(self, char: _Char) -> bool:
        """A font that the file only names may be missing here, and be there for its reader."""
        raw, owner = self._raw, self._objects[char.owner]
        is_painted = raw.FPDFTextObj_GetTextRenderMode(owner) != raw.FPDF_TEXTRENDERMODE_INVISIBLE
        is_named = not raw.FPDFFont_GetIsEmbedded(raw.FPDFTextObj_GetFont(owner))
        return bool(is_painted and is_named and ord(char.text) > 0xFF)

    def _add_answers(self) -> None:
        """Each stands where its field does. One with no label on its line gets the field's name."""
        slant = max(self.by_slant, key=lambda each: len(self.by_slant[each]), default=0)
        labels = [*self.by_slant.get(slant, ())]
        for name, text, bounds in answers(self._page):
            [edges] = _level(np.array([bounds]), np.array([slant])).tolist()
            piece = Piece(
                text, *_around([edges]), _around(self._boxes(np.array([bounds])).tolist())
            )
            beside = [x for x in labels if piece.top <= x.middle <= piece.bottom]
            if label := min(beside, key=lambda x: abs(x.right - piece.left), default=None):
                piece = piece._replace(top=label.top, bottom=label.bottom)
            elif name:
                piece = piece._replace(text=f"{name}: {text}")
            self.by_slant[slant].append(piece)

    def _pictures(self) -> Iterator[Box]:
        for each in self._page.get_objects([self._raw.FPDF_PAGEOBJ_IMAGE]):
            (left, low, right, high), outer = each.get_bounds(), each.container
            while outer:  # inside a form, its bounds are not the page's
                left, low, right, high = outer.get_matrix().on_rect(left, low, right, high)
                outer = outer.container
            if max(right - left, high - low) > SMALLEST_PICTURE:
                yield _around(self._boxes(np.array([[left, low, right, high]])).tolist())

    def _page_matrix(self) -> Any:
        """From the page's own points to shares of it as it is shown, cropped and turned."""
        x, y, found = ctypes.c_int(), ctypes.c_int(), []
        for point in ((1000, 0), (0, 1000), (0, 0)):
            self._raw.FPDF_PageToDevice(self._page, 0, 0, GRID, GRID, 0, *point, x, y)
            found.append(np.array([x.value, y.value]) / GRID)
        return np.array([(found[0] - found[2]) / 1000, (found[1] - found[2]) / 1000, found[2]])

    def _boxes(self, bounds: Any) -> Any:
        corners = bounds.reshape(-1, 2, 2) @ self._to_shares[:2] + self._to_shares[2]
        return np.clip(np.hstack([corners.min(1), corners.max(1)]), 0, 1)


def is_inside(box: Box, outer: Box) -> bool:
    """By its middle."""
    x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    return outer[0] <= x <= outer[2] and outer[1] <= y <= outer[3]


def _level(bounds: Any, slants: Any) -> Any:
    """In a frame that is turned with the text, and runs down the page."""
    xs, ys, angles = bounds[:, [0, 0, 2, 2]], bounds[:, [1, 3, 1, 3]], np.radians(slants)[:, None]
    along, down = (
        xs * np.cos(angles) + ys * np.sin(angles),
        xs * np.sin(angles) - ys * np.cos(angles),
    )
    return np.stack([along.min(1), down.min(1), along.max(1), down.max(1)], axis=1)


def _around(boxes: list[Any]) -> Box:
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def _spelled(chars: list[str], edges: list[Any]) -> str:
    """With raised digits as such, and with each accent on the letter that it is drawn over."""
    _, top, _, bottom = edges[0]
    for at, (char, own) in enumerate(zip([*chars], edges, strict=True)):
        if own[3] < bottom - 0.25 * (bottom - top) and own[3] - own[1] < 0.85 * (bottom - top):
            chars[at] = chars[at].translate(RAISED)
        for other in (at + 1, at - 1) if char in _ACCENTS else ():
            if (
                0 <= other < len(chars)
                and edges[other][0] < (own[0] + own[2]) / 2 < edges[other][2]
            ):
                letter = chars[other].replace("\u0131", "i")  # TeX takes the dot off first
                chars[other], chars[at] = unicodedata.normalize("NFC", letter + _ACCENTS[char]), ""
                break
    if direction_of("".join(chars)) == "R":  # PDFium's order depends on the program that wrote it
        chars = [chars[at] for at in sorted(range(len(chars)), key=lambda at: (edges[at][0], -at))]
        ways = ["L" if char.isdigit() else direction_of(char) for char in chars]
        chars = [chars[at] for at in reading_order(ways, from_right=True)]
    text = "".join(chars).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    shaped = "[\ufb00-\ufdff\ufe70-\ufefc]"  # ligatures, and Arabic letters in their joined forms
    return re.sub(shaped, lambda found: unicodedata.normalize("NFKC", found[0]), text)
