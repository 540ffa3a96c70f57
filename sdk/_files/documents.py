"""The text of one document."""

import email
import email.policy
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from typedraft._files.encodings import guess_encoding
from typedraft._files.limits import DOCUMENT_BYTES, OLD_OFFICE, check_size, library, opening_bytes
from typedraft.decoding.errors import ConfigError

PLAIN = (".txt", ".md", ".markdown")
MAIL_HEADERS = ("From", "To", "Cc", "Date", "Subject")
BLOCKS = [
    *("p", "div", "br", "hr", "li", "dt", "dd", "tr", "table", "pre", "blockquote", "title"),
    *("h1", "h2", "h3", "h4", "h5", "h6", "section", "article", "header", "footer", "address"),
]
WORD_MARKS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
WORD_UNSEEN = {"pPr", "del", "moveFrom", "Fallback"}
"""Tab stops, what a tracked change removed, and the second copy of a text box."""


def read_document(path: Path, encoding: str | None, notify: Callable[[str], object]) -> str:
    try:
        check_size(path, DOCUMENT_BYTES)
        if (suffix := path.suffix.lower()) in PLAIN:
            return path.read_bytes().decode(encoding or guess_encoding(path, notify))
        return READERS[suffix](path).strip()
    except ConfigError:
        raise
    except Exception as error:  # whatever a library makes of a damaged file
        raise ConfigError(f"{path} is damaged, or cannot be read: {error}") from error


def _html(markup: str | bytes) -> str:
    page = library("bs4").BeautifulSoup(markup, "html.parser")
    for unseen in page(["script", "style", "template", "noscript"]):
        unseen.decompose()
    pieces = []
    for node in page.descendants:
        follows_a_block = getattr(node.previous_sibling, "name", None) in BLOCKS
        if node.name in BLOCKS or follows_a_block:
            pieces.append("\n")
        if node.name in ("td", "th"):
            pieces.append("\t")
        elif type(node).__name__ == "NavigableString":  # and so no comment
            pieces.append(node if node.find_parent("pre") else re.sub(r"\s+", " ", node))
    return "\n".join(filter(None, map(str.strip, "".join(pieces).split("\n"))))


def _mail(path: Path) -> str:
    message = email.message_from_bytes(path.read_bytes(), policy=email.policy.default)
    headers = [f"{name}: {message[name]}" for name in MAIL_HEADERS if name in message]
    text = ""
    if body := message.get_body(("plain", "html")):
        text = body.get_content()
        text = _html(text) if body.get_content_subtype() == "html" else text
    return "\n".join([*headers, "", text.replace("\r\n", "\n")])


def _word(path: Path) -> str:
    if opening_bytes(path) == OLD_OFFICE:
        raise ConfigError(f"{path} is locked with a password, or is an old .doc file.")
    document = library("docx").Document(str(path))
    links = document.part.rels.values()
    headers, footers = (
        [link.target_part.element for link in links if link.reltype.endswith(kind)]
        for kind in ("/header", "/footer")
    )
    parts = ("".join(_word_text(part)).strip() for part in (*headers, document.element, *footers))
    return "\n\n".join(dict.fromkeys(filter(None, parts)))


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


def _pdf(path: Path) -> str:
    pypdf = library("pypdf")
    logging.getLogger("pypdf").addHandler(_QUIET)
    reader = pypdf.PdfReader(path)
    if reader.is_encrypted and not reader.decrypt(""):
        raise ConfigError(f"{path} is locked with a password.")
    if not (text := "\n\n".join(page.extract_text() for page in reader.pages)).strip():
        raise ConfigError(f"{path} has no text. If it is a scan, run OCR on it first.")
    return text


_QUIET = logging.NullHandler()
READERS: dict[str, Callable[[Path], str]] = {
    ".html": lambda path: _html(path.read_bytes()),
    ".htm": lambda path: _html(path.read_bytes()),
    ".eml": _mail,
    ".docx": _word,
    ".pdf": _pdf,
}
SUFFIXES = (*PLAIN, *READERS)
