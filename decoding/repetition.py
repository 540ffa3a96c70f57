"""Finds an output that goes round in circles."""

from collections.abc import Sequence

import numpy as np

LOOP_TOKENS = 512
"""A loop is this many tokens of exact repetition."""
MIN_REPEATS = 4
MAX_PERIOD = 256
"""In sampled tokens."""


class LoopWatch:
    """`allowed_repeats` is the largest bound in the constraint. A loop that has come round more
    often than that is in no bounded list or string."""

    def __init__(self, allowed_repeats: int) -> None:
        self._repeats = max(allowed_repeats + 1, MIN_REPEATS)
        self._periods = np.arange(1, MAX_PERIOD + 1)
        self._recent = np.zeros(MAX_PERIOD, np.int64)
        self._matches = np.zeros(MAX_PERIOD, np.int64)
        """For each period, how many runs in a row have equalled the one that far back."""
        self._lengths = [0]

    def add(self, run: Sequence[int]) -> bool:
        """Takes a sampled token with those that it forced, and says whether this is a loop."""
        digest = hash(tuple(run))
        self._matches = (self._matches + 1) * (self._recent == digest)
        self._recent[1:], self._recent[0] = self._recent[:-1], digest
        self._lengths.append(self._lengths[-1] + len(run))
        if self._lengths[-1] < LOOP_TOKENS:
            return False
        spans = self._matches + self._periods
        longest = spans[spans >= self._repeats * self._periods].max(initial=0)
        return bool(self._lengths[-1] - self._lengths[-1 - longest] >= LOOP_TOKENS)
