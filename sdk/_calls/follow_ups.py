"""Requests that only ask the model about an earlier request's output."""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

from typedraft._calls.plan import Plan
from typedraft.decoding.errors import TypedraftError
from typedraft.decoding.params import SamplingParams
from typedraft.decoding.prompt import shared_length
from typedraft.engine.handle import MAX_CONTINUATIONS, Engine
from typedraft.engine.request import Output, Request, request_ids


def going_on(request: Request, path: list[int], **options: Any) -> Request:
    """It goes on greedily from `path`, as if that were the start of the request's output."""
    assert request.grammar
    return replace(
        _follow_up(request, **options),
        prompt=request.prompt.extended(path),
        grammar=replace(request.grammar, consumed=tuple(path)),
    )


def scoring(request: Request, continuations: list[list[int]]) -> Request:
    return replace(_follow_up(request), grammar=None, continuations=continuations)


def from_where_they_differ(
    request: Request, outputs: Sequence[list[int]]
) -> tuple[Request, list[list[int]]]:
    """What the outputs all begin with goes into the prompt, where it is cached and not scored."""
    shared = shared_length(outputs)
    prompt = request.prompt.extended(outputs[0][:shared])
    return replace(request, prompt=prompt), [tokens[shared:] for tokens in outputs]


def log_chances(
    engine: Engine, request: Request, continuations: Sequence[list[int]]
) -> Generator[Request, Output, list[float] | None]:
    """That each follows the request's prompt. None if the engine could not say."""
    if len(request.prompt) + max(map(len, continuations), default=0) > engine.info.context:
        return None
    found: list[float] = []
    for first in range(0, len(continuations), MAX_CONTINUATIONS):
        output = yield scoring(request, [*continuations[first : first + MAX_CONTINUATIONS]])
        if output.error:
            return None
        found += [math.fsum(token.logprob for token in each) for each in output.scores]
    return found


def request_for(plan: Plan, prompt: object, *, may_call: bool = False) -> Request:
    params, tokens = plan.settings.params, plan.prompts.encode(prompt, [], may_call=may_call)
    return Request(0, plan.prompt(tokens), params, seconds_left=params.timeout)


def chances_after(
    plan: Plan, prompt: object, opening: str, endings: Sequence[str]
) -> Generator[Request, Output, list[float] | None]:
    """The log probability of each ending, in a reply that has begun with `opening`. None if the
    engine could not say."""
    try:
        request = request_for(plan, prompt)
    except TypedraftError:  # the context is too short for it
        return None
    encode, begun = plan.engine.tokenizer.vocabulary.encode, " " * plan.opens_with_space + opening
    outputs = [encode((begun + text).encode(errors="replace")) for text in ["", *endings]]
    shared = shared_length(outputs) if opening else 0
    request = replace(request, prompt=request.prompt.extended(outputs[0][:shared]))
    return (yield from log_chances(plan.engine, request, [x[shared:] for x in outputs[1:]]))


def shares(log_weights: Sequence[float]) -> list[float]:
    """The softmax."""
    peak = max(log_weights)
    weights = [math.exp(each - peak) for each in log_weights]
    return [weight / sum(weights) for weight in weights]


def _follow_up(request: Request, **options: Any) -> Request:
    params = request.params
    return replace(
        request,
        id=next(request_ids),
        params=SamplingParams(priority=params.priority, timeout=params.timeout, **options),
        top_logprobs=None,
        stream=False,
        weighs_masks=False,
        is_follow_up=True,
    )
