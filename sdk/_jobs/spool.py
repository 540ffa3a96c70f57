"""All records of an input, kept in a temporary file so that memory does not grow with them."""

import json
import pickle
import sqlite3
from collections.abc import Iterable, Iterator

from typedraft._jobs.inputs import Record
from typedraft.decoding.errors import ConfigError

MAX_COLUMNS = 1000


class Spool:
    def __init__(self, records: Iterable[Record]) -> None:
        """Reads them all, so that a fault in the input is found before a model loads."""
        self._database = sqlite3.connect("")
        self._database.executescript(
            "PRAGMA cache_size = -8000; CREATE TABLE rows (key UNIQUE, row)"
        )
        self.count = 0
        self.columns: dict[str, None] = {}
        """The named ones of a table, in their order."""
        for record in records:
            try:
                entry = json.dumps(record.key), pickle.dumps(record)
                self._database.execute("INSERT INTO rows VALUES (?, ?)", entry)
            except sqlite3.IntegrityError:
                raise ConfigError(
                    f"The key {record.key!r} appears twice. Choose another --key."
                ) from None
            except sqlite3.OperationalError as error:
                raise OSError(
                    f"The input cannot be copied to a temporary file ({error}). "
                    "Make room, or set TMPDIR."
                ) from None
            self.count += 1
            if len(self.columns) < MAX_COLUMNS:
                self.columns |= dict.fromkeys(name for name in record.cells if name)

    def __iter__(self) -> Iterator[Record]:
        for (row,) in self._database.execute("SELECT row FROM rows ORDER BY rowid"):
            yield pickle.loads(row)

    def get(self, key: str | int) -> Record | None:
        query = "SELECT row FROM rows WHERE key = ?"
        found = self._database.execute(query, [json.dumps(key)]).fetchone()
        return pickle.loads(found[0]) if found else None

    def close(self) -> None:
        self._database.close()
