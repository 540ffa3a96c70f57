"""Turns a call's updates into the pieces of a stream."""

import contextlib
from typing import Any

from pydantic_core import from_json

from typedraft._call import Call
from typedraft._result import Partial
from typedraft.engine.request import Update
from typedraft.grammars.reasoning import split_reasoning
from typedraft.grammars.specs import JsonSchema


class Pieces:
    def __init__(self, call: Call) -> None:
        self._call = call
        constraint = call.task.constraint
        self._is_json = constraint is not None and isinstance(constraint._source.spec, JsonSchema)
        self._text = ""
        self._data: Any = None
        self._ended = False

    def next(self, update: Update) -> Partial[Any] | None:
        # The final text is left to `last`, and so are a choice's look-ups after it.
        self._ended |= update.output is not None
        return None if self._ended else self._piece(update.delta)

    def last(self) -> Partial[Any]:
        [result] = self._call.results()
        piece = self._piece(result.text[len(self._text) :])
        return Partial(piece.delta, piece.text, piece.data, result)

    def _piece(self, delta: str) -> Partial[Any]:
        self._text += delta
        thinks = self._call.task.settings.reasoning_tokens
        value = split_reasoning(self._text)[1] if thinks else self._text
        with contextlib.suppress(ValueError):  # no value has begun, or a literal is half written
            self._data = (
                from_json(value, allow_partial="trailing-strings") if self._is_json else value
            )
        return Partial(delta, self._text, self._data)
