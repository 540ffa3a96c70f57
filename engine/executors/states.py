"""Which request's delta-net state lies in which slot.

A state only spares scanning the paged inputs again, so losing one costs time and changes nothing.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from typedraft.decoding.spans import Span
from typedraft.engine.kernels.interface import Ints

STATE_BYTES = 2 << 30
MAX_SLOTS = 256
IDLE_STEPS = 8
"""A request that has missed so many steps has probably ended, so its slot may be taken."""
NO_STATE = (-1, 0, 0)


def slot_count(state_width: int) -> int:
    return min(max(STATE_BYTES // (4 * state_width), 1), MAX_SLOTS) if state_width else 0


@dataclass
class _Slot:
    index: int
    tokens: int = 0
    last_step: int = 0


class StateSlots:
    def __init__(self, count: int) -> None:
        self._count, self._step = count, 0
        self._by_request: OrderedDict[int, _Slot] = OrderedDict()
        """The least recently used first."""

    def plan(self, spans: Sequence[Span]) -> Ints:
        """`Batch.scans`. A state takes in only committed tokens, so a draft needs no rollback."""
        self._step += 1
        for request in (span.request for span in spans if span.request is not None):
            if request in self._by_request:
                self._by_request.move_to_end(request)
                self._by_request[request].last_step = self._step
        firsts: dict[int | None, tuple[int, int, int]] = {}
        scans = []
        for span in spans if self._count else ():
            if span.request in firsts:  # a request's branches may all read a state that none writes
                _, folded, kept = first = firsts[span.request]
                scans.append(first if folded == kept <= span.start else NO_STATE)
            else:
                scans.append(firsts.setdefault(span.request, self._scan(span)))
        return np.array(scans, np.int32)

    def _scan(self, span: Span) -> tuple[int, int, int]:
        if span.request is None or (slot := self._slot(span.request)) is None:
            return NO_STATE
        folded = slot.tokens if slot.tokens <= span.start else 0  # or it was preempted
        slot.tokens = max(min(span.committed, span.end), folded)
        return slot.index, folded, slot.tokens

    def _slot(self, request: int) -> _Slot | None:
        slots = self._by_request
        if request not in slots:
            idle = self._step - next((slot.last_step for slot in slots.values()), self._step)
            if len(slots) < self._count and idle < IDLE_STEPS:
                index = len(slots)
            elif idle:
                index = slots.popitem(last=False)[1].index
            else:
                return None
            slots[request] = _Slot(index, last_step=self._step)
        return slots[request]
