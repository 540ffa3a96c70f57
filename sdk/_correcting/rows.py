"""The rows of a job under review, the likeliest to be wrong first."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from typedraft._bulk.checkpoint import FORMAT, Key, Row
from typedraft._bulk.files import checkpoint_of
from typedraft._bulk.texts import Texts
from typedraft._files.document import Document
from typedraft.decoding.errors import ConfigError


class JobRow(NamedTuple):
    row: Row
    document: Document
    file: Path | None
    """That its pages can be drawn from."""


class JobRows:
    """They come from the checkpoint, or with none, from a JSON Lines output that has its texts."""

    def __init__(self, out: Path) -> None:
        self.texts, self._out = Texts(out), out
        is_lines = out.suffix.lower() in (".jsonl", ".ndjson")
        record = checkpoint_of(out) if self.texts.path.exists() or not is_lines else out
        if not (out.exists() and record.exists() and (is_lines or self.texts.path.exists())):
            raise ConfigError(
                f"{out} is no output of `typedraft extract` with its {self.texts.path.name} beside "
                "it. Run that command, or run it again."
            )
        self._lines: dict[Key, bytes] = {}
        ranks: dict[Key, tuple[bool, float]] = {}
        with record.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if (row := _row_of(line, f"Line {number} of {record}")) is not None:
                    lowest = min(row.get("confidence", {}).values(), default=0.0)
                    self._lines[row["key"]] = line
                    ranks[row["key"]] = row.get("accepted", False), lowest
        self.keys = sorted(ranks, key=ranks.__getitem__)
        if not self.keys:
            raise ConfigError(f"{out} has no rows.")

    def __getitem__(self, index: int) -> JobRow:
        row = json.loads(self._lines[key := self.keys[index]])
        return JobRow(row, *(self.texts.document(key) or (Document(row.get("text", "")), None)))


def _row_of(line: bytes, place: str) -> Row | None:
    """None for a header, and for a line that a running job has yet to finish."""
    try:
        row: Any = json.loads(line) if line.strip() else {"format": FORMAT}
        return None if row.get("format") == FORMAT else row | {"key": row["key"]}
    except (ValueError, LookupError, AttributeError):
        if line.endswith(b"\n"):
            raise ConfigError(f"{place} is no row of a job.") from None
        return None
