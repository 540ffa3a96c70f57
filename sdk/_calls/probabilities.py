"""The probability of each option of a choice."""

import math
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

from typedraft._calls.follow_ups import log_chances, shares
from typedraft._calls.plan import Plan
from typedraft.decoding.sampler import TokenLogprob
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.engine.request import Output, Request

NEGLIGIBLE = 1e-3
"""Less probability than this is split evenly among the options that it could lead to."""
ALTERNATIVES = 256
"""How many of the likeliest tokens the engine reports at each position."""


class _Exit(NamedTuple):
    """A way to leave the path that the output took, or its end."""

    path: list[int]
    chance: float
    options: list[bytes]
    """Those that it can still lead to."""


def choice_probabilities(
    plan: Plan, request: Request, output: Output
) -> Generator[Request, Output, dict[Any, float] | None]:
    """Likeliest first. None if the engine could not score.

    The output's own log probabilities give the chance of each token that it passed over. Where such
    a token leads to several options, their scores share its chance out, all in one request.
    """
    assert plan.constraint
    vocabulary = plan.engine.tokenizer.vocabulary
    choices = {(" " * plan.opens_with_space + text).encode(): text for text in plan.choices}
    exits = [*_exits([*choices], output.logprobs, vocabulary)]
    asked = [
        (number, option, tokens)
        for number, each in enumerate(exits)
        if len(each.options) > 1 and each.chance >= NEGLIGIBLE
        for option in each.options
        for tokens in _endings(each, option, vocabulary)
    ]
    scores = yield from log_chances(plan.engine, request, [tokens for *_, tokens in asked])
    if scores is None:
        return None
    scored: defaultdict[int, list[tuple[bytes, float]]] = defaultdict(list)
    for (number, option, _), score in zip(asked, scores, strict=True):
        scored[number].append((option, score))
    chances = dict.fromkeys(choices, 0.0)
    for number, each in enumerate(exits):
        options, weights = zip(*scored[number] or [(x, 0.0) for x in each.options], strict=True)
        for option, share in zip(options, shares(weights), strict=True):
            chances[option] += each.chance * share
    ranked = sorted(chances, key=chances.__getitem__, reverse=True)
    return {plan.constraint.option_value(choices[option]): chances[option] for option in ranked}


def _exits(
    options: list[bytes], logprobs: Sequence[TokenLogprob], vocabulary: Vocabulary
) -> Iterator[_Exit]:
    def after(start: _Exit, token: int, logprob: float) -> _Exit:
        text, goes_on = vocabulary.decode(path := [*start.path, token]), vocabulary.pieces[token]
        left = [x for x in start.options if (x.startswith(text) if goes_on else x == text)]
        return _Exit(path, start.chance * math.exp(logprob), left)

    taken = _Exit([], 1.0, options)
    for entry in logprobs:
        if len(taken.options) <= 1:
            break
        others = (after(taken, *other) for other in entry.top if other[0] != entry.token_id)
        yield from (other for other in others if other.options)
        taken = after(taken, entry.token_id, entry.logprob)
    if taken.options:
        yield taken


def _endings(start: _Exit, option: bytes, vocabulary: Vocabulary) -> list[list[int]]:
    """An option that begins another is only itself if the turn ends there."""
    tokens = start.path + vocabulary.encode(option[len(vocabulary.decode(start.path)) :])
    is_prefix = any(other != option and other.startswith(option) for other in start.options)
    return [[*tokens, end] for end in sorted(vocabulary.end_ids)] if is_prefix else [tokens]
