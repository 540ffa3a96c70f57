"""Refuses a file that would take too long or too much memory, before it is read."""

import contextlib
import importlib
import zipfile
from pathlib import Path
from typing import IO, Any

from typedraft.decoding.errors import ConfigError

MB = 1_000_000
DOCUMENT_BYTES = 500 * MB, 500 * MB
WORKBOOK_BYTES = 200 * MB, 1000 * MB
"""Both as the file is, and unpacked."""
MOST_PAGES, MOST_PIXELS, MOST_ATTACHMENTS, DEEPEST = 5000, 210_000_000, 500, 16
PAGE_SECONDS, READER_BYTES = 120.0, 4000 * MB
OLD_OFFICE = b"\xd0\xcf\x11\xe0"
"""The start of .xls and .doc files, and of newer ones that have a password."""


def check_size(path: Path, limits: tuple[int, int]) -> None:
    packed, unpacked = limits
    if (size := path.stat().st_size) > packed:
        raise ConfigError(f"{path} has {size // MB:,} MB; the limit is {packed // MB:,}.")
    try:
        check_unpacked(path, unpacked)
    except ConfigError as error:
        raise ConfigError(f"{path} {error}.") from None


def check_unpacked(file: Path | IO[bytes], limit: int = DOCUMENT_BYTES[1]) -> None:
    """zipfile reads no more of a member than it declares."""
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        if (size := sum(member.file_size for member in archive.infolist())) > limit:
            raise ConfigError(f"unpacks to {size // MB:,} MB; the limit is {limit // MB:,}")


def check_pages(count: int) -> None:
    if count > MOST_PAGES:
        raise ConfigError(f"has {count:,} pages or more; the limit is {MOST_PAGES:,}")


def opening_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


class MissingExtraError(ConfigError):
    """No fault of one file's, so it stops a job."""


def library(name: str, extra: str = "files") -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise MissingExtraError(
            f"This needs {name}. Install typedraft's `{extra}` extra."
        ) from None
