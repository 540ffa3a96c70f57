"""`read`: from a file to a `Document`."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from typedraft._documents import pictures, reading_process
from typedraft._documents.document import Document
from typedraft._files.encodings import guess_encoding
from typedraft._files.limits import DOCUMENT_BYTES, check_size
from typedraft.decoding.errors import ConfigError

PLAIN = (".txt", ".md", ".markdown")
SUFFIXES = (*PLAIN, ".html", ".htm", ".eml", ".docx", ".pdf", *pictures.SUFFIXES)


def read(path: str | os.PathLike[str], *, encoding: str | None = None) -> Document:
    """Reads a PDF, a scan or a photo, a mail with its attachments, Word, HTML or plain text.

    `encoding` is for plain text, and by default is guessed. A file that cannot be read at all is a
    `ConfigError` that names it.
    """
    return read_document(Path(path).expanduser(), encoding, logging.getLogger(__name__).warning)


def read_document(path: Path, encoding: str | None, notify: Callable[[str], object]) -> Document:
    suffix = path.suffix.lower()
    try:
        if not path.is_file():
            raise ConfigError(f"{path} is no file.")
        check_size(path, DOCUMENT_BYTES)
        if suffix in PLAIN:
            text = path.read_bytes().decode(encoding or guess_encoding(path, notify))
            return Document(text, name=str(path))
    except (OSError, UnicodeError, LookupError) as error:
        raise ConfigError(f"{path} is damaged, or cannot be read: {error}") from error
    if suffix not in SUFFIXES:
        raise ConfigError(
            f"{path} is of a kind that is not read. These are: {', '.join(SUFFIXES)}."
        )
    document: Document = reading_process.ask(path)
    if document.pages and not document.text:
        raise ConfigError(" ".join([f"{path} has no text.", *document.unread]))
    if blank := sorted({*range(1, len(document.pages) + 1)} - {x.page for x in document.words}):
        notify(f"{path} has no legible text on page {', '.join(map(str, blank))}.")
    return document


def unread_error(document: Document) -> ConfigError:
    """A model would make up what stands there."""
    causes = " ".join(document.unread)[:600]
    return ConfigError(f"{document.name or 'The document'} has parts that are not read. {causes}")
