"""Bounds on a whole run. They go on across a pause, in a note on the run's last turn."""

import math
import time
from dataclasses import dataclass
from typing import Any, Literal

from typedraft.decoding.checks import check_int, check_number
from typedraft.decoding.errors import ConfigError, RequestTimeoutError

NOTE, NOTE_VERSION = "typedraft", 1


@dataclass(frozen=True)
class Limits:
    max_turns: int
    max_calls: int | None
    max_total_tokens: int | None
    max_seconds: float | None

    def __post_init__(self) -> None:
        check_int("max_turns", self.max_turns, 1)
        check_int("max_calls", self.max_calls, 0, optional=True)
        check_int("max_total_tokens", self.max_total_tokens, 1, optional=True)
        if self.max_seconds is not None:
            check_number("max_seconds", self.max_seconds, 0, above_low=True)


class Budget:
    """What a run has spent. Time in which it is paused does not count."""

    def __init__(
        self, limits: Limits, timeout: float | None, messages: list[dict[str, Any]]
    ) -> None:
        """Takes the notes out of `messages`."""
        self.limits, self._timeout = limits, timeout
        self.tokens, seconds = 0, 0.0
        for message in messages:
            match message.pop(NOTE, None):
                case {"version": 1, "tokens": int(tokens), "seconds": int() | float() as taken}:
                    self.tokens, seconds = tokens, taken
                case None if message["role"] == "user":
                    self.tokens, seconds = 0, 0.0
                case None:
                    pass
                case _:
                    raise ConfigError("These messages are from a later version. Upgrade typedraft.")
        self._started = time.monotonic() - seconds

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def seconds_left(self) -> float | None:
        """Until the `timeout`, past which it raises."""
        if self._timeout is None:
            return None
        if (left := self._timeout - self.seconds) <= 0:
            raise RequestTimeoutError(
                f"The run took more than its timeout of {self._timeout:g} seconds."
            )
        return left

    def seconds_to_wait(self) -> float:
        """For work that the run can do without, until its first limit on time."""
        limits = filter(None, (self._timeout, self.limits.max_seconds))
        return max(min(limits, default=math.inf) - self.seconds, 0.0)

    def reached(
        self, turns: int, calls: int
    ) -> Literal["max_turns", "max_calls", "max_total_tokens", "max_seconds"] | None:
        limits = self.limits
        if limits.max_calls is not None and calls >= limits.max_calls:
            return "max_calls"
        if limits.max_total_tokens and self.tokens >= limits.max_total_tokens:
            return "max_total_tokens"
        if limits.max_seconds and self.seconds >= limits.max_seconds:
            return "max_seconds"
        return "max_turns" if turns + 1 >= limits.max_turns else None

    def note_in(self, messages: list[dict[str, Any]]) -> None:
        """Only where it matters, so that other runs' messages stay purely OpenAI's."""
        turns = [message for message in messages if message["role"] != "tool"]
        if turns and (self._timeout or self.limits.max_total_tokens or self.limits.max_seconds):
            spent = {"tokens": self.tokens, "seconds": round(self.seconds, 3)}
            turns[-1][NOTE] = {"version": NOTE_VERSION, **spent}
