"""Asks the engine how likely given texts are, without generating."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, TypedDict

from typedraft._calls.dispatch import Steps, run_all, run_all_async
from typedraft._calls.follow_ups import scoring
from typedraft._calls.options import read_options
from typedraft._calls.plan import Plan, make_plan
from typedraft._calls.prompts.pictures import Image
from typedraft.decoding.checks import check_names
from typedraft.decoding.errors import ConfigError
from typedraft.decoding.prompt import Prompt
from typedraft.decoding.sampler import TokenScore
from typedraft.engine.handle import MAX_CONTINUATIONS, Engine
from typedraft.engine.request import Output, Request


class ScoreOptions(TypedDict, total=False):
    """The request options that mean something where nothing is sampled."""

    system: str | None
    examples: Sequence[tuple[str, Any]]
    images: Sequence[Image] | None
    raw: bool
    chat_template_kwargs: Mapping[str, Any] | None
    adapter: str | None
    priority: int
    timeout: float | None
    cache_salt: str | None


class Scorer:
    """Runs requests that score, and gives the scores of all their continuations, in order."""

    def __init__(self, plan: Plan, requests: Sequence[Request]) -> None:
        self._plan, self._work = plan, [*map(_scores, requests)]

    def run(self) -> list[list[TokenScore]]:
        return [*chain(*run_all(self._plan, self._work))]

    async def run_async(self) -> list[list[TokenScore]]:
        return [*chain(*await run_all_async(self._plan, self._work))]


def reply_scorer(engine: Engine, prompt: Any, texts: Any, options: Mapping[str, Any]) -> Scorer:
    """Of each text as the start of the reply. A model that could think first is told not to."""
    check_names("option of score", options, ScoreOptions.__annotations__)
    is_listed = isinstance(texts, Iterable) and not isinstance(texts, str | bytes | Mapping | set)
    texts = list(texts) if is_listed else texts
    if not (is_listed and all(isinstance(text, str) for text in texts)):
        raise ConfigError(f"score takes a list of texts to score, not {texts!r:.100}.")
    plan = make_plan(engine, read_options(None, options), None, may_think=False)
    tokens = plan.prompts.encode(prompt, [], may_call=False)
    continuations = [_encoded(plan, text) for text in texts]
    plan.engine.check_prompt(len(tokens) + max(map(len, continuations), default=1) - 1)
    return Scorer(plan, [*_requests(plan, tokens, continuations)])


def prompt_scorer(plan: Plan, prompts: Sequence[list[int]], top: int) -> Scorer:
    """Of each prompt's tokens after its first."""
    requests = (next(_requests(plan, Prompt(tokens[:1]), [tokens[1:]])) for tokens in prompts)
    return Scorer(plan, [replace(request, top_logprobs=top) for request in requests])


def totals(scores: Iterable[Sequence[TokenScore]]) -> list[float]:
    return [math.fsum(token.logprob for token in each) for each in scores]


def _encoded(plan: Plan, text: str) -> list[int]:
    vocabulary = plan.engine.tokenizer.vocabulary
    spelled = " " * (plan.opens_with_space and bool(text)) + text
    tokens = vocabulary.encode(spelled.encode(errors="replace"))
    if vocabulary.decode(tokens).decode(errors="replace") != spelled:
        raise ConfigError(f"The model's tokens cannot spell {text!r:.100}.")
    return tokens


def _requests(plan: Plan, tokens: Prompt, continuations: list[list[int]]) -> Iterator[Request]:
    params = plan.settings.params
    base = Request(0, plan.prompt(tokens), params, seconds_left=params.timeout)
    for first in range(0, len(continuations), MAX_CONTINUATIONS):
        yield replace(
            scoring(base, continuations[first : first + MAX_CONTINUATIONS]), is_follow_up=False
        )


def _scores(request: Request) -> Steps[list[list[TokenScore]]]:
    output: Output = yield request
    if output.error:
        raise output.error
    return output.scores
