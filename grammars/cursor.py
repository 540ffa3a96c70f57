"""Where a request stands in its constraint: which tokens may come next, and which are forced."""

import contextlib
import functools
import math
import re
import time
from dataclasses import dataclass
from typing import Self

import numpy as np

from typedraft.decoding import bitmask
from typedraft.decoding.bitmask import Bitmask
from typedraft.decoding.errors import SchemaError
from typedraft.decoding.params import SamplingParams
from typedraft.decoding.spans import Weighing
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.grammars.matcher import Matcher

MAX_FORCED_TOKENS = 256
"""In one run. Then the model is asked, under a mask that leaves it no other text. So a step's work
is bounded, and `max_tokens` and `timeout` hold however much a grammar dictates."""
CREDIT_SECONDS, TOKEN_CREDIT_SECONDS = 0.1, 0.002
"""The processor time that a request's masks may take in the shared step: at once, and a token."""
PROBATION_TOKENS = 6
"""A grammar that may be ambiguous has to earn its credit first."""
MAX_MASK_SECONDS = 5.0


@dataclass
class GrammarTime:
    """What a request's grammar has cost. A cursor shares it with its forks."""

    credit_seconds: float = CREDIT_SECONDS

    @property
    def is_slow(self) -> bool:
        return self.credit_seconds < 0

    def put_on_probation(self) -> None:
        self.credit_seconds = -PROBATION_TOKENS * TOKEN_CREDIT_SECONDS

    def earn(self) -> None:
        self.credit_seconds = min(self.credit_seconds + TOKEN_CREDIT_SECONDS, CREDIT_SECONDS)

    def charge(self, since: float) -> None:
        self.credit_seconds -= (seconds := time.thread_time() - since)
        if seconds > MAX_MASK_SECONDS:
            raise SchemaError(
                f"One mask took more than the limit of {MAX_MASK_SECONDS:g} seconds. "
                "The grammar is probably ambiguous: it can read the output in very many ways."
            )


@dataclass(frozen=True)
class _Ends:
    ids: frozenset[int]
    mask: Bitmask
    everything_else: Bitmask


@functools.lru_cache(maxsize=32)
def _ends(vocabulary: Vocabulary, ids: frozenset[int]) -> _Ends:
    mask = bitmask.from_ids(ids, vocabulary.size)
    return _Ends(ids, mask, vocabulary.real_mask & ~mask)


@functools.lru_cache(maxsize=8)
def _no_longer_quotes(vocabulary: Vocabulary) -> Bitmask:
    return ~bitmask.from_ids(vocabulary.extensions(b'"'), vocabulary.size)


@functools.lru_cache(maxsize=8)
def _enders(vocabulary: Vocabulary) -> Bitmask:
    """The tokens that can only mean that a value has ended, in any layout."""
    ending = re.compile(rb"[ \t]*[\n\r,}\])][\s,}\])\"]*")
    ids = (token for piece, token in vocabulary.ids.items() if ending.fullmatch(piece))
    return bitmask.from_ids([*ids, *vocabulary.end_ids], vocabulary.size)


@functools.lru_cache(maxsize=8)
def _currency_signs(vocabulary: Vocabulary) -> Bitmask:
    """An amount is the same without its sign."""
    signs = (before + sign for before in ("", " ", '"') for sign in "$£€¥₹")
    pieces = vocabulary.ids.keys() & {sign.encode() for sign in signs}
    return bitmask.from_ids([vocabulary.ids[piece] for piece in pieces], vocabulary.size)


