"""The file beside a job's output that keeps what was read: for a resume, and for the review
page."""

import contextlib
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from typedraft._documents.document import Document, dumps, loads, text_in
from typedraft._documents.read import PLAIN
from typedraft._jobs.checkpoint import Key, file_digest
from typedraft._jobs.inputs import Record
from typedraft.decoding.errors import ConfigError

VERSION = 1
TABLES = """
CREATE TABLE IF NOT EXISTS readings (digest PRIMARY KEY, document);
CREATE TABLE IF NOT EXISTS rows (key PRIMARY KEY, text, path, digest);
CREATE TABLE IF NOT EXISTS job (name PRIMARY KEY, value);
"""


class Texts:
    """An SQLite database, which is made when it is first written to."""

    def __init__(self, out: Path) -> None:
        self.path, self._out = out.with_name(out.name + ".texts"), out
        self._opened: sqlite3.Connection | None = None
        self._digests: dict[str, str] = {}

    def reading(self, path: Path, read: Callable[[Path], Document]) -> Document:
        """A file is read only once, unless it changes or had parts that were not read."""
        if path.suffix.lower() in PLAIN or not path.is_file():
            return read(path)
        try:
            digest = self._digests[str(path)] = file_digest(path)
        except OSError:
            return read(path)
        stored = self._one("SELECT document FROM readings WHERE digest = ?", digest)
        if stored and not (document := loads(stored[0])).unread:
            return replace(document, name=str(path))
        document = read(path)
        with self._database() as database:
            database.execute("REPLACE INTO readings VALUES (?, ?)", [digest, dumps(document)])
        return document

    def keep(self, records: Iterable[Record], schema: str, locale: str | None) -> None:
        def entry(record: Record) -> list[str | None]:
            digest = self._digests.get(record.place) if record.document else None
            path = json.dumps(str(Path(record.place).absolute())) if digest else None
            return [
                json.dumps(record.key),
                None if digest else json.dumps(record.text),
                path,
                digest,
            ]

        with self._database() as database:
            database.executemany("REPLACE INTO rows VALUES (?, ?, ?, ?)", map(entry, records))
            database.executemany(
                "REPLACE INTO job VALUES (?, ?)", [("schema", schema), ("locale", locale)]
            )

    def setting(self, name: str) -> str | None:
        found = self._one("SELECT value FROM job WHERE name = ?", name)
        return str(found[0]) if found and found[0] else None

    def document(self, key: Key) -> tuple[Document, Path | None] | None:
        """With its file, if that is still as it was read."""
        query = "SELECT text, path, digest, document FROM rows LEFT JOIN readings USING (digest)"
        if (found := self._one(f"{query} WHERE key = ?", json.dumps(key))) is None:
            return None
        text, name, digest, stored = found
        if not stored:
            return Document(json.loads(text or '""')), None
        places = self._places_of(Path(json.loads(name)))
        return loads(stored), next((x for x in places if _has_digest(x, digest)), None)

    def plain_texts(self) -> dict[Key, str]:
        """Of all rows, in the order of the input."""
        if not self.path.exists():
            return {}
        query = "SELECT key, text, document FROM rows LEFT JOIN readings USING (digest)"
        with self._database() as database:
            return {
                json.loads(key): text_in(stored) if stored else json.loads(text or '""')
                for key, text, stored in database.execute(f"{query} ORDER BY rows.rowid")
            }

    def _places_of(self, path: Path) -> Iterator[Path]:
        """Where it was read, and where it is if it has moved along with the output."""
        yield path
        for folder in self._out.absolute().parents[:3]:
            yield from (folder.joinpath(*path.parts[n:]) for n in range(1, len(path.parts)))

    def close(self) -> None:
        if self._opened:
            self._opened.close()

    def _one(self, query: str, value: str) -> Any:
        if not self.path.exists():
            return None
        with self._database() as database:
            return database.execute(query, [value]).fetchone()

    @contextlib.contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        """One transaction."""
        try:
            self._opened = self._opened or self._open()
            with self._opened:
                yield self._opened
        except sqlite3.Error as error:
            raise ConfigError(
                f"{self.path} cannot be used: {error}. Unless the disk is full, delete that file. "
                "The job can be resumed."
            ) from None

    def _open(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch(self._out.stat().st_mode & 0o666 | 0o600 if self._out.exists() else 0o666)
        database = sqlite3.connect(self.path, check_same_thread=False)
        if database.execute("PRAGMA user_version").fetchone()[0] > VERSION:
            raise ConfigError(f"{self.path} is from a later version. Upgrade typedraft.")
        database.executescript(f"{TABLES} PRAGMA user_version = {VERSION};")
        return database


def _has_digest(path: Path, digest: str) -> bool:
    with contextlib.suppress(OSError):
        return path.is_file() and file_digest(path) == digest
    return False
