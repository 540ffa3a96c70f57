"""Which encoding a text is in."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import chardet

from typedraft.decoding.errors import ConfigError

WESTERN, TURKISH = "cp1252", "cp1254"
"""The second differs only in having Turkish letters for Icelandic ones."""
CLEARLY, FAINT = 3, 0.015
"""A few accents fit many code pages. Another than Excel's Western one has to be so many times as
likely, and more than faintly so."""


def encoding_of(data: bytes) -> str | None:
    """None if it is no text, or if nothing tells."""
    guesses = chardet.detect_all(
        data,
        ignore_threshold=True,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=len(data) + 1,
        compat_names=False,
    )
    best, chances = guesses[0], {each["encoding"]: each["confidence"] for each in guesses}
    if (
        best["encoding"] not in (None, TURKISH)
        and CLEARLY * chances.get(WESTERN, -1) >= best["confidence"]
    ):
        return WESTERN
    return best["encoding"] if best["confidence"] > FAINT else None


def decoded(data: bytes) -> str:
    """For a part of a document, which has no `--encoding` of its own."""
    if (encoding := encoding_of(data)) is None:
        raise ConfigError("is no text in any known encoding")
    return data.decode(encoding, "replace")


def guess_encoding(path: Path, notify: Callable[[str], object]) -> str:
    if (encoding := encoding_of(path.read_bytes())) is None:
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
