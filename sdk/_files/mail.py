"""A mail, as its texts and its attachments in their order."""

import email
import email.policy
import mimetypes
from collections.abc import Iterator
from typing import Any, NamedTuple

from typedraft._files.encodings import decoded
from typedraft._files.html import html_text
from typedraft._files.limits import library
from typedraft._files.pictures import is_decoration

HEADERS = ("From", "To", "Cc", "Date", "Subject")
WITHOUT_CONTENT = (
    *("application/pgp-signature", "application/pkcs7-signature", "application/x-pkcs7-signature"),
    *("text/vcard", "text/x-vcard"),
)
ENCRYPTED = ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime")


class Attachment(NamedTuple):
    name: str
    data: bytes | None
    """None if it is encrypted."""


def mail_parts(data: bytes) -> Iterator[str | Attachment]:
    message = email.message_from_bytes(data, policy=email.policy.default)
    yield "\n".join(f"{name}: {message[name]}" for name in HEADERS if name in message)
    yield from _parts(message)


def _parts(part: Any) -> Iterator[str | Attachment]:
    kind, name = part.get_content_type(), part.get_filename()
    if kind == "message/rfc822":
        yield Attachment(
            f"{(name or 'message').removesuffix('.eml')}.eml", part.get_content().as_bytes()
        )
    elif kind in ENCRYPTED:
        yield Attachment("content", None)
    elif kind == "multipart/alternative":
        # Some programs put the attachments inside the HTML version, and a stub in the plain one.
        versions = [[*_parts(each)] for each in part.iter_parts()]
        texts = ["\n".join(x for x in version if isinstance(x, str)) for version in versions]
        fullest = max((len(text.split()) for text in texts), default=0)
        yield next((text for text in texts if 2 * len(text.split()) >= fullest), "")
        yield from (x for version in versions for x in version if isinstance(x, Attachment))
    elif part.is_multipart():
        for each in part.get_payload():
            yield from _parts(each)
    elif kind in ("text/plain", "text/html") and not part.is_attachment():
        yield html_text(_text(part)) if kind == "text/html" else _text(part)
    elif kind not in WITHOUT_CONTENT:
        data, suffix = part.get_payload(decode=True) or b"", mimetypes.guess_extension(kind) or ""
        if kind.startswith("text/"):
            data = _text(part).encode("utf-8-sig", "replace")
        if part.is_attachment() or not kind.startswith("image/") or not is_decoration(data):
            yield Attachment(name if name and "." in name else (name or "unnamed") + suffix, data)


def _text(part: Any) -> str:
    """Labels mean what they do on the web. One that says only ASCII says nothing."""
    label, data = part.get_content_charset("ascii"), part.get_payload(decode=True) or b""
    known = None if label in ("ascii", "us-ascii") else library("webencodings").lookup(label)
    text = known.codec_info.decode(data, "replace")[0] if known else decoded(data)
    return str(text).replace("\r\n", "\n")
