"""Prompt lookup: finds the last few tokens earlier in the context, and guesses what followed them.

It searches bytes, not tokens, because copied text is often split differently: `Rome` inside a JSON
string was ` Rome` in the prompt.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import TypeAlias

import numpy as np

from typedraft.decoding import bitmask
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.draft_models.walk import Guess, Lookup, Walk

WINDOW = 1 << 16
"""Only so many of the latest bytes are searched, which bounds the work for each token."""
OCCURRENCES = 4
NARROW_MASK, REMEMBERED_MASKS = 128, 256
CONTROL = b"\0"
STRING_ENDINGS = (b'",', b'"}', b'"},', b'"],', b'"]', b'"')

Words: TypeAlias = list[tuple[bytes, int]]
"""Tokens as they would start a word, the longest first."""


class _Context:
    """A request's committed text."""

    def __init__(self, walk: Walk, vocabulary: Vocabulary) -> None:
        self._pieces = vocabulary.pieces
        self.text = bytearray()
        self.token_at: dict[int, int] = {}
        self.tokens = walk.sampler.prompt_length
        prompt = walk.tokens[: self.tokens]
        self._append(prompt)
        turns = bytes(self.text[-WINDOW:]).lower().split(CONTROL)
        self.last_message = next((t for t in reversed(turns) if len(t.split()) > 1), b"")
        if prediction := walk.sampler.params.prediction:
            # As if the model had given this answer once already.
            predicted = vocabulary.encode(
                prediction[:WINDOW].encode(errors="replace")[: WINDOW // 2]
            )
            self._append(predicted + prompt[-8:])

    def catch_up(self, walk: Walk) -> None:
        if self.tokens < walk.committed:
            self._append(walk.tokens[self.tokens : walk.committed])
            self.tokens = walk.committed

    def _append(self, tokens: list[int]) -> None:
        pieces = [self._pieces[token] or CONTROL for token in tokens]
        offsets = accumulate(map(len, pieces), initial=len(self.text))
        self.token_at.update(zip(offsets, tokens, strict=False))
        self.text += b"".join(pieces)


class NgramLookup(Lookup):
    rows_of_work = 2.0

    def __init__(self, vocabulary: Vocabulary, shortest: int, longest: int) -> None:
        self._vocabulary = vocabulary
        self._lengths = range(shortest, longest + 1)
        self._endings = [vocabulary.ids[end] for end in STRING_ENDINGS if end in vocabulary.ids]
        self._contexts: dict[int, _Context] = {}
        self._words_in = lru_cache(REMEMBERED_MASKS)(self._allowed_words)

    def forget(self, request: int) -> None:
        self._contexts.pop(request, None)

    def guess(self, walk: Walk) -> Iterator[Guess]:
        context = self._contexts.get(walk.request) or _Context(walk, self._vocabulary)
        self._contexts[walk.request] = context
        context.catch_up(walk)
        words = self._words_in(walk.rows[-1].allowed.tobytes()) if walk.constrained else None
        if narrow := words is not None:
            yield from _mentioned(words, context.last_message)
        length, following = self._match(walk, context)
        last_is_word = self._vocabulary.pieces[walk.tokens[-1]][-1:].isalnum()
        situation = (walk.constrained, bool(narrow), last_is_word, length, _class_of(following))
        if following is not None:
            prior = min(0.15 * length + 0.3 * (walk.constrained and last_is_word), 0.8)
            yield Guess(following[0], "ngram", situation, prior)
        if walk.constrained and (last_is_word or not narrow):
            # A value that is copied from the prompt ends where the prompt's text goes on.
            for token in filter(walk.allows, self._endings):
                yield Guess(token, "ngram", ("ending", *situation), 0.2)
                break

    def _match(self, walk: Walk, context: _Context) -> tuple[int, tuple[int, bytes] | None]:
        """The longest n-gram that is followed by a legal token, and that token with its bytes."""
        pieces, text = self._vocabulary.pieces, context.text
        start = max(0, len(text) - WINDOW)
        found = []
        for length in self._lengths:
            ngram = b"".join([pieces[token] or CONTROL for token in walk.tokens[-length:]])
            if (at := text.rfind(ngram, start, len(text) - 1)) < 0:
                break
            found.append((length, ngram, at))
        for length, ngram, at in reversed(found):
            for _ in range(OCCURRENCES):
                token = self._token_from(context, at + len(ngram))
                if token is not None and walk.allows(token):
                    return length, (token, pieces[token])
                if (at := text.rfind(ngram, start, at + len(ngram) - 1)) < 0:
                    break
        return 0, None

    def _token_from(self, context: _Context, offset: int) -> int | None:
        if offset in context.token_at:
            return context.token_at[offset]
        tokens = self._vocabulary.encode(bytes(context.text[offset : offset + 16]))
        return tokens[0] if tokens else None

    def _allowed_words(self, mask: bytes) -> Words | None:
        """None unless the mask is narrow."""
        words, pieces = np.frombuffer(mask, np.uint32), self._vocabulary.pieces
        if np.bitwise_count(words).sum() > NARROW_MASK:
            return None
        tokens = (token for token in bitmask.to_ids(words) if len(pieces[token]) > 2)
        spaced = [(b" " + pieces[token].strip().lower(), token) for token in tokens]
        return sorted(spaced, key=lambda each: (len(each[0]), each[1]), reverse=True)


def _mentioned(words: Words, message: bytes) -> Iterator[Guess]:
    """Of a few allowed tokens, the longest that starts a word of the last message."""
    for word, token in words:
        if word in message:
            yield Guess(token, "ngram", ("mention", min(len(word) // 2, 4)), 0.5)
            return


def _class_of(following: tuple[int, bytes] | None) -> str:
    """Says something about whether a copied value goes on into this token."""
    if following is None:
        return "none"
    piece = following[1]
    if piece[:1] in (b"'", b'"', b",", b".", b"\n"):
        return piece[:1].decode()
    if piece[:1] == b" ":
        return "capital" if piece[1:2].isupper() else "word"
    return "joined"
