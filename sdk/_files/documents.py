"""The text of one document."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from typedraft._files.encodings import guess_encoding
from typedraft._files.html import html_text
from typedraft._files.limits import DOCUMENT_BYTES, OLD_OFFICE, check_size, library, opening_bytes
from typedraft._files.mail import read_mail
from typedraft._files.pdf import read_pdf
from typedraft.decoding.errors import ConfigError

PLAIN = (".txt", ".md", ".markdown")
WORD_UNREAD = ("/oleObject", "/package", "/aFChunk")
"""The kinds of link to another file inside a document."""
WORD_MARKS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
WORD_UNSEEN = {"pPr", "del", "moveFrom", "Fallback"}
"""Tab stops, what a tracked change removed, and the second copy of a text box."""


def read_document(path: Path, encoding: str | None, notify: Callable[[str], object]) -> str:
    try:
        check_size(path, DOCUMENT_BYTES)
        if (suffix := path.suffix.lower()) in PLAIN:
            return path.read_bytes().decode(encoding or guess_encoding(path, notify))
        text, unread = READERS[suffix](path)
    except ConfigError:
        raise
    except Exception as error:  # whatever a library makes of a damaged file
        raise ConfigError(f"{path} is damaged, or cannot be read: {error}") from error
    if unread:  # a model would make up what stands there
        raise ConfigError(f"{path} has parts that are not read: {'; '.join(unread)[:500]}.")
    return text.strip()


def _word(path: Path) -> tuple[str, list[str]]:
    if opening_bytes(path) == OLD_OFFICE:
        raise ConfigError(f"{path} is locked with a password, or is an old .doc file.")
    document = library("docx").Document(str(path))
    links = document.part.rels.values()
    headers, footers = (
        [link.target_part.element for link in links if link.reltype.endswith(kind)]
        for kind in ("/header", "/footer")
    )
    parts = ("".join(_word_text(part)).strip() for part in (*headers, document.element, *footers))
    embedded = (link.target_ref for link in links if link.reltype.endswith(WORD_UNREAD))
    unread = [f"the embedded file {Path(name).name}" for name in embedded]
    return "\n\n".join(dict.fromkeys(filter(None, parts))), unread


def _word_text(element: Any) -> Iterator[str]:
    """The library's own `text` leaves out tracked insertions, form fields and text boxes."""
    for child in element:
        name = str(child.tag).rpartition("}")[2]
        if name == "t":
            yield child.text or ""
        elif name == "tc":
            yield "".join(_word_text(child)).strip() + "\t"
        elif name == "tr":
            yield "".join(_word_text(child)).rstrip("\t") + "\n"
        elif name not in WORD_UNSEEN:
            yield from _word_text(child)
            yield "\n" if name == "p" else WORD_MARKS.get(name, "")


READERS: dict[str, Callable[[Path], tuple[str, list[str]]]] = {
    ".html": lambda path: (html_text(path.read_bytes()), []),
    ".htm": lambda path: (html_text(path.read_bytes()), []),
    ".eml": read_mail,
    ".docx": _word,
    ".pdf": read_pdf,
}
"""Each gives the text, and names the parts that it could not read."""
SUFFIXES = (*PLAIN, *READERS)
