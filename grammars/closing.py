"""Finds short endings for an output that ran out of tokens."""

import random
from collections.abc import Iterator

from typedraft.decoding import bitmask
from typedraft.grammars.matcher import Matcher

# In JSON, closers come first, then the starts of the shortest values.
PREFERRED = b'"}]0[{n,:1'
ATTEMPTS = 24
MAX_CHOICES = 400


def endings(matcher: Matcher) -> list[bytes]:
    """Byte strings that complete the grammar, shortest first. The search is repeatable."""
    return sorted(dict.fromkeys(_search(matcher)), key=len)


def _search(start: Matcher) -> Iterator[bytes]:
    vocabulary = start.vocabulary
    order = dict.fromkeys([*PREFERRED, *range(33, 127), *range(256)])
    bytewise = [
        vocabulary.ids[piece] for byte in order if (piece := bytes([byte])) in vocabulary.ids
    ]
    for attempt in range(ATTEMPTS):
        # The first attempt is greedy. Later ones stray more and more, to get out of loops.
        chance = random.Random(attempt)
        matcher, tokens = start.fork(), list[int]()
        for _ in range(MAX_CHOICES):
            if matcher.is_accepting():
                yield vocabulary.decode(tokens)
                break
            if not (run := matcher.forced_tokens()):
                allowed = bitmask.to_flags(matcher.mask())
                if not (options := [token for token in bytewise if allowed[token]]):
                    break
                stray = chance.random() < attempt / (2 * ATTEMPTS)
                run = [chance.choice(options) if stray else options[0]]
            if not all(map(matcher.consume, run)):
                break
            tokens += run
