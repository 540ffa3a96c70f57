"""What drafting costs the host. Beside a fast card, that can be more than it saves."""

from dataclasses import dataclass

RATE = 0.1
"""How far one step moves the averages."""
PROBED_ONE_IN = 32
"""Of the walks, while looking up does not seem to pay."""
MAX_GROWTH = 2.0
"""A step's cost counts as at most so many times the usual, so a stall is ignored."""


@dataclass
class HostTime:
    row_seconds: float = 0.0
    """To look up the guesses for one row, follow the grammar, and learn from them."""
    benefit_seconds: float = 0.0
    """What a row's look-up is expected to save, before that cost."""
    _seconds: float = 0.0
    _rows: int = 0
    _benefit: float = 0.0
    _unprobed: int = 0

    def affordable(self, walks: int) -> int:
        """How many of a step's walks to look up guesses for."""
        if self.benefit_seconds >= self.row_seconds:
            return walks
        probes, self._unprobed = divmod(self._unprobed + walks, PROBED_ONE_IN)
        return probes

    def charge(self, seconds: float) -> None:
        self._seconds += seconds

    def count_row(self, benefit_seconds: float) -> None:
        self._rows += 1
        self._benefit += max(benefit_seconds, 0)

    def end_step(self) -> None:
        if self._rows:
            each = self._seconds / self._rows
            each = min(each, MAX_GROWTH * self.row_seconds) if self.row_seconds else each
            self.row_seconds += (each - self.row_seconds) * RATE
            self.benefit_seconds += (self._benefit / self._rows - self.benefit_seconds) * RATE
            self._seconds, self._rows, self._benefit = 0.0, 0, 0.0
