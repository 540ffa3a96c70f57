"""Gives a value that was cut off its shortest valid ending, where the caller asked for that."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace

from typedraft._calls.plan import Plan
from typedraft._schemas.compiled import CompiledSchema
from typedraft._tools.turn import Parsed, parse_output
from typedraft.decoding.errors import OutputValidationError, TruncatedError
from typedraft.decoding.repetition import LOOP_TOKENS
from typedraft.decoding.sampler import TokenLogprob
from typedraft.engine.request import Output, Request
from typedraft.grammars.closing import endings


def close_value(
    plan: Plan,
    constraint: CompiledSchema,
    request: Request,
    output: Output,
    convert: Callable[[str], str],
) -> tuple[Parsed, Output]:
    """The value, and the output with its ending. Otherwise raises `TruncatedError`."""
    if output.finish_reason == "stop":
        raise TruncatedError("A stop string or token ended the output before the value was whole.")
    advice = "Raise max_tokens, or bound the lengths in the schema."
    if output.looped:
        advice = (
            f"It had repeated itself for {LOOP_TOKENS} tokens. Bound the lengths in the schema, "
            "or set max_tokens if that is what you want."
        )
    if request.params.on_limit == "close":
        advice = "No valid ending was found. Raise max_tokens."
        assert request.grammar
        so_far = replace(request.grammar, consumed=tuple(output.token_ids))
        vocabulary = plan.engine.tokenizer.vocabulary
        written = vocabulary.decode(output.token_ids)
        written = written.removeprefix(b" ") if plan.opens_with_space else written
        for ending in endings(so_far.matcher(plan.engine.compiler)):
            text = (written + ending).decode(errors="replace")
            with contextlib.suppress(OutputValidationError):
                parsed = parse_output(constraint, plan.split(convert(text))[1])
                added = [TokenLogprob(token, -math.inf) for token in vocabulary.encode(ending)]
                return parsed, replace(output, text=text, logprobs=output.logprobs + added)
    raise TruncatedError(
        f"The value was not whole after {len(output.token_ids)} tokens, "
        f"at {output.text[-60:]!r}. {advice}"
    )
