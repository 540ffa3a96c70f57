"""One sample of one prompt, from text to validated value.

A job is a generator: it yields engine requests and is sent their outputs. So the same logic serves
blocking and async callers, and validators run on the caller's side, never in the engine's loop.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from typedraft._confidence import ALTERNATIVES, field_confidence, option_probabilities
from typedraft._constraint import Constraint
from typedraft._options import Message, Settings
from typedraft._prompts import Preamble, correction
from typedraft._result import Result
from typedraft.decoding.errors import (
    ConfigError,
    ContextLengthError,
    OutputValidationError,
    TruncatedError,
    TypedraftError,
)
from typedraft.decoding.noise import noise_key
from typedraft.decoding.params import SamplingParams
from typedraft.decoding.sampler import TokenLogprob
from typedraft.engine.request import Output, Request, Usage
from typedraft.grammars import reasoning
from typedraft.grammars.closing import endings
from typedraft.grammars.matcher import Matcher
from typedraft.grammars.specs import JsonSchema

if TYPE_CHECKING:
    from typedraft.engine.build import Engine

Job: TypeAlias = Generator[Request, Output, Result[Any]]

_request_ids = itertools.count()


@dataclass
class Task:
    """What all the jobs of one call share."""

    engine: "Engine"
    settings: Settings
    constraint: Constraint[Any] | None
    stream: bool = False
    detailed: bool = True
    """Whether the caller will see confidence and probabilities."""

    def __post_init__(self) -> None:
        self._preamble = Preamble(self.settings, self.constraint)
        self._vocabulary = self.engine.tokenizer.vocabulary
        params, size = self.settings.params, self._vocabulary.size
        for name in ("logit_bias", "stop_token_ids"):
            if (token := max(getattr(params, name) or [0])) >= size:
                raise ConfigError(f"{name} names token {token}, but the ids end at {size - 1}.")
        if self.settings.reasoning_tokens and not self.constraint:
            raise ConfigError("reasoning_tokens needs a schema for the answer that follows.")
        scored = self.constraint and self.detailed and not self.settings.reasoning_tokens
        self._options = self.constraint._compiled.options if self.constraint and scored else ()

    def job(self, prompt: Any, seed: int, sample: int) -> Job:
        params = self.settings.params
        deadline = None if params.timeout is None else time.monotonic() + params.timeout
        result: Result[Any] = Result()
        corrections: list[Message] = []
        for attempt in range(1 if self.stream or self.settings.raw else params.retries + 1):
            try:
                tokens = self._encode(prompt, corrections)
            except (ConfigError, ContextLengthError) as error:
                result.error = result.error or error  # a retry that does not fit is not the cause
                break
            request = Request(
                next(_request_ids),
                tokens,
                params,
                noise_key(seed, sample, attempt),
                self._matcher(tokens),
                self._top_logprobs(),
                deadline,
                self.stream,
                starts_text=not self.settings.raw,
            )
            output = yield request
            result = self._result(request, output, result)
            if self._options and not result.error:
                yield from self._add_probabilities(result, request, output)
            # Asking again cannot mend a validator that crashed.
            retryable = isinstance(result.error and result.error.__cause__, ValueError | None)
            if not (isinstance(result.error, OutputValidationError) and retryable):
                break
            corrections = correction(
                self._preamble.lead + self._value_text(output.text), result.error
            )
        return result

    def _encode(self, prompt: Any, corrections: list[Message]) -> list[int]:
        tokenizer, limit = self.engine.tokenizer, self.engine.context
        if not self.settings.raw:
            messages = self._preamble.around(prompt) + corrections
            template_options = self.settings.chat_template_kwargs or {}
            tokens = tokenizer.encode_chat(messages, limit, template_options)
            tokens += self._vocabulary.encode(self._preamble.lead.encode())
        elif not isinstance(prompt, str):
            raise ConfigError(f"With raw=True a prompt is a string, not {prompt!r:.100}.")
        elif not (tokens := tokenizer.encode_raw(prompt, limit)):
            raise ConfigError("The prompt is empty. With raw=True it needs at least one token.")
        self.engine.check_prompt(len(tokens))
        return tokens

    def _matcher(self, prompt: list[int], output: Sequence[int] = ()) -> Matcher | None:
        if self.constraint is None:
            return None
        matcher = self.constraint._compiled.new_matcher()
        if budget := self.settings.reasoning_tokens:
            is_open = self._vocabulary.decode(prompt[-8:]).rstrip().endswith(reasoning.OPENING)
            matcher = reasoning.ReasoningMatcher(matcher, budget, already_open=is_open)
        return matcher if all(map(matcher.consume, output)) else None

    def _top_logprobs(self) -> int | None:
        asked = self.settings.params.logprobs
        if self._options:
            return max(asked or 0, ALTERNATIVES)
        return 0 if asked is None and self.constraint and self.detailed else asked

    def _value_text(self, text: str) -> str:
        return reasoning.split_reasoning(text)[1] if self.settings.reasoning_tokens else text

    def _result(self, request: Request, output: Output, earlier: Result[Any]) -> Result[Any]:
        result: Result[Any] = Result(
            text=output.text,
            token_ids=output.token_ids,
            finish_reason=output.finish_reason,
            error=output.error,
            usage=_added(earlier.usage, output.usage),
            attempts=earlier.attempts + 1,
        )
        if (top := request.params.logprobs) is not None:
            result.logprobs = [entry._replace(top=entry.top[:top]) for entry in output.logprobs]
        if self.settings.reasoning_tokens:
            result.reasoning = reasoning.split_reasoning(output.text)[0]
        try:
            if self.constraint is None:
                result._value = output.text
            elif not output.error:
                self._read_value(self.constraint, request, output, result)
        except TypedraftError as error:
            result.error = error
        except Exception as error:  # a validator's own fault, which must not sink a whole batch
            result.error = OutputValidationError(f"A validator raised {error!r}.")
            result.error.__cause__ = error
        if result.error:
            result.error.text = result.text
        return result

    def _read_value(
        self, constraint: Constraint[Any], request: Request, output: Output, result: Result[Any]
    ) -> None:
        logprobs = output.logprobs
        if output.whole:
            result._value = constraint._parse(self._value_text(output.text))
        else:
            added = self._vocabulary.encode(self._close(constraint, request, output, result))
            logprobs = logprobs + [TokenLogprob(token, -math.inf) for token in added]
        if self.detailed:
            data = self._vocabulary.decode(entry.token_id for entry in logprobs)
            result.confidence = field_confidence(
                logprobs,
                self._vocabulary,
                len(data) - len(self._value_text(result.text).encode()),
                is_json=isinstance(constraint._source.spec, JsonSchema),
            )

    def _close(
        self, constraint: Constraint[Any], request: Request, output: Output, result: Result[Any]
    ) -> bytes:
        """Gives the result its shortest valid ending, and returns that."""
        if output.finish_reason == "stop":
            raise TruncatedError(
                "A stop string or token ended the output before the value was whole."
            )
        advice = 'Raise max_tokens, bound the lengths in the schema, or pass on_limit="close".'
        if request.params.on_limit == "close":
            advice = "No valid ending was found. Raise max_tokens."
            matcher = self._matcher(request.prompt, output.token_ids)
            for ending in endings(matcher) if matcher else ():
                text = (self._vocabulary.decode(output.token_ids) + ending).decode(errors="replace")
                with contextlib.suppress(OutputValidationError):
                    result._value = constraint._parse(self._value_text(text))
                    result.text, result.finish_reason = text, "closed"
                    return ending
        raise TruncatedError(
            f"The value was not whole after {len(output.token_ids)} tokens, "
            f"at {output.text[-60:]!r}. {advice}"
        )

    def _add_probabilities(
        self, result: Result[Any], request: Request, output: Output
    ) -> Generator[Request, Output, None]:
        search = option_probabilities(self._options, output.logprobs, self._vocabulary)
        try:
            path = next(search)
            while True:
                if len(request.prompt + path) >= min(self.engine.context, self.engine.pool_tokens):
                    return
                continued = yield replace(
                    request,
                    id=next(_request_ids),
                    prompt=request.prompt + path,
                    params=SamplingParams(**{k: getattr(request.params, k) for k in _CARRIED}),
                    matcher=self._matcher(request.prompt, path),
                    stream=False,
                )
                if continued.error:
                    return
                path = search.send(continued.logprobs)
        except StopIteration as finished:
            chances = dict(zip(self._options, finished.value, strict=True))
        assert self.constraint
        result.probabilities = {}
        for text in sorted(chances, key=chances.__getitem__, reverse=True):
            result.probabilities[self.constraint._option(text)] = chances[text]


_CARRIED = ("priority", "timeout", "cache_salt")


def _added(earlier: Usage, later: Usage) -> Usage:
    sums = {f.name: getattr(earlier, f.name) + getattr(later, f.name) for f in fields(Usage)}
    sums["first_token_seconds"] = earlier.first_token_seconds or later.first_token_seconds
    return Usage(**sums)
