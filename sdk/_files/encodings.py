"""Which encoding a text file is in."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import chardet

from typedraft.decoding.errors import ConfigError

ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949"),
]
"""Those that are guessed. The longer the list, the worse the guesses on short files."""


def decoded(data: bytes) -> str:
    """For a part of a document, which has no `--encoding` of its own."""
    return data.decode(_guess(data) or "cp1252", "replace")


def _guess(data: bytes) -> str | None:
    found = chardet.detect(
        data,
        max_bytes=len(data) + 1,
        include_encodings=ENCODINGS,
        compat_names=False,
        prefer_superset=False,
    )
    return found["encoding"]


def guess_encoding(path: Path, notify: Callable[[str], object]) -> str:
    if (encoding := _guess(path.read_bytes())) is None:
        raise ConfigError(f"{path} does not look like text. If it is, name its --encoding.")
    if not encoding.startswith(("ascii", "utf")):
        notify(
            f"{path} is not Unicode, and is read as {encoding}. If that is wrong, pass --encoding."
        )
    return encoding


def is_unicode(path: Path) -> bool:
    with contextlib.suppress(ConfigError):
        return guess_encoding(path, lambda notice: None).startswith(("ascii", "utf"))
    return False
