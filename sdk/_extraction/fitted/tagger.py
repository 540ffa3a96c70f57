"""A log-linear model of where one field's values stand, fitted to labelled texts in a second.

A stretch's score is the sum of its features' weights. A single value is a softmax over all of a
text's stretches and null. For a list, each stretch is in it or not by itself.
"""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from typedraft._documents.source import Source
from typedraft._extraction.fitted.span_features import Hashes, Indices, Stretches

Floats: TypeAlias = NDArray[np.float64]

FEWEST_VALUES, TAGGABLE_SHARE = 4, 0.8
"""A tagger needs so many values, and that share of them must be short enough for a stretch."""
FEWEST_TEXTS = 2
"""A feature of fewer texts is left out, or it would explain them and teach nothing of others."""
STEPS, RATE, MOMENTUM, WEIGHT_DECAY = 60, 0.15, 0.7, 0.3
NEGLIGIBLE_WEIGHT, NEGLIGIBLE_CHANCE, MAX_SCORE = 0.02, 1e-4, 60


class TaggedText(NamedTuple):
    """A labelled text, for one field."""

    stretches: Stretches
    places: Sequence[Source]
    """All where one of its values stands."""
    values: int

    def is_value(self) -> NDArray[np.bool_]:
        found = np.zeros(len(self.stretches.starts), bool)
        for place in self.places:
            found |= (self.stretches.starts == place.start) & (self.stretches.ends == place.end)
        return found


@dataclass(frozen=True, eq=False)
class Tagger:
    is_list: bool
    has_null: bool
    values: int
    """How many it has learnt from."""
    bias: float
    features: Hashes
    """Sorted."""
    weights: NDArray[np.float16]
    filled: float = 0.0
    """The share of its texts that have a value."""

    @classmethod
    def fit(cls, rows: Sequence[TaggedText], *, is_list: bool) -> Self | None:
        marked = [(row, row.is_value()) for row in rows]
        marked = [(row, marks) for row, marks in marked if marks.any() or not row.values]
        values = sum(row.values for row, _ in marked)
        if values < max(FEWEST_VALUES, TAGGABLE_SHARE * sum(row.values for row in rows)):
            return None
        texts, marks = [row.stretches for row, _ in marked], [marks for _, marks in marked]
        is_value, features = np.concatenate(marks), _common_features(texts)
        candidates = _Candidates(texts, features)
        has_null = not is_list and any(not row.values for row in rows)
        bias = float(np.log((is_value.sum() if is_list else len(texts)) / len(is_value)))

        weights, squares, velocity = np.zeros((3, len(features)))
        for _ in range(STEPS):  # of Adagrad, with momentum
            odds = candidates.odds(weights, bias)
            if is_list:
                errors = odds / (1 + odds) - is_value
            else:  # a value that stands twice is right in either place
                right = odds * is_value
                errors = odds / (candidates.in_text(odds) + has_null)
                errors -= right / (candidates.in_text(right) + np.exp(-2 * MAX_SCORE))
            gradient = candidates.gradient(errors) + WEIGHT_DECAY * weights
            squares += gradient**2
            velocity = MOMENTUM * velocity + gradient
            weights -= RATE * velocity / np.sqrt(squares + 1)
        kept = abs(weights) > NEGLIGIBLE_WEIGHT
        stored = features[kept], weights[kept].astype(np.float16)
        filled = round(sum(bool(row.values) for row in rows) / len(rows), 3)
        return cls(is_list, has_null, values, bias, *stored, filled)

    def chances(self, text: Stretches) -> dict[Source | None, float]:
        """Of each place where a value may well stand, and under None, that there is none."""
        candidates = _Candidates([text], self.features)
        odds = candidates.odds(self.weights.astype(float), self.bias)
        total = 1 + odds if self.is_list else odds.sum() + self.has_null
        chances, starts, ends = odds / total, candidates.starts, candidates.ends
        found: dict[Source | None, float] = {
            Source(int(starts[index]), int(ends[index])): float(chances[index])
            for index in np.flatnonzero(chances > NEGLIGIBLE_CHANCE)
        }
        return found | {None: float(1 / total)} if self.has_null else found

    def as_json(self) -> dict[str, Any]:
        arrays = {"features": self.features.astype("<u4"), "weights": self.weights.astype("<f2")}
        return vars(self) | {k: base64.b64encode(v.tobytes()).decode() for k, v in arrays.items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        features = np.frombuffer(base64.b64decode(stored["features"]), "<u4")
        weights = np.frombuffer(base64.b64decode(stored["weights"]), "<f2").reshape(features.shape)
        fields: dict[str, Any] = stored | {"features": features, "weights": weights}
        return cls(**fields)


class _Candidates:
    """The stretches of several texts, with their features by number.
    Unknown features all have the number after the last, and no weight."""

    def __init__(self, texts: Sequence[Stretches], known: Hashes) -> None:
        def numbers(parts: Sequence[Hashes]) -> Indices:
            hashes = np.concatenate(parts)
            at = np.searchsorted(known, hashes)
            return np.where(np.append(known, 0)[at] == hashes, at, len(known))

        offsets = np.cumsum([0, *(len(text.features.first) for text in texts)])
        text_of = np.repeat(np.arange(len(texts)), [len(text.starts) for text in texts])
        self._firsts = np.concatenate([text.first_words for text in texts]) + offsets[text_of]
        self._lasts = np.concatenate([text.last_words for text in texts]) + offsets[text_of]
        self.starts = np.concatenate([text.starts for text in texts])
        self.ends = np.concatenate([text.ends for text in texts])
        self._numbers = [*map(numbers, zip(*(text.features for text in texts), strict=True))]
        self._text_of, self._words, self._known = text_of, offsets[-1], len(known)

    def odds(self, weights: Floats, bias: float) -> Floats:
        padded = np.append(weights, 0)
        first, last, within, whole = (padded[numbers].sum(1) for numbers in self._numbers)
        running = np.cumsum(within)
        scores = (first + within - running)[self._firsts] + (last + running)[self._lasts] + whole
        odds: Floats = np.exp(np.clip(scores + bias, -MAX_SCORE, MAX_SCORE))
        return odds

    def gradient(self, errors: Floats) -> Floats:
        """For each feature, the sum of the errors of the stretches that have it."""
        first, last = (np.bincount(at, errors, self._words) for at in (self._firsts, self._lasts))
        within = np.cumsum(first - last) + last
        sums = np.zeros(self._known + 1)
        for numbers, each in zip(self._numbers, (first, last, within, errors), strict=True):
            sums += np.bincount(numbers.ravel(), np.repeat(each, numbers.shape[1]), len(sums))
        return sums[:-1]

    def in_text(self, values: Floats) -> Floats:
        """For each stretch, the sum over those of its text."""
        return np.asarray(np.bincount(self._text_of, values)[self._text_of], float)


def _common_features(texts: Sequence[Stretches]) -> Hashes:
    of_each = [np.unique(np.concatenate(text.features, axis=None)) for text in texts]
    features, counts = np.unique(np.concatenate(of_each), return_counts=True)
    return features[counts >= FEWEST_TEXTS]
