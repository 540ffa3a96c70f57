"""Turns the updates of one sample into the `Partial`s of a stream."""

import contextlib
import json
import re
from functools import cached_property
from typing import Any

from pydantic_core import from_json

from typedraft._calls.plan import Plan
from typedraft._calls.result import Partial, Result
from typedraft.engine.request import Update
from typedraft.grammars.json_text import leaves, without_blanks
from typedraft.grammars.specs import JsonSchema
from typedraft.grammars.spellings.conversion import Conversion
from typedraft.grammars.tools.turns import Turn, read_turn

_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')
_NUMERIC, _LISTED = re.compile(r"[-+]?\d[\d:T.+-]*"), re.compile(r"/(enum/\d+|const)$")


class PartialReader:
    """Beside tools, the pieces are those of the answer alone, and `turn` has the calls so far."""

    def __init__(self, plan: Plan, prompt: Any, *, parse: bool = True) -> None:
        self._plan, self._prompt, self._stale = plan, prompt, plan.stale_calls(prompt)
        self._conversion: Conversion | None = None
        self._tools = plan.constraint.turn if plan.constraint else None
        self._is_json = parse and plan.answer is not None and plan.answer.is_json
        has_budget = bool(plan.settings.prompting.reasoning_tokens)
        self._shows_thought = parse and has_budget and plan.answer is not None
        self._thought: str | None = None
        self._request = -1
        self._output = self._shown = self._answer = ""
        is_typed = self._is_json and plan.answer and plan.answer.source.adapters
        self._type = plan.answer.source.given if plan.answer and is_typed else None
        self._data: Any = None
        self.turn = Turn()

    def read(self, item: Update | Result[Any]) -> Partial[Any] | None:
        if isinstance(item, Result):
            return self._piece(item.text, item)
        if item.output:  # the final text comes with the result, after any look-ups
            return None
        if item.request != self._request:  # a model that declined its tools is asked again
            spellings = self._plan.spellings(self._prompt)
            self._request, self._output = item.request, ""
            self._conversion = spellings.conversion() if spellings else None
        self._output += item.delta
        thought, piece = self._thought, self._piece(self._output, None)
        return piece if piece.delta or (piece.reasoning or None) != (thought or None) else None

    def _piece(self, text: str, result: Result[Any] | None) -> Partial[Any]:
        self._thought, value = self._plan.split(text, final=result is not None)
        before = text.removesuffix(value) if self._shows_thought else ""
        if self._conversion and result is None:
            value = self._conversion.so_far(value)
        text = before + value
        if self._tools:
            if self._stale and self._stale.startswith(without_blanks(value)):
                value = ""  # it may yet be withdrawn
            self.turn = read_turn(self._tools, value, final=result is not None)
            text = value = self.turn.answer
        delta, self._shown = text[len(self._shown) :], text
        answer_delta, self._answer = value[len(self._answer) :], value
        with contextlib.suppress(ValueError):  # no value has begun, or a literal is half written
            self._data = self._so_far(value, is_final=result is not None)
        return Partial(delta, text, self._data, result, self._thought, answer_delta, self._type)

    def _so_far(self, text: str, *, is_final: bool) -> Any:
        """The start of a number, a date or a choice would be another value, so it is left out."""
        if not self._is_json:
            is_choice = self._plan.answer is not None and self._plan.answer.grammar.options
            return None if is_choice and not is_final else text
        outside, quote, begun = _STRING.sub("s", text).partition('"')
        if quote:
            may_mislead = _NUMERIC.fullmatch(begun) or any(
                x.startswith(begun) for x in self._options
            )
            return from_json(text, allow_partial=True if may_mislead else "trailing-strings")
        digits = 0 if is_final else len(outside) - len(outside.rstrip("+-.0123456789eE"))
        is_number = digits and outside[-digits] not in "eE"  # as true and false end
        return from_json(text[:-digits] if is_number else text, allow_partial=True)

    @cached_property
    def _options(self) -> set[str]:
        """The strings that the schema lists, spelt as in JSON."""
        spec = self._plan.answer and self._plan.answer.spec
        named = leaves(json.loads(spec.text)) if isinstance(spec, JsonSchema) else ()
        listed = (x for at, x in named if isinstance(x, str) and _LISTED.search(at))
        return {json.dumps(x, ensure_ascii=False)[1:-1] for x in listed}
