"""The tokens that a drafter computes logits for. Its output head is much of what it costs."""

import numpy as np

from typedraft.decoding import bitmask
from typedraft.decoding.bitmask import Bitmask
from typedraft.decoding.vocabulary import Vocabulary

COMMON_TOKENS = 24_576
"""A tokenizer numbers its tokens roughly from the commonest on."""


def likely_mask(allowed: Bitmask, context: list[int], vocabulary: Vocabulary) -> Bitmask:
    """The common ones, those that end a turn, and those of the context. The kernels multiply 32 at
    a time."""
    words = COMMON_TOKENS // 32
    if np.count_nonzero(allowed) <= words:
        return allowed
    mask = np.zeros_like(allowed)
    own = np.array([*context, *vocabulary.end_ids]) >> 5
    own = own[own < bitmask.word_count(vocabulary.size)]
    mask[:words], mask[own] = allowed[:words], allowed[own]
    return mask
