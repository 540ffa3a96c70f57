"""Guesses from what the model chose after the same last tokens in earlier requests."""

from collections.abc import Iterator

from typedraft.decoding.spans import Verdict
from typedraft.draft_models.walk import Guess, Lookup, Walk

LENGTHS = (1, 2, 4, 7, 12, 20, 32)
FOLLOWERS = 6
MAX_COUNT = 64
SMOOTHING, NEGLIGIBLE = 2.0, 0.01


class SuffixLookup(Lookup):
    """Counts the sampled tokens that follow suffixes of a few fixed lengths.

    Work for a token is constant. Memory is bounded by two generations of `capacity` suffixes: when
    the young one is full the old one is dropped, and a suffix that is seen again moves up.
    """

    learns_late = True

    def __init__(self, capacity: int = 25_000) -> None:
        self._capacity = capacity
        self._young: dict[int, dict[int, int]] = {}
        self._old: dict[int, dict[int, int]] = {}

    def __len__(self) -> int:
        return len(self._young) + len(self._old)

    def guess(self, walk: Walk) -> Iterator[Guess]:
        levels = []
        for key in _keys(walk, len(walk.tokens)):
            if (counts := self._young.get(key) or self._old.get(key)) is None:
                break
            levels.append(counts)
        # Each suffix has its own counts, and leaves the rest of its weight to the shorter ones.
        chances: dict[int, float] = {}
        depth, weight = len(levels), 1.0
        for counts in reversed(levels):
            weight /= sum(counts.values()) + SMOOTHING
            for token, count in counts.items():
                chances[token] = chances.get(token, 0) + weight * count
            if (weight := weight * SMOOTHING) < NEGLIGIBLE:
                break
        for token in sorted(chances, key=chances.__getitem__, reverse=True):
            if walk.allows(token):
                tenths = round(chances[token] * 10)
                kind = (walk.constrained, depth // 2, tenths)
                yield Guess(token, "suffix", kind, min(max(tenths / 11, 0.05), depth / 4))
                return

    def observe(self, walk: Walk, verdict: Verdict) -> None:
        for row, (token, *_) in zip(walk.rows, verdict.samples, strict=False):
            for key in _keys(walk, row.position):
                counts = self._young[key] = self._young.get(key) or self._old.pop(key, {})
                if token not in counts and len(counts) == FOLLOWERS:
                    del counts[min(counts, key=counts.__getitem__)]
                counts[token] = counts.get(token, 0) + 1
                if counts[token] > MAX_COUNT:  # lets the counts follow a change in the data
                    self._young[key] = {other: (n + 1) // 2 for other, n in counts.items()}
            if len(self._young) >= self._capacity:
                self._young, self._old = {}, self._young


def _keys(walk: Walk, end: int) -> list[int]:
    tail = tuple(walk.tokens[max(0, end - LENGTHS[-1]) : end])
    return [hash((walk.namespace, tail[-length:])) for length in LENGTHS]
