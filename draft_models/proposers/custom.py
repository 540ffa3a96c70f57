"""Adapts a user's `Proposer`, which offers runs of tokens, to walks, which take one at a time."""

import operator
import warnings
from collections.abc import Sequence

from typedraft.draft_models.config import Proposer
from typedraft.draft_models.walk import Drafter, Guess, Walk


class CustomDrafter(Drafter):
    def __init__(self, proposer: Proposer) -> None:
        self._proposer = proposer
        self.name = type(proposer).__name__
        self._runs: dict[int, tuple[int, list[int]]] = {}

    def guess(self, walks: Sequence[Walk]) -> list[list[Guess]]:
        return [self._guess(walk) for walk in walks]

    def backlog(self, walk: Walk) -> int:
        return int(self._next_in_run(walk) is None)

    def forget(self, request: int) -> None:
        self._runs.pop(request, None)

    def _guess(self, walk: Walk) -> list[Guess]:
        if self._next_in_run(walk) is None:
            self._runs[walk.request] = (len(walk.tokens), self._ask(walk))
        token = self._next_in_run(walk)
        return [] if token is None else [Guess(token, self.name, walk.constrained, 0.6)]

    def _next_in_run(self, walk: Walk) -> int | None:
        start, run = self._runs.get(walk.request, (0, []))
        used = len(walk.tokens) - start
        return run[used] if 0 <= used < len(run) and walk.tokens[start:] == run[:used] else None

    def _ask(self, walk: Walk) -> list[int]:
        split = walk.sampler.prompt_length
        try:
            run = self._proposer.propose(walk.tokens[:split], walk.tokens[split:])
            return [operator.index(token) for token in run]
        except Exception as error:  # drafts are optional, so no request fails for them
            warnings.warn(f"{self.name}.propose failed: {error!r}", RuntimeWarning, stacklevel=1)
            return []
