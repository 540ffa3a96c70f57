"""Guesses from a smaller model or a head, which samples under the target's masks with the target's
noise."""

import math
from collections.abc import Sequence
from typing import Protocol

from typedraft.decoding.errors import ModelError
from typedraft.decoding.sampler import Logits, logprob_of
from typedraft.decoding.spans import Verdict
from typedraft.draft_models.walk import Drafter, Guess, Walk

MOST_GUESSES, LEAST_CHANCE = 3, 0.05
"""At one position: no more guesses than that, and none once so little probability is left."""


class DraftRunner(Protocol):
    """A model or a head, with a KV cache of its own."""

    name: str

    def next_logits(self, walks: Sequence[Walk]) -> list[Logits | None]:
        """Masked logits for each walk's last row, which the caller may change, or None where the
        model has no room for it."""

    def backlog(self, walk: Walk) -> int | None: ...

    def rewind(self, request: int, length: int) -> None:
        """Keeps at most `length` tokens of what it has computed."""

    def release(self, request: int) -> None: ...

    def close(self) -> None: ...


class ModelDrafter(Drafter):
    def __init__(self, runner: DraftRunner) -> None:
        self._runner, self.name = runner, runner.name

    def guess(self, walks: Sequence[Walk]) -> list[list[Guess]]:
        return [
            _sample(self.name, *each)
            for each in zip(walks, self._runner.next_logits(walks), strict=True)
        ]

    def backlog(self, walk: Walk) -> int | None:
        return self._runner.backlog(walk)

    def observe(self, walk: Walk, verdict: Verdict) -> None:
        self._runner.rewind(walk.request, walk.rows[len(verdict.samples) - 1].position)

    def forget(self, request: int) -> None:
        self._runner.release(request)


def _sample(source: str, walk: Walk, logits: Logits | None) -> list[Guess]:
    """The token that the target's noise picks, and those that it would pick next."""
    if logits is None:
        return []
    try:
        token = walk.sampler.pick(logits, walk.tokens, len(walk.tokens))
    except ModelError:  # the mask allows no token that the draft model has
        return []
    chance = math.exp(logprob := logprob_of(token, logits).logprob)
    normaliser, left, eighths = logits.item(token) - logprob, 1 - chance, round(8 * chance)
    guesses = [Guess(token, source, (walk.constrained, eighths), 0.3 + 0.075 * eighths)]
    while len(guesses) < MOST_GUESSES and left > LEAST_CHANCE:
        logits[token] = -math.inf
        token = walk.sampler.pick(logits, walk.tokens, len(walk.tokens))
        left -= (chance := math.exp(logits.item(token) - normaliser))
        kind = (walk.constrained, len(guesses), round(8 * chance))
        guesses.append(Guess(token, source, kind, 0.05 + chance / 5))
    return guesses
