"""The probability of each option of a choice."""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

from typedraft._requests.plan import Plan
from typedraft.decoding.params import SamplingParams
from typedraft.decoding.sampler import TokenLogprob
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.engine.handle import Engine
from typedraft.engine.request import Output, Request, request_ids
from typedraft.grammars.recipe import Recipe
from typedraft.grammars.specs import Choice

NEGLIGIBLE = 1e-3
"""Less probability than this is split evenly among the options that it could lead to."""
ALTERNATIVES = 256
"""How many of the likeliest tokens the engine reports at each position."""


def choice_probabilities(
    plan: Plan, request: Request, output: Output
) -> Generator[Request, Output, dict[Any, float] | None]:
    """Likeliest first. None if a look-up past the output's own tokens fails."""
    assert plan.constraint
    written = [" " * plan.opens_with_space + choice for choice in plan.choices]
    found = yield from _chances(plan.engine, request, written, output.logprobs)
    if found is None:
        return None
    chances = dict(zip(plan.choices, found, strict=True))
    ranked = sorted(chances, key=chances.__getitem__, reverse=True)
    return {plan.constraint.option_value(text): chances[text] for text in ranked}


def chances_of_texts(
    engine: Engine, request: Request, texts: Sequence[str]
) -> Generator[Request, Output, list[float] | None]:
    """That each comes after the request's prompt, given that one of them does."""
    among = Recipe(engine.compiler.compile(Choice(texts)).source)
    asking = replace(request, grammar=among, top_logprobs=ALTERNATIVES, starts_text=False)
    return _chances(engine, asking, texts, [])


def _chances(
    engine: Engine, request: Request, texts: Sequence[str], known: Sequence[TokenLogprob]
) -> Generator[Request, Output, list[float] | None]:
    search = _search(texts, known, engine.tokenizer.vocabulary)
    try:
        path = next(search)
        while len(request.prompt) + len(path) < engine.info.context:
            continued = yield follow_up(request, path)
            if continued.error:
                break
            path = search.send(continued.logprobs)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    return None


def follow_up(request: Request, path: list[int], **options: Any) -> Request:
    """It goes on greedily from `path`, as if that were the start of the request's output."""
    assert request.grammar
    params = request.params
    return replace(
        request,
        id=next(request_ids),
        prompt=request.prompt + path,
        params=SamplingParams(
            priority=params.priority,
            timeout=params.timeout,
            cache_salt=params.cache_salt,
            **options,
        ),
        grammar=replace(request.grammar, consumed=tuple(path)),
        stream=False,
        weighs_masks=False,
        is_follow_up=True,
    )


def _search(
    options: Sequence[str], logprobs: Sequence[TokenLogprob], vocabulary: Vocabulary
) -> Generator[list[int], Sequence[TokenLogprob], list[float]]:
    """Sums over all ways to spell each option, following a token only until one option is left.

    The output's own `logprobs` usually suffice. For any other path that is still ambiguous, this
    yields its tokens, and is sent the logprobs of an output that continues them.
    """
    texts = [option.encode() for option in options]
    totals = [0.0] * len(texts)
    known: dict[tuple[int, ...], Sequence[tuple[int, float]]] = {}

    def learn(path: tuple[int, ...], entries: Sequence[TokenLogprob]) -> None:
        for entry in entries:
            known[path], path = entry.top, (*path, entry.token_id)

    learn((), logprobs)
    stack: list[tuple[tuple[int, ...], float]] = [((), 1.0)]
    while stack:
        path, chance = stack.pop()
        text = vocabulary.decode(path)
        ended = bool(path) and not vocabulary.pieces[path[-1]]
        left = [i for i, t in enumerate(texts) if (t == text if ended else t.startswith(text))]
        if len(left) > 1 and path not in known and chance >= NEGLIGIBLE:
            learn(path, (yield list(path)))
        if len(left) > 1 and path in known:
            stack += [((*path, token), chance * math.exp(logp)) for token, logp in known[path]]
            continue
        for index in left:
            totals[index] += chance / len(left)
    return totals
