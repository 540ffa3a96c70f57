"""The rows of a job under review, the likeliest to be wrong first."""

import json
from pathlib import Path
from typing import Any

from typedraft._documents.document import Document
from typedraft._jobs.checkpoint import FORMAT, Key, Row
from typedraft._jobs.columns import lowest_confidence
from typedraft._jobs.file_job import checkpoint_of
from typedraft._jobs.texts import Texts
from typedraft.decoding.errors import ConfigError


class JobRows:
    """They come from the checkpoint, or with none, from a JSON Lines output that has its texts."""

    def __init__(self, out: Path) -> None:
        self.texts, self._out = Texts(out), out
        is_lines = out.suffix.lower() in (".jsonl", ".ndjson")
        self._record = checkpoint_of(out) if self.texts.path.exists() or not is_lines else out
        if not (out.exists() and self._record.exists() and (is_lines or self.texts.path.exists())):
            raise ConfigError(
                f"{out} is no output of `typedraft extract` with its {self.texts.path.name} beside "
                "it. Run that command, or run it again."
            )
        self._stamp: object = None
        self._texts: dict[Key, str] = {}
        self.rows: dict[Key, Row] = {}
        """In the order of the input."""
        self.ranked: list[Key] = []
        self.refresh()
        if not self.rows:
            raise ConfigError(f"{out} has no rows.")

    def refresh(self) -> None:
        """The job may be running, or may have been resumed."""
        if (stamp := stamp_of(self._record)) == self._stamp:
            return
        with self._record.open("rb") as lines:
            found = (_row_of(x, f"Line {n} of {self._record}") for n, x in enumerate(lines, 1))
            rows = {row["key"]: row for row in found if row}
        texts = self.texts.plain_texts()
        self.rows = {key: rows[key] for key in (*texts, *rows) if key in rows}
        self._texts, self._stamp = texts, stamp
        self.ranked = sorted(
            self.rows,
            key=lambda x: (rows[x].get("accepted", False), lowest_confidence(rows[x]) or 0),
        )

    def text(self, key: Key) -> str:
        return self._texts.get(key) or str(self.rows[key].get("text", ""))

    def document(self, key: Key) -> tuple[Document, Path | None]:
        """With the file that its pages can be drawn from."""
        return self.texts.document(key) or (Document(self.text(key)), None)


def stamp_of(path: Path) -> object:
    """It changes whenever the file does."""
    found = path.stat() if path.exists() else None
    return found and (found.st_ino, found.st_mtime_ns, found.st_size)


def _row_of(line: bytes, place: str) -> Row | None:
    """None for a header, and for a line that a running job has yet to finish."""
    try:
        row: Any = json.loads(line) if line.strip() else {"format": FORMAT}
        return None if row.get("format") == FORMAT else row | {"key": row["key"]}
    except (ValueError, LookupError, AttributeError):
        if line.endswith(b"\n"):
            raise ConfigError(f"{place} is no row of a job.") from None
        return None
