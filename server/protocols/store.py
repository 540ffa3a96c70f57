"""The responses that a client may come back to. They are kept in memory, for a while."""

import json
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException

from typedraft.server.protocols.body import Json

OVERHEAD_BYTES = 300
"""Of an entry, beside its JSON."""


@dataclass
class ResponseStore:
    max_bytes: int = 64_000_000
    max_age_seconds: float = 3600.0
    _entries: OrderedDict[str, tuple[float, bytes]] = field(default_factory=OrderedDict)
    """The oldest first, with its time. Each is the JSON of the response and of its whole input."""
    _bytes: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def keep(self, response: Json, items: list[Json]) -> None:
        data = json.dumps({"response": response, "input": items}).encode()
        with self._lock:
            self._entries[response["id"]] = time.monotonic(), data
            self._bytes += len(data) + OVERHEAD_BYTES
            self._evict()

    def response(self, response_id: str) -> Json:
        response: Json = self._entry(response_id)["response"]
        return response

    def conversation(self, response_id: str) -> list[Json]:
        entry = self._entry(response_id)
        return [*entry["input"], *entry["response"]["output"]]

    def item(self, item_id: str) -> Json:
        """An output item, whose id holds that of its response."""
        response_id = "resp_" + item_id.partition("_")[2].partition("_")[0]
        items: list[Json] = self._entry(response_id, item_id)["response"]["output"]
        if found := [item for item in items if item["id"] == item_id]:
            return found[0]
        raise self._gone(item_id)

    def delete(self, response_id: str) -> None:
        with self._lock:
            self._evict()
            if response_id not in self._entries:
                raise self._gone(response_id)
            self._drop(response_id)

    def _entry(self, response_id: str, asked_for: str = "") -> Json:
        with self._lock:
            self._evict()
            if response_id not in self._entries:
                raise self._gone(asked_for or response_id)
            data = self._entries[response_id][1]
        entry: Json = json.loads(data)
        return entry

    def _evict(self) -> None:
        while self._entries:
            oldest, (kept_at, _) = next(iter(self._entries.items()))
            if self._bytes <= self.max_bytes and time.monotonic() - kept_at < self.max_age_seconds:
                return
            self._drop(oldest)

    def _drop(self, response_id: str) -> None:
        self._bytes -= len(self._entries.pop(response_id)[1]) + OVERHEAD_BYTES

    def _gone(self, name: str) -> HTTPException:
        return HTTPException(
            404,
            f"{name!r:.100} is not found: it has expired, was deleted, or was never stored. "
            f"Responses are kept in memory for up to {self.max_age_seconds / 60:g} minutes.",
        )
