"""Turns the updates of one job into the pieces of a stream."""

import contextlib
from typing import Any

from pydantic_core import from_json

from typedraft._requests.attempts import Task
from typedraft._requests.result import Partial, Result
from typedraft.engine.request import Update
from typedraft.grammars.reasoning import split_reasoning
from typedraft.grammars.specs import JsonSchema
from typedraft.grammars.tool_turns import Turn, read_turn


class Pieces:
    """Beside tools, the pieces are those of the answer alone, and `turn` has the calls so far."""

    def __init__(self, task: Task, prompt: Any, *, parse: bool = True) -> None:
        self._stale = task.stale_calls(prompt)
        self._thinks = task.settings.reasoning_tokens
        self._tools = task.constraint._turn if task.constraint else None
        spec = task.answer._source.spec if task.answer else None
        self._is_json = parse and isinstance(spec, JsonSchema)
        self._request = -1
        self._output = self._shown = ""
        self._data: Any = None
        self.turn = Turn()

    def next(self, news: Update | Result[Any]) -> Partial[Any] | None:
        if isinstance(news, Result):
            return self._piece(news.text, news)
        if news.request != self._request:  # a model that declined its tools is asked again
            self._request, self._output = news.request, ""
        self._output += news.delta
        # The final text comes with the result, and so do a choice's look-ups after it.
        piece = None if news.output else self._piece(self._output, None)
        return piece if piece and piece.delta else None

    def _piece(self, text: str, result: Result[Any] | None) -> Partial[Any]:
        value = split_reasoning(text)[1] if self._thinks else text
        if self._tools:
            value = "" if self._stale.startswith(value) else value  # it may yet be withdrawn
            self.turn = read_turn(self._tools, value, final=result is not None)
            text = value = self.turn.answer
        delta, self._shown = text[len(self._shown) :], text
        with contextlib.suppress(ValueError):  # no value has begun, or a literal is half written
            self._data = (
                from_json(value, allow_partial="trailing-strings") if self._is_json else value
            )
        return Partial(delta, text, self._data, result)
