"""What an output means: its value or its calls, or why it has none."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from typedraft._calls.closing import close_value
from typedraft._calls.confidence import confidence_of
from typedraft._calls.plan import Plan
from typedraft._calls.sources import locate
from typedraft._documents.source import Source
from typedraft._schemas.compiled import CompiledSchema
from typedraft._schemas.typed_values import validating_with
from typedraft._tools.call import ToolCall
from typedraft._tools.turn import parse_output
from typedraft.decoding.errors import (
    OutputValidationError,
    SchemaError,
    TruncatedError,
    TypedraftError,
)
from typedraft.engine.request import FinishReason, Output, Request
from typedraft.grammars.spellings.conversion import Conversion
from typedraft.grammars.spellings.slots import MOST_DIGITS
from typedraft.grammars.tools.turns import before_loop, read_turn
from typedraft.grammars.verbatim import Passage, held_to

_AT_THE_LIMIT = re.compile(rf"(?<![\w.])[0-9]{{{MOST_DIGITS + 1}}}(?![0-9])")


@dataclass
class ParsedOutput:
    text: str
    finish_reason: FinishReason
    error: TypedraftError | None
    reasoning: str | None = None
    content: str = ""
    """The text without reasoning and without calls."""
    value: Any = None
    calls: tuple[ToolCall, ...] = ()
    declined: bool = False
    """Whether the model said only that it needs no tool."""
    confidence: dict[str, float] = field(default_factory=dict)
    sources: dict[str, Source] = field(default_factory=dict)


def read_output(
    plan: Plan, request: Request, output: Output, passage: Passage, conversion: Conversion | None
) -> ParsedOutput:
    convert = partial(plan.converted, conversion=conversion)
    reading = ParsedOutput(convert(output.text), output.finish_reason, output.error)
    constraint = plan.constraint
    if constraint and constraint.has_verbatim and isinstance(output.error, SchemaError):
        reading.error = SchemaError(
            "The text may hold nothing that fits a required verbatim field, which could be made "
            f"optional. {output.error}"
        )
    if constraint and not output.error:
        try:
            with held_to(passage) as copies, validating_with(plan.settings.context):
                output = _read_value(reading, plan, constraint, request, output, convert)
            _check_calendars(conversion)
            if plan.answer and plan.answer.is_json and not reading.calls:
                reading.sources = locate(passage, copies.by_pointer)
            if plan.with_confidence:
                reading.confidence = confidence_of(plan, output, conversion, reading.sources)
        except Exception as error:
            reading.error = as_failure(error)
    reading.reasoning, reading.content = plan.split(reading.text)
    if constraint is None:
        reading.value = reading.content
    elif constraint.turn:
        reading.content = read_turn(constraint.turn, reading.content, final=True).answer
    if reading.calls and reading.finish_reason == "stop":
        reading.finish_reason = "tool_calls"
    if reading.error:
        reading.error.text = reading.text
    return reading


def as_failure(error: Exception) -> TypedraftError:
    """A validator's own fault must not sink a whole batch."""
    if isinstance(error, TypedraftError):
        return error
    failure = OutputValidationError(f"A validator raised {error!r}.")
    failure.__cause__ = error
    return failure


def _read_value(
    reading: ParsedOutput,
    plan: Plan,
    constraint: CompiledSchema,
    request: Request,
    output: Output,
    convert: Callable[[str], str],
) -> Output:
    """Returns the output, with its ending if it has been given one."""
    text, turn = plan.split(reading.text)[1], constraint.turn
    # Free text beside tools may be cut, like any free text.
    is_free = turn and not turn.answer and not read_turn(turn, text, final=True).calling
    if output.whole or is_free:
        parsed = parse_output(constraint, text)
    elif turn and not plan.stream and (capped := before_loop(turn, text)):
        # A model that goes round in circles is capped, also where its tokens run out first.
        parsed, reading.finish_reason = parse_output(constraint, capped), "stop"
    else:
        parsed, output = close_value(plan, constraint, request, output, convert)
        reading.text, reading.finish_reason = convert(output.text), "closed"
    if constraint.grammar.slots and not is_free:
        _check_numbers_end(plan.split(output.text)[1])
    reading.value, reading.calls, reading.declined = parsed
    return output


def _check_numbers_end(text: str) -> None:
    """The masks end a number that the model does not. Past the point, that changes no value."""
    if _AT_THE_LIMIT.search(text):
        raise TruncatedError(f"A number had not ended after {MOST_DIGITS} digits.")


def _check_calendars(conversion: Conversion | None) -> None:
    for edit in conversion.edits if conversion else ():
        if not edit.options:
            raise OutputValidationError(
                f"{edit.written} has the year of another calendar, which cannot be converted "
                "here. The date must be a Gregorian one."
            )
