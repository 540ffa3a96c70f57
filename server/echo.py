"""The prompt in the reply: OpenAI's `echo`, and vLLM's `prompt_logprobs`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from typedraft import Result
from typedraft._interface.calls import Plan, Steps, prompt_scorer
from typedraft.decoding.errors import ConfigError
from typedraft.decoding.sampler import TokenLogprob, TokenScore
from typedraft.engine.chat.tokenizer import Tokenizer
from typedraft.engine.request import Usage
from typedraft.grammars.budget import in_thread
from typedraft.server.protocols.body import Json

MOST_ENTRIES = 300_000
"""In one reply, which is built in memory while every other client waits."""


@dataclass(frozen=True)
class Echo:
    tokenizer: Tokenizer
    tokens: list[int]
    text: str
    scores: Sequence[TokenScore]
    """Of the tokens after the first, if they were asked for."""

    def entries(self, top: int) -> list[tuple[int, float | None, Any]]:
        """Like an output's `TokenLogprob`s. Nothing comes before the first, so it has none."""
        later = (TokenLogprob(x.token_id, x.logprob, x.top[:top]) for x in self.scores)
        return [(self.tokens[0], None, ()), *later]

    def prompt_logprobs(self, top: int) -> list[Json | None]:
        def ranked(score: TokenScore) -> Iterator[tuple[int, float, int]]:
            yield score.token_id, score.logprob, score.rank
            for rank, (token, logprob) in enumerate(score.top[:top], 1):
                yield token, logprob, rank

        return [None] + [
            {
                str(token): {
                    "logprob": logprob,
                    "rank": rank,
                    "decoded_token": self.tokenizer.text_of(token),
                }
                for token, logprob, rank in ranked(score)
            }
            for score in self.scores
        ]


async def echoes(
    plan: Plan, prompts: list[Any], top: int | None, *, copies: int, alone: bool
) -> list[Echo]:
    """With no `top`, the model is not asked. The reply has so many `copies` of each. A prompt that
    is `alone` may fill the context."""
    tokenizer = plan.engine.tokenizer
    assert isinstance(tokenizer, Tokenizer)

    def encode(prompt: Any) -> list[int]:
        tokenized = plan.prompts.tokenize(prompt, [], may_call=plan.may_call)
        if not (tokens := tokenized.tokens):
            raise ConfigError("The prompt is empty.")
        if tokenized.pictures:
            raise ConfigError("A prompt with a picture has no log probabilities of its own.")
        plan.engine.check_prompt(len(tokens) - alone)
        plan.engine.check_ids("The prompt", tokens)
        return tokens

    encoded = await in_thread(lambda: [*map(encode, prompts)])
    scores: Sequence[Sequence[TokenScore]] = [()] * len(prompts)
    if top is not None:
        if (entries := copies * (top + 1) * sum(map(len, encoded))) > MOST_ENTRIES:
            raise ConfigError(
                f"The prompts' log probabilities would have {entries:,} entries, and the limit is "
                f"{MOST_ENTRIES:,}. Lower n or the number of alternatives, or send fewer prompts."
            )
        scores = await prompt_scorer(plan, encoded, top).run_async()
    return [
        Echo(
            tokenizer, tokens, prompt if isinstance(prompt, str) else tokenizer.decode(tokens), own
        )
        for prompt, tokens, own in zip(prompts, encoded, scores, strict=True)
    ]


def no_output(echo: Echo) -> Steps[Result[Any]]:
    """A sample for `max_tokens: 0`."""
    yield from ()
    return Result(finish_reason="length", usage=Usage(prompt_tokens=len(echo.tokens)), logprobs=[])
