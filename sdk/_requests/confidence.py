"""How sure the model was of each field of a value."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

from typedraft.decoding.sampler import TokenLogprob
from typedraft.decoding.vocabulary import Vocabulary


def field_confidence(
    logprobs: Sequence[TokenLogprob],
    vocabulary: Vocabulary,
    text: str,
    spans: Iterable[tuple[int, int, str]],
) -> dict[str, float]:
    """`text` is the value's, and ends the output. A value with no fields is listed under ""."""
    token_ends = [*accumulate(len(vocabulary.pieces[entry.token_id]) for entry in logprobs)]
    offset = max(token_ends, default=0) - len(text.encode())
    in_bytes = [*accumulate((len(char.encode()) for char in text), initial=offset)]

    def chance(first: int, end: int) -> float:
        return min(math.exp(math.fsum(entry.logprob for entry in logprobs[first:end])), 1.0)

    fields = {
        pointer: chance(
            bisect_right(token_ends, in_bytes[start]), bisect_left(token_ends, in_bytes[end]) + 1
        )
        for start, end, pointer in sorted(spans)
    }
    return fields or {"": chance(bisect_right(token_ends, offset), len(logprobs))}
