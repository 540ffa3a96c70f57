"""The one record of a review: each row's state in OUT.review, and the labels in their own file.

Both belong to a row's key and its text together, so another job under the same name finds none.
"""

import contextlib
import json
import sqlite3
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import filelock

from typedraft._jobs.checkpoint import Key, digest
from typedraft._labels.reviewed import Label, add_label, labels_path, saved_labels, write_labels
from typedraft._review.draft import Tree
from typedraft._review.job_rows import stamp_of
from typedraft.decoding.errors import ConfigError

VERSION = 1
TABLES = f"""
CREATE TABLE IF NOT EXISTS rows (key, text, is_aside, state, PRIMARY KEY (key, text));
CREATE TABLE IF NOT EXISTS exports (digest PRIMARY KEY);
PRAGMA user_version = {VERSION};
"""


@dataclass
class State:
    tree: Tree
    questions: dict[str, Any] = field(default_factory=dict)
    """By their fields' addresses."""
    is_aside: bool = False
    earlier: list[dict[str, Any]] = field(default_factory=list)
    """What each action has replaced, for undoing it."""
    actions: list[str] = field(default_factory=list)
    """The ids of those that have been applied."""


class Store:
    """Use it only while `locked`, since another process may be reviewing the same job."""

    def __init__(self, out: Path) -> None:
        self.labels_path, self._path = labels_path(out), out.with_name(f"{out.name}.review")
        self._mode = out.stat().st_mode & 0o666 | 0o600
        self._lock = filelock.FileLock(self.labels_path.with_name(f".{self.labels_path.name}.lock"))
        self._labels: dict[Key, dict[str, Label]] = {}
        """By their key, and by their text as it was read."""
        self._stamp: object = None
        self._path.touch(self._mode)
        self._database = sqlite3.connect(self._path, check_same_thread=False)
        with self.locked():
            if self._database.execute("PRAGMA user_version").fetchone()[0] > VERSION:
                raise ConfigError(f"{self._path} is from a later version. Upgrade typedraft.")
            self._database.executescript(TABLES)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            with self._lock, self._database:
                if (stamp := stamp_of(self.labels_path)) != self._stamp:
                    labels, self._labels = saved_labels(self.labels_path), {}
                    for label in labels:
                        own = self._labels.setdefault(label["key"], {})
                        own[str(label.get("read", label["text"]))] = label
                    self._stamp = stamp
                yield
        except sqlite3.Error as error:
            raise ConfigError(f"{self._path} cannot be used: {error}.") from None

    def label(self, key: Key, text: str) -> Label | None:
        return self._labels.get(key, {}).get(text)

    def set_label(self, key: Key, text: str, label: Label | None) -> None:
        if label == (old := self.label(key, text)):
            return
        self.labels_path.touch(self._mode)
        self._stamp = None  # so that the file is read again, should writing it fail
        own = self._labels.setdefault(key, {})
        own.update({text: label}) if label else own.pop(text)
        if label and old is None:
            add_label(self.labels_path, label)
        else:
            write_labels(self.labels_path, (x for y in self._labels.values() for x in y.values()))
        self._stamp = stamp_of(self.labels_path)

    def state(self, key: Key, text: str) -> State | None:
        query = "SELECT state FROM rows WHERE key = ? AND text = ?"
        found = self._database.execute(query, [json.dumps(key), digest(text)]).fetchone()
        return State(**json.loads(found[0])) if found else None

    def set_state(self, key: Key, text: str, state: State) -> None:
        entry = [json.dumps(key), digest(text), state.is_aside, json.dumps(asdict(state))]
        self._database.execute("REPLACE INTO rows VALUES (?, ?, ?, ?)", entry)

    def set_aside(self) -> dict[Key, set[str]]:
        """The digests of the texts, by their keys."""
        found: dict[Key, set[str]] = {}
        for key, text in self._database.execute("SELECT key, text FROM rows WHERE is_aside"):
            found.setdefault(json.loads(key), set()).add(text)
        return found

    def note_export(self, mark: str) -> None:
        self._database.execute("REPLACE INTO exports VALUES (?)", [mark])

    def has_exported(self, mark: str) -> bool:
        return bool(
            self._database.execute("SELECT 1 FROM exports WHERE digest = ?", [mark]).fetchone()
        )