class Cursor:
    """Drafting and commit both move through `advance`, so they agree on what is forced.

    With no matcher the text is free, and only padding ids and early end tokens are masked.
    """

    def __init__(self, vocabulary: Vocabulary, matcher: Matcher | None, params: SamplingParams):
        self.vocabulary = vocabulary
        self.matcher = matcher
        self.time = GrammarTime()
        self._length = 0
        self._last = b""
        self._min_length: float = params.min_tokens
        self._mask: Bitmask | None = None
        stops = frozenset(params.stop_token_ids or ())
        if matcher is None:
            ends = stops if params.ignore_eos else stops | vocabulary.end_ids
        else:
            ends = vocabulary.end_ids | (stops & vocabulary.special_ids)
            self._min_length = math.inf if params.ignore_eos else params.min_tokens
        self._ends = _ends(vocabulary, ends)

    def is_end(self, token: int) -> bool:
        """Whether the token ends the output whole. The mask admits one only where that is so."""
        return token in self._ends.ids

    def mask(self) -> Bitmask:
        if self._mask is None:
            started = time.thread_time()
            self._mask = self._compute_mask()
            self.time.charge(started)
        return self._mask

    def weighing(self) -> Weighing | None:
        """Only amid figures, where a mask can bend a value without a trace. Elsewhere the model
        need not compute the logits that are masked."""
        mask, ids = self.mask(), self.vocabulary.ids
        has_digit = any(bitmask.allows(mask, ids.get(b"%d" % digit, -1)) for digit in range(10))
        if not has_digit or bitmask.allows(mask, ids.get(b"q", -1)):
            return None
        enders, harmless = _enders(self.vocabulary), mask | _currency_signs(self.vocabulary)
        return Weighing(mask, harmless | enders if (mask & enders).any() else harmless)

    def is_done(self) -> bool:
        """Whether the grammar has ended, so that the model need not be asked for an end token."""
        if self.matcher is None or not self.matcher.is_accepting():
            return False
        return not np.count_nonzero(self.mask() & self.vocabulary.text_mask)

    def advance(self, token: int | None = None) -> list[int]:
        """Consumes `token`, then the tokens that it forces, and returns those."""
        started = time.thread_time()
        if token is not None:
            self._consume(token)
        forced: list[int] = []
        while self.matcher is not None and len(forced) < MAX_FORCED_TOKENS:
            run = self.matcher.forced_tokens()[: MAX_FORCED_TOKENS - len(forced)]
            if not (run and all(self.vocabulary.pieces[token] for token in run)):
                break
            for token in run:
                self._consume(token)
            forced += run
        self.time.charge(started)
        return forced

    def held_back(self) -> bytes:
        """Forced text that `advance` left to the model, since a longer token might cover it."""
        started, forced = time.thread_time(), b""
        with contextlib.suppress(SchemaError):  # a dead end ahead, which commit will report
            forced = self.matcher.forced_bytes() if self.matcher else b""
            self.time.charge(started)
        return forced

    def fork(self) -> Self:
        twin = object.__new__(type(self))  # copy.copy takes several times as long
        vars(twin).update(vars(self), matcher=self.matcher and self.matcher.fork())
        return twin

    def _consume(self, token: int) -> None:
        self._length += 1
        self._last = self.vocabulary.pieces[token]
        self._mask = None
        if self.matcher is not None and not self.matcher.consume(token):
            raise SchemaError(f"The grammar is too complex to follow past token {self._length}.")

    def _compute_mask(self) -> Bitmask:
        may_end = self._length >= self._min_length
        if self.matcher is None:
            return self.vocabulary.real_mask if may_end else self._ends.everything_else
        mask = self.matcher.mask() & self.vocabulary.text_mask
        if self._last.endswith((b"{", b"[", b" ")):
            mask = self._with_bare_quote(mask)
        stuck = not np.count_nonzero(mask)  # several times as fast as `any`
        if self.matcher.is_accepting():
            return mask | self._ends.mask if may_end or stuck else mask
        if stuck:
            raise SchemaError(
                "No token can continue the output: the constraint contradicts itself here, "
                "or needs a character that the tokenizer lacks."
            )
        return mask

    def _with_bare_quote(self, mask: Bitmask) -> Bitmask:
        """A model that picks `[` over `["` means to break the line. If a string must follow,
        it has never seen such a split, and would take junk like `"./` for the opening quote.
        Allowing only the bare quote there leaves every text possible."""
        ids = self.vocabulary.ids
        if self._last + b'"' not in ids or bitmask.allows(mask, ids.get(b"a", -1)):
            return mask
        return (
            mask & _no_longer_quotes(self.vocabulary) if bitmask.allows(mask, ids[b'"']) else mask
        )
