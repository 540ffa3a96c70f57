"""The latest results of slow work."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

from typedraft.grammars.budget import AbandonedError

T = TypeVar("T")


class Cache(Generic[T]):
    """Threads that ask for one key at the same time share the work. Failures are not kept.

    It holds `size` entries, or fewer if their keys spell more than `max_chars` together.
    """

    def __init__(self, size: int, max_chars: float = math.inf) -> None:
        self._size, self._max_chars = size, max_chars
        self._entries: OrderedDict[Hashable, tuple[Future[T], int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        while True:
            entry, is_new = self._entry(key)
            if is_new:
                try:
                    entry.set_result(make())
                except BaseException as error:
                    with self._lock:
                        self._entries.pop(key, None)
                    entry.set_exception(error)
            if is_new or not isinstance(entry.exception(), AbandonedError):  # by another's caller
                return entry.result()

    def _entry(self, key: Hashable) -> tuple[Future[T], bool]:
        with self._lock:
            if is_new := key not in self._entries:
                self._entries[key] = Future(), len(repr(key))
                while len(self._entries) > 1 and self._is_overfull():
                    self._entries.popitem(last=False)
            self._entries.move_to_end(key)
            return self._entries[key][0], is_new

    def _is_overfull(self) -> bool:
        chars = sum(count for _, count in self._entries.values())
        return len(self._entries) > self._size or chars > self._max_chars
