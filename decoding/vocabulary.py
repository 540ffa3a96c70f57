"""A tokenizer as the engine and the grammars see it: bytes for each id."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache

from typedraft.decoding import bitmask

SHORT_BYTES, SHORT_TEXTS = 256, 4096
"""A grammar forces the same few texts again and again, so their tokens are remembered."""


class Vocabulary:
    """`pieces` has one entry for each logit, empty for special tokens and for padding.

    `encode` tokenizes text that continues other text: it adds no prefix and finds no special token.
    """

    def __init__(
        self,
        pieces: Sequence[bytes],
        special_ids: Iterable[int],
        end_ids: Iterable[int],
        encode: Callable[[str], list[int]],
        *,
        leading_space: bool = False,
    ) -> None:
        self.end_ids = frozenset(end_ids)
        self.special_ids = frozenset(special_ids) | self.end_ids
        self.pieces = [b"" if i in self.special_ids else piece for i, piece in enumerate(pieces)]
        self.size = len(self.pieces)
        self.leading_space = leading_space
        """Whether the tokenizer puts a space before a text's first word."""
        self._encode = encode
        self._encode_short = lru_cache(SHORT_TEXTS)(self._encode_bytes)
        text_ids = [token for token, piece in enumerate(self.pieces) if piece]
        self.ids = {self.pieces[token]: token for token in text_ids}
        self.longest_piece = max(map(len, self.pieces))
        self.text_mask = bitmask.from_ids(text_ids, self.size)
        single_bytes = (token for piece, token in self.ids.items() if len(piece) == 1)
        self.byte_mask = bitmask.from_ids(single_bytes, self.size)
        self.real_mask = bitmask.from_ids([*text_ids, *self.special_ids], self.size)
        self.whole_mask = bitmask.from_ids(range(self.size), self.size)

    def decode(self, tokens: Iterable[int]) -> bytes:
        return b"".join([self.pieces[token] for token in tokens])

    def encode(self, data: bytes) -> list[int]:
        """Tokens that spell `data`, as the tokenizer would choose them where it can.

        They stop short at a byte that no token holds.
        """
        return [*self._encode_short(data)] if len(data) <= SHORT_BYTES else self._encode_bytes(data)

    def _encode_bytes(self, data: bytes) -> list[int]:
        try:
            text = data.decode()
        except UnicodeDecodeError as error:
            text = data[: error.start].decode()
        tokens = self._encode(text) if text else []
        done = len(spelled := self.decode(tokens))
        if not data.startswith(spelled):  # the tokenizer normalised or dropped something
            tokens, done = [], 0
        while (token := self._longest_prefix(data[done : done + self.longest_piece])) is not None:
            tokens.append(token)
            done += len(self.pieces[token])
        return tokens

    def extensions(self, prefix: bytes) -> list[int]:
        """The tokens that start with `prefix` and go on past it."""
        pieces = self._sorted_pieces
        start = bisect_left(pieces, prefix + b"\0")
        end = bisect_left(pieces, prefix + b"\xff" * self.longest_piece)
        return [self.ids[piece] for piece in pieces[start:end]]

    def _longest_prefix(self, data: bytes) -> int | None:
        prefixes = (data[:length] for length in range(len(data), 0, -1))
        return next((self.ids[prefix] for prefix in prefixes if prefix in self.ids), None)

    @cached_property
    def _sorted_pieces(self) -> list[bytes]:
        return sorted(self.ids)


def text_encoder(tokenizer_json: str, spelled: Mapping[str, int]) -> Callable[[str], list[int]]:
    """Finds no special token but those that are `spelled`."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(tokenizer_json)
    tokenizer.encode_special_tokens = True
    split = re.compile(f"({'|'.join(map(re.escape, spelled)) or '(?!)'})").split

    def encode(part: str) -> list[int]:
        return (
            [spelled[part]] if part in spelled else tokenizer.encode(part, None, False, False).ids
        )

    return lambda text: [token for part in split(text) if part for token in encode(part)]


def byte_vocabulary() -> Vocabulary:
    """A token for each byte, and an end token: for grammars where no model is at hand."""
    pieces = [*(bytes([byte]) for byte in range(256)), b""]
    return Vocabulary(pieces, [], [256], lambda text: list(text.encode()))
