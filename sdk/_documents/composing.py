"""Reads a file of any kind, and the files inside it, into one `Document`."""

import hashlib
import io
import math
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

from typedraft._documents import ocr, pdf, pictures
from typedraft._documents.columns import Columns
from typedraft._documents.document import Document, Page, Word
from typedraft._documents.html import html_text, xml_text
from typedraft._documents.layout import Piece, rows_of
from typedraft._documents.mail import Attachment, Mail
from typedraft._documents.source import Box
from typedraft._documents.word import WordFile
from typedraft._files.encodings import decoded, encoding_of
from typedraft._files.limits import (
    DEEPEST,
    MOST_ATTACHMENTS,
    MissingExtraError,
    check_pages,
    check_unpacked,
)
from typedraft.decoding.errors import ConfigError

TEXTS = (".txt", ".md", ".markdown", ".csv", ".tsv", ".ics", ".json")
"""As attachments."""
SHOWN_SIDE = 1600
LOGO_SHARE = 0.08
"""With no OCR to tell, pictures that cover no more of a page are taken to hold no text."""


class Composer:
    """A `ConfigError` from a reader is the rest of a sentence that begins with the file's name."""

    def __init__(self, on_page: Callable[[], object]) -> None:
        self._on_page = on_page
        self._texts, self._length = list[str](), 0
        self._words, self._pages, self._unread = list[Word](), list[Page](), list[str]()
        self._parts = self._attachments = 0
        self._columns, self._small = Columns(), list[tuple[Attachment, int]]()
        self._seen: dict[bytes, ocr.Seen] = {}
        """By the picture's digest, since a letterhead stands on every page."""

    def document(self, name: str, data: bytes) -> Document:
        self._add_file(name, data, 0)
        for attachment, depth in self._small:
            self._attach(attachment._replace(is_inline=False), depth)
        return Document("".join(self._texts), self._unread, name, self._words, self._pages)

    def _add_file(self, name: str, data: bytes, depth: int) -> None:
        suffix = ".pdf" if data.startswith(b"%PDF-") else PurePath(name).suffix.lower()
        inside: list[Attachment] = []
        if suffix == ".pdf":
            self._parts += 1
            with pdf.open_pdf(data) as opened:
                self._add_pdf(f" of {name}" * bool(depth), opened)
                inside += [Attachment(*each) for each in pdf.attachments(opened)]
        elif suffix in (*pictures.SUFFIXES, ".bmp", ".gif"):
            self._parts += 1
            self._add_picture(f" of {name}" * bool(depth), data)
        elif suffix == ".docx":
            check_unpacked(io.BytesIO(data))
            self._add_text((word := WordFile(data)).text())
            inside += [Attachment(*each, is_inline=True) for each in word.pictures()]
            inside += [Attachment(*each) for each in word.embedded()]
        elif suffix == ".eml":
            for part in (mail := Mail(data)).parts():
                self._add_text(part) if isinstance(part, str) else self._attach(part, depth + 1)
            if mail.breaks_off():
                self._unread.append(f"The mail {PurePath(name).name} breaks off before its end.")
        elif suffix in (".html", ".htm"):
            is_labelled = b"charset" in data[:2048].lower() and encoding_of(data)
            self._add_text(html_text(data if is_labelled else decoded(data)))
        elif suffix == ".xml":
            self._add_text(xml_text(data))
        elif suffix in TEXTS:
            self._add_text(decoded(data))
        else:
            raise ConfigError("is of a kind that is not read")
        for attachment in inside:
            self._attach(attachment, depth + 1)

    def _attach(self, attachment: Attachment, depth: int) -> None:
        name, data = " ".join(attachment.name.split()), attachment.data
        size = pictures.size_of(data) if data and attachment.is_inline else None
        if size and math.prod(size) <= pictures.SMALL_PIXELS:
            # Most are logos, so they come after all else, and each only once.
            is_new = all(data != other.data for other, _ in self._small)
            self._small += [(attachment, depth)] * (is_new and max(size) > pictures.ICON_SIDE)
            return
        self._attachments += 1
        if self._attachments > MOST_ATTACHMENTS:
            raise _PastLimitError(
                f"has more than {MOST_ATTACHMENTS} attachments, which is the limit"
            )
        if depth > DEEPEST:
            raise _PastLimitError(f"has attachments more than {DEEPEST} deep, which is the limit")
        try:
            if data is None:
                raise ConfigError("is encrypted")
            self._add_text(f"Attachment: {name}")
            texts, pages = len(self._texts), len(self._pages)
            self._add_file(name, data, depth)
            if len(self._texts) == texts and pictures.size_of(data):  # it holds no text
                self._length -= len(self._texts.pop())
                del self._pages[pages:]
        except (_PastLimitError, MissingExtraError):
            raise
        except Exception as error:
            self._unread.append(f"The attachment {name} {as_cause(error)}.")

    def _add_pdf(self, of_name: str, opened: Any) -> None:
        scans = []
        for number in range(len(opened)):
            reader, turns = pdf.PageReader(page := opened[number]), 0
            groups = sorted(reader.by_slant.values(), key=len, reverse=True)
            if reader.pictures and ocr.is_installed():
                known = [piece.box for group in groups for piece in group]
                seen = self._read(f"page {number + 1}{of_name}", reader.only_pictures(), known)
                # Where a scan's text layer has only scraps of a line, the OCR has read all of it.
                scraps = {x for x in reader.layer for y in seen.pieces if pdf.is_inside(x, y.box)}
                groups = [[x for x in group if x.box not in scraps] for group in groups]
                groups, turns = [*groups, seen.pieces], seen.turns
            elif sum((x[2] - x[0]) * (x[3] - x[1]) for x in {*reader.pictures}) > LOGO_SHARE:
                scans.append(str(number + 1))
            self._add_page(groups, Page(self._parts, number, turns))
            page.close()
        if scans:
            self._unread.append(f"The scan on page {', '.join(scans)}{of_name} {ocr.NEEDS_EXTRA}.")

    def _add_picture(self, of_name: str, data: bytes) -> None:
        frames = pictures.frames(data)
        if not ocr.is_installed():
            raise ConfigError(ocr.NEEDS_EXTRA)
        for number, frame in enumerate(frames):
            seen = self._read(f"page {number + 1}{of_name}", frame, [])
            self._add_page([seen.pieces], Page(self._parts, number, seen.turns))

    def _read(self, place: str, picture: Any, known: Sequence[Box]) -> ocr.Seen:
        """`known` has the boxes of the page's own words, which are exact."""

        def is_known(line: Box) -> bool:
            widths = (box[2] - box[0] for box in known if pdf.is_inside(box, line))
            return sum(widths) > (line[2] - line[0]) / 2

        key = hashlib.sha1(picture.tobytes()).digest()
        seen = self._seen.get(key) or ocr.read_picture(picture, is_known if known else None)
        self._seen[key] = seen
        if seen.unread:
            self._unread.append(
                f"On {place}, {seen.unread} of the lines cannot be read. They may be handwritten, "
                "or in a script that needs Tesseract."
            )
        return seen

    def _add_page(self, groups: Sequence[Sequence[Piece]], page: Page) -> None:
        """Each group of words is laid out by itself."""
        self._pages.append(page)
        check_pages(len(self._pages))
        for group in groups:
            for blank, piece in self._columns.written(rows_of(group)):
                start = self._append(blank, piece.text)
                word = Word(start, self._length, len(self._pages), piece.box, piece.confidence)
                self._words.append(word)
        self._on_page()

    def _add_text(self, text: str) -> None:
        if text.strip():
            self._append("\n\n", text.strip("\r\n ").rstrip())

    def _append(self, blank: str, text: str) -> int:
        self._texts.append(added := (blank if self._length else blank.lstrip("\n")) + text)
        self._length += len(added)
        return self._length - len(text)


