"""How alike texts are in their wording: the cosine of their tf-idf over pieces of words."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

PIECE_LENGTHS = (3, 4, 5)


class TextIndex:
    def __init__(self, texts: Sequence[str]) -> None:
        counts = [*map(_pieces, texts)]
        spread = Counter(piece for count in counts for piece in count)
        self._size = len(texts)
        self._rarity = {
            piece: 1 + math.log((1 + len(texts)) / (1 + n)) for piece, n in spread.items()
        }
        postings: defaultdict[str, dict[int, float]] = defaultdict(dict)
        for number, count in enumerate(counts):
            for piece, weight in self._vector(count).items():
                postings[piece][number] = weight
        self._postings = {
            piece: (np.array([*found]), np.array([*found.values()]))
            for piece, found in postings.items()
        }

    def similarities(self, text: str) -> NDArray[np.float64]:
        """To each of the texts, from 0 to 1."""
        sums = np.zeros(self._size)
        for piece, weight in self._vector(_pieces(text)).items():
            if piece in self._postings:
                numbers, weights = self._postings[piece]
                sums[numbers] += weight * weights
        return sums

    def _vector(self, count: Counter[str]) -> dict[str, float]:
        weights = {
            piece: (1 + math.log(n)) * self._rarity.get(piece, 1.0) for piece, n in count.items()
        }
        length = math.hypot(*weights.values())
        return {piece: weight / length for piece, weight in weights.items()}


def _pieces(text: str) -> Counter[str]:
    """All digits count as one, so that numbers of one shape are alike."""
    words = (f" {word} " for word in re.findall(r"[^\W_]+", re.sub(r"\d", "0", text.casefold())))
    return Counter(
        word[start : start + length]
        for word in words
        for length in PIECE_LENGTHS
        for start in range(len(word) - length + 1)
    )
