"""Gives a value that was cut off its shortest valid ending, where the caller asked for that."""

import contextlib
from dataclasses import replace
from typing import NamedTuple

from typedraft._requests.plan import Plan
from typedraft._schemas.compiled import CompiledSchema
from typedraft._tools.turn import Parsed, parse_output
from typedraft.decoding.errors import OutputValidationError, TruncatedError
from typedraft.decoding.repetition import LOOP_TOKENS
from typedraft.engine.request import Output, Request
from typedraft.grammars.closing import endings


class Closed(NamedTuple):
    parsed: Parsed
    text: str
    ending: bytes


def close_value(plan: Plan, constraint: CompiledSchema, request: Request, output: Output) -> Closed:
    """Otherwise raises `TruncatedError`."""
    if output.finish_reason == "stop":
        raise TruncatedError("A stop string or token ended the output before the value was whole.")
    advice = 'Raise max_tokens, bound the lengths in the schema, or pass on_limit="close".'
    if output.looped:
        advice = (
            f"It had repeated itself for {LOOP_TOKENS} tokens. Bound the lengths in the schema, "
            "or set max_tokens if that is what you want."
        )
    if request.params.on_limit == "close":
        advice = "No valid ending was found. Raise max_tokens."
        assert request.grammar
        so_far = replace(request.grammar, consumed=tuple(output.token_ids))
        written = plan.engine.tokenizer.vocabulary.decode(output.token_ids)
        written = written.removeprefix(b" ") if plan.opens_with_space else written
        for ending in endings(so_far.matcher(plan.engine.compiler)):
            text = (written + ending).decode(errors="replace")
            with contextlib.suppress(OutputValidationError):
                return Closed(parse_output(constraint, plan.split(text)[1]), text, ending)
    raise TruncatedError(
        f"The value was not whole after {len(output.token_ids)} tokens, "
        f"at {output.text[-60:]!r}. {advice}"
    )
