"""What drafting costs the host. Beside a fast card, that can be more than it saves."""

from dataclasses import dataclass

RATE = 0.1
"""How far one step moves the averages."""
MAX_GROWTH = 2.0
"""A step's cost counts as at most so many times the usual, so a stall is ignored."""
REUSED_SHARE = 0.4
"""Of a row's time, about what is the grammar's, which a right guess spares its commit."""


@dataclass
class HostTime:
    row_seconds: float = 0.0
    """To look up the guesses for one row, and follow the grammar to the next."""
    _benefit_seconds: float = 0.0
    """What a row's look-up is expected to save, before that cost."""
    _credit_seconds: float = 0.0
    _spent: float = 0.0
    _rows: int = 0
    _benefit: float = 0.0

    @property
    def pays(self) -> bool:
        return self._benefit_seconds >= self.row_seconds

    def affordable(self, walks: int) -> int:
        """How many of a step's walks to look up guesses for. If that does not pay, a probe."""
        return walks if self.pays else max(int(self._credit_seconds / self.row_seconds), 0)

    def spared_seconds(self, kept: float) -> float:
        return kept * REUSED_SHARE * self.row_seconds

    def charge(self, seconds: float) -> None:
        self._spent += seconds

    def count_row(self, benefit_seconds: float) -> None:
        self._rows += 1
        self._benefit += max(benefit_seconds, 0)

    def end_step(self, earned_seconds: float) -> float:
        """`earned_seconds` may go to probes. Returns what the step's drafting took."""
        spent, rows, benefit = self._spent, self._rows, self._benefit
        self._spent, self._rows, self._benefit = 0.0, 0, 0.0
        self._credit_seconds = 0 if self.pays else self._credit_seconds + earned_seconds - spent
        if rows:
            each = min(spent / rows, MAX_GROWTH * self.row_seconds or spent)
            self.row_seconds += (each - self.row_seconds) * RATE
            self._benefit_seconds += (benefit / rows - self._benefit_seconds) * RATE
        return spent
