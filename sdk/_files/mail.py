"""The text of a mail, and the parts of it that are not read."""

import email
import email.policy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typedraft._files.html import html_text

HEADERS = ("From", "To", "Cc", "Date", "Subject")
WITHOUT_CONTENT = (
    *("application/pgp-signature", "application/pkcs7-signature", "application/x-pkcs7-signature"),
    *("text/vcard", "text/x-vcard"),
)


def read_mail(path: Path) -> tuple[str, list[str]]:
    message = email.message_from_bytes(path.read_bytes(), policy=email.policy.default)
    unread: list[str] = []
    return "\n".join(_message(message, unread)).replace("\r\n", "\n"), unread


def _message(message: Any, unread: list[str]) -> Iterator[str]:
    yield from (f"{name}: {message[name]}" for name in HEADERS if name in message)
    yield ""
    yield from _texts(message, unread)


def _texts(part: Any, unread: list[str]) -> Iterator[str]:
    kind = part.get_content_type()
    if kind == "message/rfc822":
        yield from _message(part.get_content(), unread)
    elif kind in ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime"):
        unread.append("its encrypted or enveloped content")
    elif kind == "multipart/alternative":
        # All are looked through, since some programs put the attachments inside the HTML one.
        versions = ["\n".join(_texts(each, unread)) for each in part.iter_parts()]
        yield next(filter(str.strip, versions), "")
    elif kind == "multipart/related":  # the rest is what the first shows, such as a logo
        first, *shown = part.iter_parts()
        texts = [*_texts(first, unread)]
        for each in shown:
            if each.get_content_maintype() != "image" or not "".join(texts).strip():
                texts += _texts(each, unread)
        yield from texts
    elif part.get_content_maintype() == "multipart":
        for each in part.iter_parts():
            yield from _texts(each, unread)
    elif kind in ("text/plain", "text/html") and not part.is_attachment():
        yield html_text(part.get_content()) if kind == "text/html" else part.get_content()
    elif kind not in WITHOUT_CONTENT:
        unread.append(f"the attachment {part.get_filename() or f'of the type {kind}'}")
