"""Reads a file of any kind, and the files inside it, into one `Document`."""

import io
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

from typedraft._files import ocr, pdf, pictures
from typedraft._files.document import Document, Page, Word
from typedraft._files.encodings import decoded
from typedraft._files.html import html_text
from typedraft._files.layout import Piece, in_reading_order
from typedraft._files.limits import (
    DEEPEST,
    MOST_ATTACHMENTS,
    MissingExtraError,
    check_pages,
    check_unpacked,
)
from typedraft._files.mail import Attachment, mail_parts
from typedraft._files.word import WordFile
from typedraft.decoding.errors import ConfigError

TEXTS = (".txt", ".md", ".markdown", ".csv", ".tsv", ".ics", ".xml", ".json")
"""As attachments."""
SHOWN_SIDE = 1600


class Composer:
    """A `ConfigError` from a reader is the rest of a sentence that begins with the file's name."""

    def __init__(self, on_page: Callable[[], object]) -> None:
        self._on_page = on_page
        self._texts, self._length = list[str](), 0
        self._words, self._pages, self._unread = list[Word](), list[Page](), list[str]()
        self._parts = self._attachments = 0

    def document(self, name: str, data: bytes) -> Document:
        self._add_file(name, data, 0)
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
            self._add_picture(data)
        elif suffix == ".docx":
            check_unpacked(io.BytesIO(data))
            self._add_text((word := WordFile(data)).text())
            shown = [each for each in word.pictures() if not pictures.is_decoration(each[1])]
            inside += [Attachment(*each) for each in (*shown, *word.embedded())]
        elif suffix == ".eml":
            for part in mail_parts(data):
                self._add_text(part) if isinstance(part, str) else self._attach(part, depth + 1)
        elif suffix in (".html", ".htm"):
            self._add_text(html_text(data))
        elif suffix in TEXTS:
            self._add_text(decoded(data))
        else:
            raise ConfigError("is of a kind that is not read")
        for attachment in inside:
            self._attach(attachment, depth + 1)

    def _attach(self, attachment: Attachment, depth: int) -> None:
        name, data = " ".join(attachment.name.split()), attachment.data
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
            self._add_file(name, data, depth)
        except (_PastLimitError, MissingExtraError):
            raise
        except Exception as error:
            self._unread.append(f"The attachment {name} {as_cause(error)}.")

    def _add_pdf(self, of_name: str, opened: Any) -> None:
        scans = []
        for number in range(len(opened)):
            reader = pdf.PageReader(page := opened[number])
            pieces, turns, covered = reader.pieces, 0, reader.covered_share()
            if covered >= pdf.PICTURE_SHARE and ocr.is_installed():
                seen, turns = ocr.read_picture(pdf.drawn(page))
                if covered >= pdf.SCAN_SHARE or not pieces:
                    pieces = seen
                else:  # the page's own text is exact, and the pictures' comes after it
                    new = [x for x in seen if not any(pdf.is_inside(x.box, y.box) for y in pieces)]
                    self._add_page(pieces, Page(self._parts, number, 0), [] if turns else new)
                    page.close()
                    continue
            elif covered >= pdf.SCAN_SHARE:
                scans.append(str(number + 1))
            self._add_page(pieces, Page(self._parts, number, turns))
            page.close()
        if scans:
            self._unread.append(f"The scan on page {', '.join(scans)}{of_name} {ocr.NEEDS_EXTRA}.")

    def _add_picture(self, data: bytes) -> None:
        if not ocr.is_installed():
            raise ConfigError(ocr.NEEDS_EXTRA)
        for number, frame in enumerate(pictures.frames(data)):
            pieces, turns = ocr.read_picture(frame)
            self._add_page(pieces, Page(self._parts, number, turns))

    def _add_page(self, pieces: Sequence[Piece], page: Page, more: Sequence[Piece] = ()) -> None:
        self._pages.append(page)
        check_pages(len(self._pages))
        for group in (pieces, more):
            for blank, piece in in_reading_order(group):
                start = self._append(blank or "\n\n", piece.text)
                word = Word(start, self._length, len(self._pages), piece.box, piece.confidence)
                self._words.append(word)
        self._on_page()

    def _add_text(self, text: str) -> None:
        if text.strip():
            self._append("\n\n", text.strip("\r\n ").rstrip())

    def _append(self, blank: str, text: str) -> int:
        self._texts.append(added := (blank if self._length else "") + text)
        self._length += len(added)
        return self._length - len(text)


class PageDrawer(Composer):
    """Goes through a file as the reader did, but only to find one page."""

    def __init__(self, page: Page) -> None:
        super().__init__(lambda: None)
        self._page, self._picture = page, None

    def jpeg(self, name: str, data: bytes) -> bytes:
        self._add_file(name, data, 0)
        if self._picture is None:
            raise ConfigError("has no such page")
        picture, out = self._picture.rotate(90 * self._page.turns, expand=True), io.BytesIO()
        picture.thumbnail((SHOWN_SIDE, 2 * SHOWN_SIDE))
        picture.convert("RGB").save(out, "JPEG", quality=85)
        return out.getvalue()

    def _add_pdf(self, of_name: str, opened: Any) -> None:
        if self._parts == self._page.part:
            self._picture = pdf.drawn(opened[self._page.number])

    def _add_picture(self, data: bytes) -> None:
        if self._parts == self._page.part:
            self._picture = pictures.frame(data, self._page.number)


class _PastLimitError(ConfigError):
    """It refuses the whole file, and not only one attachment."""


def as_cause(error: Exception) -> str:
    """Whatever a library makes of a damaged file."""
    is_ours = isinstance(error, ConfigError)
    return str(error) if is_ours else f"is damaged, or cannot be read ({str(error)[:200]})"
