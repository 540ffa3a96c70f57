"""Learns how often each kind of guess is right, and weighs guesses against each other."""

import math
from collections.abc import Hashable, Sequence

from typedraft.draft_models.walk import Guess

LOG_LIMIT = 6.0
FIRST_RATE, MIN_RATE = 1.5, 0.15
"""Of the gradient steps, which shrink as a kind is seen more often."""


class Odds:
    """Each kind of guess has odds. A token's odds are the sum of those of its guesses, and the odds
    that no guess is right are 1. They are fitted by gradient steps on the likelihood."""

    def __init__(self) -> None:
        self._log_odds: dict[Hashable, float] = {}
        self._seen: dict[Hashable, int] = {}

    def rank(self, guesses: list[Guess]) -> float:
        """Moves the best guess to the front, and returns the chance that its token is right."""
        if not guesses:
            return 0.0
        each = [self._odds(guess) for guess in guesses]
        if len(each) == 1:
            return each[0] / (1 + each[0])
        by_token: dict[int, float] = {}
        for guess, odds in zip(guesses, each, strict=True):
            by_token[guess.token] = by_token.get(guess.token, 0) + odds
        best = max(range(len(each)), key=lambda i: (by_token[guesses[i].token], each[i]))
        guesses.insert(0, guesses.pop(best))
        return by_token[guesses[0].token] / (1 + sum(each))

    def runners_up(self, guesses: Sequence[Guess]) -> list[tuple[float, Guess]]:
        """A guess for each token but that of the first, with the chance that it is right."""
        each = [self._odds(guess) for guess in guesses]
        total, chances = 1 + sum(each), dict[int, tuple[float, Guess]]()
        for guess, odds in zip(guesses, each, strict=True):
            if guess.token != guesses[0].token:
                chance, first = chances.get(guess.token, (0, guess))
                chances[guess.token] = chance + odds / total, first
        return [*chances.values()]

    def learn(self, guesses: Sequence[Guess], sampled: int) -> None:
        each = [self._odds(guess) for guess in guesses]
        right = sum(odds for g, odds in zip(guesses, each, strict=True) if g.token == sampled)
        total = 1 + sum(each)
        for guess, odds in zip(guesses, each, strict=True):
            key = guess.source, guess.kind
            seen = self._seen[key] = self._seen.get(key, 0) + 1
            gradient = (odds / right if guess.token == sampled else 0) - odds / total
            log_odds = math.log(odds) + max(MIN_RATE, FIRST_RATE / math.sqrt(seen)) * gradient
            self._log_odds[key] = min(max(log_odds, -LOG_LIMIT), LOG_LIMIT)

    def _odds(self, guess: Guess) -> float:
        log_odds = self._log_odds.get((guess.source, guess.kind))
        return guess.prior / (1 - guess.prior) if log_odds is None else math.exp(log_odds)
