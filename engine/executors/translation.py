"""Carries a request over to a draft model's tokens, and its logits back."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from typedraft.decoding import bitmask
from typedraft.decoding.bitmask import Bitmask
from typedraft.decoding.sampler import Logits
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.draft_models.walk import Walk
from typedraft.engine.executors.likely import likely_mask
from typedraft.engine.memory import Scalar


class Context(NamedTuple):
    """A walk in the draft model's tokens."""

    tokens: list[int]
    committed: int
    cached: int


class SameTokens:
    """The two models may still pad their vocabularies differently."""

    def __init__(self, target: Vocabulary, draft: Vocabulary) -> None:
        self._target, self._draft = target, draft

    def context(self, walk: Walk) -> Context:
        return Context(walk.tokens, walk.committed, walk.cached)

    def mask(self, walk: Walk) -> Bitmask:
        allowed = _resized(walk.rows[-1].allowed, bitmask.word_count(self._draft.size), 0)
        return likely_mask(allowed, walk.tokens, self._draft)

    def logits(self, walk: Walk, own: Logits) -> Logits:
        return _resized(own, self._target.size, -np.inf)

    def rewind(self, request: int, length: int) -> int:
        """Forgets all past `length` of the target's tokens, and says how many of its own remain."""
        return length

    def release(self, request: int) -> None:
        pass


class ThroughBytes(SameTokens):
    """Each of the target's tokens is spelled by itself, so a context is only ever appended to.
    The guesses are the tokens that both vocabularies have."""

    def __init__(
        self, target: Vocabulary, draft: Vocabulary, same_special: Mapping[int, int]
    ) -> None:
        super().__init__(target, draft)
        self._spellings = {token: [own] for token, own in same_special.items()}
        pairs = {
            token: draft.ids[piece] for piece, token in target.ids.items() if piece in draft.ids
        }
        pairs |= dict.fromkeys(target.end_ids, min(draft.end_ids)) | dict(same_special)
        self._target_ids, self._draft_ids = np.array([*pairs]), np.array([*pairs.values()])
        self._mask = bitmask.from_ids(pairs.values(), draft.size)
        self._contexts: dict[int, tuple[list[int], list[int]]] = {}
        """The draft model's tokens, and how many of them each count of the target's makes."""

    def context(self, walk: Walk) -> Context:
        tokens, counts = self._contexts.setdefault(walk.request, ([], [0]))
        for token in walk.tokens[len(counts) - 1 :]:
            if token not in self._spellings:
                self._spellings[token] = self._draft.encode(self._target.pieces[token])
            tokens += self._spellings[token]
            counts.append(len(tokens))
        return Context(tokens, counts[walk.committed], counts[walk.cached])

    def mask(self, walk: Walk) -> Bitmask:
        if walk.constrained:  # what the grammar allows may be rare
            return self._mask
        return likely_mask(self._mask, self.context(walk).tokens, self._draft)

    def logits(self, walk: Walk, own: Logits) -> Logits:
        allowed = bitmask.to_flags(walk.rows[-1].allowed)[self._target_ids]
        logits = np.full(self._target.size, -np.inf, np.float32)
        logits[self._target_ids] = np.where(allowed, own[self._draft_ids], -np.inf)
        return logits

    def rewind(self, request: int, length: int) -> int:
        tokens, counts = self._contexts.get(request, ([], [0]))
        del counts[length + 1 :], tokens[counts[-1] :]
        return len(tokens)

    def release(self, request: int) -> None:
        self._contexts.pop(request, None)


def translation(
    target: Vocabulary, draft: Vocabulary, same_special: Mapping[int, int]
) -> SameTokens:
    """`same_special` maps the target's special tokens to the draft's of the same name."""
    # A model that sees has tokens for pictures, which a draft model of its family may lack.
    if target.ids == draft.ids and max(target.special_ids, default=0) < draft.size:
        return SameTokens(target, draft)
    return ThroughBytes(target, draft, same_special)


def _resized(array: NDArray[Scalar], size: int, filler: float) -> NDArray[Scalar]:
    resized = np.full(size, filler, array.dtype)
    resized[: len(array)] = array[:size]
    return resized
