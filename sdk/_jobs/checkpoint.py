"""The record of a bulk job: JSON Lines, with a header and then one line for each finished row."""

import contextlib
import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, Self, TypeAlias

import filelock

from typedraft._files.replacing import append_whole, replacing
from typedraft.decoding.errors import ConfigError

FORMAT, LATEST_VERSION = "typedraft-checkpoint", 2
SYNC_SECONDS = 5.0

Key: TypeAlias = str | int
Row: TypeAlias = dict[str, Any]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


class JobCheckpoint:
    """Holds the file's lock while it is open. A line counts once its newline is written, so a
    crash or a full disk loses at most the line that was being written."""

    def __init__(
        self, path: str | os.PathLike[str], job: Mapping[str, Any], may_differ: Collection[str] = ()
    ) -> None:
        """`job` is the header. The stored one must equal it, but for what `may_differ`."""
        self._path = Path(path).expanduser()
        self._header, self._may_differ = {"format": FORMAT, **job}, may_differ
        self._is_header_stale = False
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._synced, self._turns = time.monotonic(), 0
        self.latest: Row | None = None
        """The row that finished last."""
        with contextlib.ExitStack() as resources:
            resources.enter_context(self._lock())
            self._file = self._path.open("a+b", buffering=0)
            resources.callback(lambda: self._file.close())
            # The keys are indexed in a temporary file, so that memory does not grow with the job.
            self._index = sqlite3.connect("", check_same_thread=False)
            resources.callback(self._index.close)
            self._index.execute("PRAGMA cache_size = -256")
            self._index.execute("CREATE TABLE rows (key PRIMARY KEY, prompt, start, size, turn)")
            self._read()
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._resources:
            os.fsync(self._file.fileno())

    def is_new(self, key: Key, prompt: str) -> bool:
        """Whether the row has yet to run. Asked once for each row, with its prompt's digest."""
        name, self._turns = json.dumps(key), self._turns + 1
        found = self._index.execute(
            "SELECT prompt, turn FROM rows WHERE key = ?", [name]
        ).fetchone()
        if found is None:
            self._index.execute(
                "INSERT INTO rows VALUES (?, ?, 0, 0, ?)", [name, prompt, self._turns]
            )
            return True
        if found[1]:
            raise ConfigError(f"The key {key!r} appears twice. Each row needs a key of its own.")
        if found[0] != prompt:
            raise self.changed(key)
        self._index.execute("UPDATE rows SET turn = ? WHERE key = ?", [self._turns, name])
        return False

    def changed(self, key: Key) -> ConfigError:
        return ConfigError(
            f"The text of row {key!r} has changed since {self._path} recorded it. "
            "Restore the input, or start a new checkpoint."
        )

    def record(self, row: Row) -> None:
        place, self.latest = self._append(row), row
        update = "UPDATE rows SET start = ?, size = ? WHERE key = ?"
        self._index.execute(update, [*place, json.dumps(row["key"])])
        if time.monotonic() - self._synced > SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def rows(self) -> Iterator[Row]:
        """The finished rows: in the order of the input as far as that has been read."""
        query = "SELECT start, size FROM rows WHERE size ORDER BY turn = 0, turn, start"
        for start, size in self._index.execute(query):
            yield json.loads(os.pread(self._file.fileno(), size, start))

    def forget(self, is_unwanted: Callable[[Row], bool]) -> bool:
        """Writes the file anew without some rows, before any has been asked for. Says if it did."""
        if not (self._is_header_stale or any(map(is_unwanted, self.rows()))):
            return False
        with replacing(self._path) as fresh, fresh.open("wb") as file:
            kept = (row for row in self.rows() if not is_unwanted(row))
            file.writelines(json.dumps(x).encode() + b"\n" for x in chain([self._header], kept))
        self._file.close()
        self._file, self.latest = self._path.open("a+b", buffering=0), None
        self._index.execute("DELETE FROM rows")
        self._read()
        return True

    def _lock(self) -> contextlib.AbstractContextManager[object]:
        real = self._path.resolve()
        lock = filelock.FileLock(real.with_name(f".{real.name}.lock"), thread_local=False)
        try:
            return lock.acquire(blocking=False)
        except filelock.Timeout:
            raise ConfigError(f"A job that is still running holds {self._path}.") from None

    def _read(self) -> None:
        header, whole = self._header, 0
        with self._path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                cut = not line.endswith(b"\n")
                if cut and (whole or json.dumps(header).encode().startswith(line)):
                    break
                try:
                    row = json.loads(line)
                    if whole:
                        entry = [json.dumps(row["key"]), row["prompt"], whole, len(line)]
                        self._index.execute("INSERT INTO rows VALUES (?, ?, ?, ?, 0)", entry)
                        self.latest = row
                except (ValueError, LookupError, TypeError, sqlite3.IntegrityError):
                    row = None
                if not whole:
                    self._check_header(None if cut else row)
                elif row is None:
                    raise ConfigError(
                        f"Line {number} of {self._path} is damaged. Delete it to run its row again."
                    )
                whole += len(line)
        self._file.truncate(whole)
        if not whole:
            self._append(header)

    def _check_header(self, header: Any) -> None:
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise ConfigError(f"{self._path} exists and is not a typedraft checkpoint.")
        if header.get("version") not in range(1, LATEST_VERSION + 1):
            raise ConfigError(f"{self._path} is of a later version. Upgrade typedraft.")
        if header["version"] != self._header["version"]:
            maker = "`map`" if header["version"] == 1 else "`typedraft extract` or `extract_each`"
            raise ConfigError(f"{self._path} is from {maker}, which alone resumes it.")
        changed = [x for x in self._header | header if header.get(x) != self._header.get(x)]
        self._is_header_stale = bool(changed)
        if refused := [name for name in changed if name not in self._may_differ]:
            way = "run those rows as a new job" if header["version"] == 1 else "add --retry-failed"
            raise ConfigError(
                f"{self._path} belongs to a job that differs in its {' and '.join(refused)}. "
                "Go back to that job's, or start a new checkpoint (with `extract`, a new --out). "
                f"To give cut rows more tokens, {way}."
            )

    def _append(self, row: Mapping[str, Any]) -> tuple[int, int]:
        line = json.dumps(row).encode() + b"\n"
        try:
            return append_whole(self._file, line), len(line)
        except OSError as error:
            reason = f"{error.strerror}. Finished rows are saved, so the job can be resumed"
            raise OSError(error.errno, reason, str(self._path)) from None
