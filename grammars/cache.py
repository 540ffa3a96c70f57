"""The latest results of slow work."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")


class Cache(Generic[T]):
    """Threads that ask for one key at the same time share the work. Failures are not kept."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: OrderedDict[Hashable, Future[T]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        own: Future[T] = Future()
        with self._lock:
            entry = self._entries.setdefault(key, own)
            self._entries.move_to_end(key)
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
        if entry is own:
            try:
                own.set_result(make())
            except BaseException as error:
                with self._lock:
                    self._entries.pop(key, None)
                own.set_exception(error)
        return entry.result()
