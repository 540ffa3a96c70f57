"""Incremental detokenizing, with stop strings."""

import codecs
from collections.abc import Sequence


class OutputText:
    """Takes each token's bytes, and releases whole characters that no stop string can claim."""

    def __init__(self, stops: Sequence[str] = (), *, drop_leading_space: bool = False) -> None:
        self._stops = stops
        self._drop_leading_space = drop_leading_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def add(self, piece: bytes, *, may_stop: bool = True) -> tuple[str, bool]:
        """The text that is now safe to show, and whether a stop string ended it."""
        if self._drop_leading_space and piece:
            piece, self._drop_leading_space = piece.removeprefix(b" "), False
        old = len(self._held)
        text = self._held + self._decoder.decode(piece)
        if not self._stops:
            return text, False
        # A match must end in the new text: an earlier one was passed over for `min_tokens`.
        matches = (text.find(stop, max(0, old - len(stop) + 1)) for stop in self._stops)
        if may_stop and (starts := [start for start in matches if start >= 0]):
            self._held = ""
            return text[: min(starts)], True
        safe = next(
            start
            for start in range(len(text) + 1)
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        self._held = text[safe:]
        return text[:safe], False

    def flush(self) -> str:
        """The text held back for a stop string that never came. A cut character is dropped."""
        held, self._held = self._held, ""
        return held
