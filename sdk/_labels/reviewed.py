"""The labels that a review has made: JSON Lines, with a row for each that a person has accepted."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from typedraft._files.replacing import append_whole, replacing
from typedraft.decoding.errors import ConfigError

VERSION = 1
Label: TypeAlias = dict[str, Any]
"""A `key`, a `text` and a `value`. If a person has corrected the OCR in that text, `read` has it as
it was."""


def labels_path(out: Path) -> Path:
    return out.with_suffix(".labels.jsonl")


def saved_labels(path: Path) -> list[Label]:
    labels = []
    for number, line in enumerate(path.read_bytes().split(b"\n") if path.exists() else (), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            labels.append(row | {name: row[name] for name in ("key", "text", "value")})
        except (ValueError, LookupError, TypeError):
            raise ConfigError(f"Line {number} of {path} has no key, text and value.") from None
        if row.get("version", VERSION) > VERSION:
            raise ConfigError(f"{path} is from a later version. Upgrade typedraft.")
    return labels


def add_label(path: Path, label: Label) -> None:
    with path.open("a+b", buffering=0) as file:
        file.seek(max(file.seek(0, 2) - 1, 0))
        is_whole = file.read(1) in (b"", b"\n")  # an editor may have dropped the last newline
        append_whole(file, (b"" if is_whole else b"\n") + _line(label))


def write_labels(path: Path, labels: Iterable[Label]) -> None:
    with replacing(path) as fresh:
        fresh.write_bytes(b"".join(map(_line, labels)))


def _line(label: Mapping[str, Any]) -> bytes:
    text = json.dumps({**label, "version": VERSION}, ensure_ascii=False)
    return text.encode(errors="backslashreplace") + b"\n"
