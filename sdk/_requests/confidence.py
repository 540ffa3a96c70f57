"""How sure the model was: of each field of a value, and of each option of a choice."""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterator, Sequence
from itertools import accumulate

from typedraft.decoding.sampler import TokenLogprob
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.grammars.schema.document import pointer_step

_JSON_PIECE = re.compile(rb'"(?:[^"\\]|\\.)*"|[\[\]{}:,]|[^\s\[\]{}:,]+')

NEGLIGIBLE = 1e-3
"""Less probability than this is split evenly among the options that it could lead to."""
ALTERNATIVES = 256


def field_confidence(
    logprobs: Sequence[TokenLogprob], vocabulary: Vocabulary, offset: int, *, is_json: bool
) -> dict[str, float]:
    """The value's text starts `offset` bytes in. A value with no fields is listed under ""."""
    pieces = [vocabulary.pieces[entry.token_id] for entry in logprobs]
    ends = [*accumulate(map(len, pieces))]

    def product(entries: Sequence[TokenLogprob]) -> float:
        return min(math.exp(math.fsum(entry.logprob for entry in entries)), 1.0)

    spans = _value_spans(b"".join(pieces), offset) if is_json else ()
    fields = {
        pointer: product(logprobs[bisect_right(ends, start) : bisect_left(ends, end) + 1])
        for start, end, pointer in sorted(spans)
        if pointer
    }
    return fields or {"": product(logprobs[bisect_right(ends, offset) :])}


def _value_spans(text: bytes, offset: int) -> Iterator[tuple[int, int, str]]:
    """A span takes in the space before its value, since a token there often decides the type."""
    open_containers: list[tuple[int, str, list[int] | None]] = []  # start, pointer, array index
    pointer, start, expects_key = "", offset, False
    for match in _JSON_PIECE.finditer(text, offset):
        piece = match[0]
        if piece in (b"{", b"["):
            open_containers.append((start, pointer, [0] if piece == b"[" else None))
            pointer, expects_key = pointer + "/0", piece == b"{"
        elif piece in (b"}", b"]"):
            opened, closed, _ = open_containers.pop()
            expects_key = False
            yield opened, match.end(), closed
        elif piece == b",":
            _, parent, index = open_containers[-1]
            if not (expects_key := index is None) and index:
                index[0] += 1
                pointer = f"{parent}/{index[0]}"
        elif expects_key:
            pointer, expects_key = open_containers[-1][1] + pointer_step(json.loads(piece)), False
        elif piece != b":":
            yield start, match.end(), pointer
        start = match.end()


def option_probabilities(
    options: Sequence[str], logprobs: Sequence[TokenLogprob], vocabulary: Vocabulary
) -> Generator[list[int], Sequence[TokenLogprob], list[float]]:
    """Sums over all ways to spell each option, following a token only until one option is left.

    The output's own `logprobs` usually suffice. For any other path that is still ambiguous, this
    yields its tokens, and is sent the logprobs of an output that continues them.
    """
    texts = [option.encode() for option in options]
    totals = [0.0] * len(texts)
    known: dict[tuple[int, ...], Sequence[tuple[int, float]]] = {}

    def learn(path: tuple[int, ...], entries: Sequence[TokenLogprob]) -> None:
        for entry in entries:
            known[path], path = entry.top, (*path, entry.token_id)

    learn((), logprobs)
    stack: list[tuple[tuple[int, ...], float]] = [((), 1.0)]
    while stack:
        path, chance = stack.pop()
        text = vocabulary.decode(path)
        ended = bool(path) and not vocabulary.pieces[path[-1]]
        left = [i for i, t in enumerate(texts) if (t == text if ended else t.startswith(text))]
        if len(left) > 1 and path not in known and chance >= NEGLIGIBLE:
            learn(path, (yield list(path)))
        if len(left) > 1 and path in known:
            stack += [((*path, token), chance * math.exp(logp)) for token, logp in known[path]]
            continue
        for index in left:
            totals[index] += chance / len(left)
    return totals
