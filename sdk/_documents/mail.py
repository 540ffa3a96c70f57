"""A mail, as its texts and its attachments in their order."""

import email
import email.errors
import email.policy
import mimetypes
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from typedraft._documents.html import html_text
from typedraft._files.encodings import decoded
from typedraft._files.limits import OLD_OFFICE, library
from typedraft.decoding.errors import ConfigError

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
    is_inline: bool = False
    """A picture that is shown among the text."""


class Mail:
    def __init__(self, data: bytes) -> None:
        if data.startswith(OLD_OFFICE):
            raise ConfigError("is an Outlook .msg file. Save it as .eml")
        self._message = email.message_from_bytes(data, policy=email.policy.default)
        if not self._message.keys():
            decoded(data)  # which refuses what is no text

    def parts(self) -> Iterator[str | Attachment]:
        message = self._message
        yield "\n".join(f"{name}: {message[name]}" for name in HEADERS if name in message)
        yield from _parts(message)

    def breaks_off(self) -> bool:
        cut = email.errors.CloseBoundaryNotFoundDefect, email.errors.StartBoundaryNotFoundDefect
        return any(isinstance(x, cut) for part in self._message.walk() for x in part.defects)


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
        is_inline = kind.startswith("image/") and not part.is_attachment()
        name = name if name and "." in name else (name or "unnamed") + suffix
        yield Attachment(name, data, is_inline)


def _text(part: Any) -> str:
    """Labels mean what they do on the web. One that says only ASCII says nothing."""
    label, data = part.get_content_charset("ascii"), part.get_payload(decode=True) or b""
    known = None if label in ("ascii", "us-ascii") else library("webencodings").lookup(label)
    text = known.codec_info.decode(data, "replace")[0] if known else decoded(data)
    text = str(text).replace("\r\n", "\n")
    if str(part.get_param("format")).lower() != "flowed":
        return text
    return _unwrapped(text, drops_blank=str(part.get_param("delsp")).lower() == "yes")


def _unwrapped(text: str, *, drops_blank: bool) -> str:
    """RFC 3676: a line that ends in a blank goes on in the next, if that is quoted as deeply."""
    lines: list[str] = []
    flows_at = None
    for quotes, line in re.findall(r"^(>*) ?(.*)$", text, re.MULTILINE):
        flows = line.endswith(" ") and line != "-- "
        line = line[:-1] if flows and drops_blank else line
        if flows_at == quotes:
            lines[-1] += line
        else:
            lines.append(f"{quotes} {line}" if quotes else line)
        flows_at = quotes if flows else None
    return "\n".join(lines)
