"""The responses that a client may come back to. They are kept in memory, for a while."""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from cachetools import TTLCache
from starlette.exceptions import HTTPException

from typedraft.server.protocols.body import Json

OVERHEAD_BYTES = 300
"""Of an entry, beside its JSON."""


class _Entry(NamedTuple):
    """All as JSON, so that its size is known before it is read."""

    response: bytes
    input: bytes
    output: dict[str, bytes]
    """By id, as items of a later input."""

    @property
    def size(self) -> int:
        return OVERHEAD_BYTES + sum(map(len, (self.response, self.input, *self.output.values())))


class ResponseStore:
    def __init__(
        self,
        max_bytes: int = 64_000_000,
        max_age_seconds: float = 3600.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._entries: TTLCache[str, _Entry] = TTLCache(
            max_bytes, max_age_seconds, clock, lambda entry: entry.size
        )
        self._lock = threading.Lock()

    def keep(self, response: Json, items: list[Json]) -> None:
        output = {item["id"]: _encoded(_without_logprobs(item)) for item in response["output"]}
        entry = _Entry(_encoded(response), _encoded(items), output)
        with self._lock, contextlib.suppress(ValueError):  # it alone is larger than the store
            self._entries[response["id"]] = entry

    def response(self, response_id: str) -> Json:
        response: Json = json.loads(self._entry(response_id).response)
        return response

    def conversation(self, response_id: str) -> list[bytes]:
        """The JSON of its input's list, and then that of each item of its output."""
        entry = self._entry(response_id)
        return [entry.input, *entry.output.values()]

    def item(self, item_id: str) -> bytes:
        """The JSON of an output item, whose id holds that of its response."""
        response_id = "resp_" + item_id.partition("_")[2].partition("_")[0]
        if found := self._entry(response_id, item_id).output.get(item_id):
            return found
        raise self._gone(item_id)

    def delete(self, response_id: str) -> None:
        with self._lock:
            if self._entries.pop(response_id, None) is None:
                raise self._gone(response_id)

    def _entry(self, response_id: str, asked_for: str = "") -> _Entry:
        with self._lock:
            if entry := self._entries.get(response_id):
                return entry
        raise self._gone(asked_for or response_id)

    def _gone(self, name: str) -> HTTPException:
        return HTTPException(
            404,
            f"{name!r:.100} is not found: it has expired, was deleted, or was never stored. "
            f"Responses are kept in memory for up to {self._entries.ttl / 60:g} minutes.",
        )


def _encoded(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="surrogatepass")


def _without_logprobs(item: Json) -> Json:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}
