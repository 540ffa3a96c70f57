"""What a forward pass costs on this machine, learnt from the clock."""

import math

SHARPNESS = 2
PRIOR_FREE_TOKENS = 12


class StepCost:
    """The longer of reading the weights and multiplying the tokens, with a soft knee between."""

    def __init__(self) -> None:
        self.floor = 0.0
        """Seconds to read the weights. 0 until the first observation."""
        self.per_token = 0.0
        self._evidence = [0.0, 0.0]

    def seconds(self, tokens: float) -> float:
        total: float = (self.floor**SHARPNESS + (self.per_token * tokens) ** SHARPNESS) ** (
            1 / SHARPNESS
        )
        return total

    def observe(self, tokens: float, seconds: float) -> None:
        seconds = max(seconds, 1e-7)
        if not self.floor:
            self.floor, self.per_token = PRIOR_FREE_TOKENS, 1
            scale = seconds / self.seconds(tokens)
            self.floor, self.per_token = self.floor * scale, scale
            return
        predicted = self.seconds(tokens)
        # A stall says little about the next step, so a slow one moves the estimate only so far.
        error = min(math.log(seconds / predicted), 0.5)
        compute_share = (self.per_token * tokens / predicted) ** SHARPNESS
        self.floor *= math.exp(self._rate(0, 1 - compute_share) * error)
        self.per_token *= math.exp(self._rate(1, compute_share) * error)
        # Steps of one size say nothing about the other term, which must not be left far behind.
        self.per_token = min(max(self.per_token, self.floor / 256), self.floor)

    def _rate(self, term: int, share: float) -> float:
        self._evidence[term] += share
        return share * max(0.1, 1 / (1 + self._evidence[term] / 2))
