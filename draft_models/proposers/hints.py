"""Guesses that cost nothing: the grammar's own, and the model's from its last rejected draft."""

from collections.abc import Iterator

from typedraft.decoding.spans import Verdict
from typedraft.draft_models.walk import Guess, Lookup, Walk

LENGTHS = (8, 3)


class GrammarLookup(Lookup):
    """Forced text whose last token was held back, since a longer token might have covered it."""

    def guess(self, walk: Walk) -> Iterator[Guess]:
        if forced := walk.cursor.held_back():
            for token in walk.cursor.vocabulary.encode(forced)[:1]:
                yield Guess(token, "grammar", forced[-2:], 0.6 if forced.strip() else 0.3)


class RecycledLookup(Lookup):
    """A wrong guess at one field rarely changes what the model would write in the next. The rows
    after the mismatch were computed anyway, so their best tokens are the next step's guesses."""

    def __init__(self) -> None:
        self._hints: dict[int, dict[tuple[int, ...], int]] = {}

    def guess(self, walk: Walk) -> Iterator[Guess]:
        if hints := self._hints.get(walk.request):
            for length in LENGTHS:
                if (token := hints.get(tuple(walk.tokens[-length:]))) is not None:
                    prior = 0.75 if walk.constrained else 0.3
                    yield Guess(token, "recycled", (walk.constrained, length), prior)
                    return

    def observe(self, walk: Walk, verdict: Verdict) -> None:
        if verdict.hints:
            later = zip(walk.rows[len(verdict.samples) :], verdict.hints, strict=True)
            self._hints[walk.request] = {
                tuple(walk.tokens[max(0, row.position - length) : row.position]): token
                for row, token in reversed([*later])
                for length in LENGTHS
            }

    def forget(self, request: int) -> None:
        self._hints.pop(request, None)
