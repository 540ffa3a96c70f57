"""One sample of one prompt: attempts, until one is valid or asking again cannot help.

A sample is a generator: it yields engine requests and is sent their outputs. So the same logic
serves blocking and async callers, and validators run on the caller's side, never in the engine.
"""

import secrets
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from typedraft._calls.lengths import cut_string
from typedraft._calls.parsing import ParsedOutput, read_output
from typedraft._calls.plan import Plan
from typedraft._calls.probabilities import ALTERNATIVES, choice_probabilities
from typedraft._calls.prompts.messages import Message, correction
from typedraft._calls.result import Result
from typedraft._calls.spellings import settle
from typedraft._calls.tracing import TraceSpan, as_parts
from typedraft.decoding.errors import OutputValidationError, SchemaError, TypedraftError
from typedraft.decoding.noise import noise_key
from typedraft.decoding.prompt import Prompt
from typedraft.engine.request import Output, Request, request_ids, total_usage
from typedraft.grammars.json_text import without_blanks
from typedraft.grammars.recipe import Recipe
from typedraft.grammars.verbatim import Passage

Sample: TypeAlias = Generator[Request, Output, Result[Any]]


def run_samples(plan: Plan, prompt: Any) -> Iterator[Sample]:
    """The prompt is encoded once for all `n`."""
    params = plan.settings.params
    seed = secrets.randbits(63) if params.seed is None else params.seed
    encoded = _encode(plan, prompt, [])
    try:
        plan = plan.narrowed(prompt) if isinstance(encoded, Prompt) else plan
    except SchemaError as error:
        encoded = error
    passage = Passage(plan.prompts.text_of(prompt) if isinstance(encoded, Prompt) else "")
    return (_run_sample(plan, prompt, passage, encoded, seed, number) for number in range(params.n))


def run_sample(plan: Plan, prompt: Any) -> Sample:
    return next(run_samples(plan, prompt))


def _encode(plan: Plan, prompt: Any, added: list[Message]) -> Prompt | TypedraftError:
    try:
        return plan.prompts.encode(prompt, added, may_call=plan.may_call)
    except TypedraftError as error:
        return error


def _run_sample(
    plan: Plan,
    prompt: Any,
    passage: Passage,
    encoded: Prompt | TypedraftError,
    seed: int,
    number: int,
) -> Sample:
    params = plan.settings.params
    deadline = None if params.timeout is None else time.monotonic() + params.timeout
    retries = 0 if plan.stream or plan.settings.prompting.raw else params.retries
    result: Result[Any] = Result()
    added: list[Message] = []
    while not isinstance(encoded, TypedraftError):
        key = noise_key(seed, number, result.attempts)
        try:
            spellings = plan.spellings(prompt)
            request = _request(
                plan, encoded, plan.recipe(encoded, passage, spellings), key, deadline
            )
            conversion = spellings.conversion() if spellings else None
        except SchemaError as error:  # with this prompt's spellings, it has passed a limit
            return replace(result, error=error)
        output = yield from _observed(plan, request)
        if conversion and not output.error:
            yield from settle(plan, request, output, conversion)
        reading = read_output(plan, request, output, passage, conversion)
        if plan.constraint and not reading.error:
            cut = yield from cut_string(plan, request, output, reading.content, reading.calls)
            if cut and params.on_limit == "close":
                reading.finish_reason = "closed"
            elif cut:
                reading.error, cut.text = cut, reading.text
        result = _result(reading, request, output, earlier=result)
        result = replace(result, _passage=passage.text if reading.sources else "")
        if plan.choices and not result.error:
            result.probabilities = yield from choice_probabilities(plan, request, output)
        written = plan.split(reading.text)[1]
        if reading.declined or (
            reading.calls and without_blanks(written) == plan.stale_calls(prompt)
        ):
            try:
                plan = plan.answering().narrowed(prompt)
            except SchemaError as error:
                return replace(result, error=error)
        elif retries and result.error and may_be_mended(result.error):
            retries -= 1
            added = correction(plan.prompts.lead + written, result.error)
        else:
            return result
        encoded = _encode(plan, prompt, added)
    return replace(result, error=result.error or encoded)  # a retry that does not fit is no cause


def _observed(plan: Plan, request: Request) -> Generator[Request, Output, Output]:
    params, decode = request.params, plan.engine.tokenizer.decode
    if plan.settings.on_prompt and not request.is_follow_up:
        plan.settings.on_prompt(decode(request.prompt.tokens))
    model = plan.engine.adapter or plan.engine.info.name
    asked = {"model": model, "temperature": params.temperature, "max_tokens": params.max_tokens}
    with TraceSpan(
        "chat", model, {f"request.{name}": value for name, value in asked.items()}
    ) as span:
        output = yield request
        usage = output.usage
        span.set(
            {"usage.input_tokens": usage.prompt_tokens, "usage.output_tokens": usage.output_tokens}
        )
        span.set({"response.finish_reasons": [output.finish_reason]})
        if span.takes_content:
            span.set_content("input.messages", [as_parts("user", decode(request.prompt.tokens))])
            span.set_content("output.messages", [as_parts("assistant", output.text)])
        if output.error:
            span.fail(type(output.error).__name__)
    return output


def may_be_mended(error: TypedraftError) -> bool:
    """Asking again cannot mend a validator that crashed."""
    cause = error.__cause__
    validator_crashed = cause is not None and not isinstance(cause, ValueError)
    return isinstance(error, OutputValidationError) and not validator_crashed


def _request(
    plan: Plan, encoded: Prompt, recipe: Recipe | None, key: bytes, deadline: float | None
) -> Request:
    return Request(
        next(request_ids),
        plan.prompt(encoded),
        plan.settings.params,
        key,
        recipe,
        _top_logprobs(plan),
        None if deadline is None else deadline - time.monotonic(),
        plan.stream,
        starts_text=not plan.settings.prompting.raw,
        weighs_masks=plan.with_confidence
        and plan.weighs_masks
        and bool(plan.answer and plan.answer.grammar.slots),
        is_follow_up=plan.is_follow_up,
    )


def _top_logprobs(plan: Plan) -> int | None:
    asked = plan.settings.params.logprobs
    if plan.choices:
        return max(asked or 0, ALTERNATIVES)
    return 0 if asked is None and plan.constraint and plan.with_confidence else asked


def _result(
    reading: ParsedOutput, request: Request, output: Output, earlier: Result[Any]
) -> Result[Any]:
    logprobs = None
    if (top := request.params.logprobs) is not None:
        logprobs = [entry._replace(top=entry.top[:top]) for entry in output.logprobs]
    return Result(
        text=reading.text,
        token_ids=output.token_ids,
        finish_reason=reading.finish_reason,
        error=reading.error,
        usage=total_usage(earlier.usage, output.usage),
        attempts=earlier.attempts + 1,
        reasoning=reading.reasoning,
        logprobs=logprobs,
        confidence=reading.confidence,
        sources=reading.sources,
        tool_calls=list(reading.calls),
        _value=reading.value,
        _content=reading.content,
    )