class PageDrawer(Composer):
    """Goes through a file as the reader did, but only to find one page."""

    def __init__(self, page: Page) -> None:
        super().__init__(lambda: None)
        self._page, self._picture = page, None

    def jpeg(self, name: str, data: bytes) -> bytes:
        self.document(name, data)
        if self._picture is None:
            raise ConfigError("has no such page")
        picture, out = self._picture.rotate(90 * self._page.turns, expand=True), io.BytesIO()
        picture.thumbnail((SHOWN_SIDE, 10 * SHOWN_SIDE))
        picture.convert("RGB").save(out, "JPEG", quality=85)
        return out.getvalue()

    def _add_pdf(self, of_name: str, opened: Any) -> None:
        if self._parts == self._page.part:
            self._picture = pdf.drawn(opened[self._page.number])

    def _add_picture(self, of_name: str, data: bytes) -> None:
        if self._parts == self._page.part:
            self._picture = pictures.frame(data, self._page.number)


class _PastLimitError(ConfigError):
    """It refuses the whole file, and not only one attachment."""


def as_cause(error: Exception) -> str:
    """Whatever a library makes of a damaged file."""
    is_ours = isinstance(error, ConfigError)
    return str(error) if is_ours else f"is damaged, or cannot be read ({str(error)[:200]})"
