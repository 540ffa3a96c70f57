"""The text of a PDF, and the parts of it that have none to read."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typedraft._files.limits import library
from typedraft.decoding.errors import ConfigError

SCAN_SHARE, STAMP_CHARS = 0.5, 300
"""A page is a scan if pictures cover so much of it, and it has no more text than a stamp has."""
DRAWN_TEXT_PATHS = 100
"""A page with no text and so many filled shapes has its letters as outlines."""
_QUIET = logging.NullHandler()


def read_pdf(path: Path) -> tuple[str, list[str]]:
    pypdf = library("pypdf")
    logging.getLogger("pypdf").addHandler(_QUIET)
    reader = pypdf.PdfReader(path)
    if reader.is_encrypted and not reader.decrypt(""):
        raise ConfigError(f"{path} is locked with a password.")
    pages = [*map(_read_page, reader.pages)]
    if not (text := "\n\n".join(text for text, _ in pages)).strip():
        raise ConfigError(f"{path} has no text. If it is a scan, run OCR on it first.")
    scans = [str(number) for number, (_, is_scan) in enumerate(pages, 1) if is_scan]
    unread = [f"the scanned pages {', '.join(scans)}, which need OCR"] if scans else []
    # An e-invoice carries its own values once more, as XML.
    attached = (name for name in reader.attachments if not name.lower().endswith(".xml"))
    return text, [*unread, *(f"the attachment {name}" for name in attached)]


def _read_page(page: Any) -> tuple[str, bool]:
    """Its text, and whether it is a scan."""
    pictures: list[float] = []
    shapes = 0

    def visit(operator: bytes, operands: Any, matrix: list[float], _: Any) -> None:
        nonlocal shapes
        shapes += operator in (b"f", b"f*")
        if operator in (b"Do", b"INLINE IMAGE"):  # a picture fills the unit square
            pictures.append(abs(matrix[0] * matrix[3] - matrix[1] * matrix[2]))

    text = "\n".join([page.extract_text(visitor_operand_before=visit), *_answers(page)])
    if not text.strip():
        return text, bool(pictures) or shapes >= DRAWN_TEXT_PATHS
    is_covered = sum(pictures) >= SCAN_SHARE * abs(page.cropbox.width * page.cropbox.height)
    return text, is_covered and len(text.strip()) <= STAMP_CHARS


def _answers(page: Any) -> Iterator[str]:
    """What has been filled into its form."""
    seen = set()
    for widget in (each.get_object() for each in page.annotations or ()):
        if widget.get("/Subtype") == "/Widget":
            name, value = (widget.get_inherited(key, "") for key in ("/T", "/V"))
            if isinstance(value, str) and value not in ("", "/Off") and (name, value) not in seen:
                seen.add((name, value))
                is_tick = widget.get_inherited("/FT", "") == "/Btn"
                yield f"{name}: {value.removeprefix('/') if is_tick else value}"
