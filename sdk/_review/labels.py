"""The labels that a review has made: JSON Lines, with a row for each that a person has checked."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock

from typedraft._replacing import replacing
from typedraft.decoding.errors import ConfigError

VERSION = 1


def labels_path(out: Path) -> Path:
    return out.with_suffix(".labels.jsonl")


def saved_labels(path: Path) -> dict[str | int, dict[str, Any]]:
    """By key."""
    rows = {}
    for number, line in enumerate(path.read_bytes().split(b"\n") if path.exists() else (), 1):
        try:
            if line.strip():
                row = json.loads(line)
                rows[row["key"]] = row | {"value": row["value"], "text": row["text"]}
        except (ValueError, LookupError, TypeError):
            raise ConfigError(f"Line {number} of {path} has no key, text and value.") from None
        if line.strip() and row.get("version", VERSION) > VERSION:
            raise ConfigError(f"{path} is from a later version. Upgrade typedraft.")
    return rows


def save_label(path: Path, row: Mapping[str, Any], like: Path) -> None:
    """Adds the row, or replaces the one with its key. A new file is no more open than `like`."""
    with filelock.FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            path.touch(like.stat().st_mode & 0o666 | 0o600)
        rows = saved_labels(path) | {row["key"]: {**row, "version": VERSION}}
        with replacing(path) as fresh:
            lines = (json.dumps(each, ensure_ascii=False) + "\n" for each in rows.values())
            fresh.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")
