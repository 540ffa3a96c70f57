"""Reading what a user points at."""

from typedraft._documents.html import is_a_page
from typedraft._documents.read import unread_error
from typedraft._files.encodings import guess_encoding, is_unicode

__all__ = ["guess_encoding", "is_a_page", "is_unicode", "unread_error"]
