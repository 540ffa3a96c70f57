"""What a forward pass costs on this machine, learnt from the clock."""

import math
from collections.abc import Callable

SHARPNESS = 3
CPU_FREE_TOKENS, CARD_FREE_TOKENS = 12, 800
"""Until the clock says otherwise, multiplying this many tokens takes as long as the reading. For a
card that is hopeful, since long drafts soon correct it, and none never would."""
MAX_FREE_RATIO = 20
"""The clock may say so many times that."""
MAX_LOG_ERROR = 0.5
MIN_RATE = 0.1


class StepCost:
    """The longer of reading the weights and multiplying the tokens, with a soft knee between."""

    def __init__(
        self, reads: Callable[[float], float] | None = None, *, on_card: bool = False
    ) -> None:
        self._free_tokens = CARD_FREE_TOKENS if on_card else CPU_FREE_TOKENS
        self._reads = reads
        """With experts, more tokens read more weights: how many times as much as one token."""
        self.floor_seconds = 0.0
        """To read the weights. 0 until the first observation."""
        self.token_seconds = 0.0
        self._evidence = [0.0, 0.0]

    def seconds(self, tokens: float) -> float:
        reading, multiplying = self.floor_seconds, self.token_seconds * tokens
        reading *= self._reads(tokens) if self._reads else 1
        return math.pow(reading**SHARPNESS + multiplying**SHARPNESS, 1 / SHARPNESS)

    def observe(self, tokens: float, seconds: float) -> None:
        seconds = max(seconds, 1e-7)
        if not self.floor_seconds:
            self.floor_seconds, self.token_seconds = self._free_tokens, 1
            scale = seconds / self.seconds(tokens)
            self.floor_seconds, self.token_seconds = self.floor_seconds * scale, scale
            return
        predicted = self.seconds(tokens)
        # A stall says little about the next step, so a slow one moves the estimate only so far.
        error = min(math.log(seconds / predicted), MAX_LOG_ERROR)
        compute_share = (self.token_seconds * tokens / predicted) ** SHARPNESS
        self.floor_seconds *= math.exp(self._rate(0, 1 - compute_share) * error)
        self.token_seconds *= math.exp(self._rate(1, compute_share) * error)
        # Steps of one size say nothing about the other term, which must not be left far behind.
        least = self.floor_seconds / (MAX_FREE_RATIO * self._free_tokens)
        self.token_seconds = min(max(self.token_seconds, least), self.floor_seconds)

    def _rate(self, term: int, share: float) -> float:
        self._evidence[term] += share
        return share * max(MIN_RATE, 1 / (1 + self._evidence[term] / 2))
