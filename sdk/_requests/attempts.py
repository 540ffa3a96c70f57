"""One sample of one prompt, from text to validated value.

A job is a generator: it yields engine requests and is sent their outputs. So the same logic serves
blocking and async callers, and validators run on the caller's side, never in the engine's loop.
"""

import contextlib
import math
import time
from collections.abc import Generator
from dataclasses import fields, replace
from typing import Any, TypeAlias

from typedraft._prompts.messages import Preamble, correction
from typedraft._prompts.tools import last_calls
from typedraft._requests.confidence import ALTERNATIVES, field_confidence, option_probabilities
from typedraft._requests.options import Message, Settings
from typedraft._requests.result import Result
from typedraft._schemas.constraint import Constraint, ParsedTurn, compile_constraint, compile_turn
from typedraft.decoding.errors import (
    ConfigError,
    OutputValidationError,
    TruncatedError,
    TypedraftError,
)
from typedraft.decoding.noise import noise_key
from typedraft.decoding.params import SamplingParams
from typedraft.decoding.sampler import TokenLogprob
from typedraft.engine.handle import Engine
from typedraft.engine.request import Output, Request, Usage, request_ids
from typedraft.grammars import reasoning
from typedraft.grammars.closing import endings
from typedraft.grammars.recipe import Recipe
from typedraft.grammars.specs import JsonSchema
from typedraft.grammars.tool_formats import FALLBACK
from typedraft.grammars.tool_turns import before_loop, read_turn

Job: TypeAlias = Generator[Request, Output, Result[Any]]

_DECLINED = object()


class TokenIds(tuple[int, ...]):
    """A raw prompt that needs no tokenizing."""


class Task:
    """What all the jobs of one call share. If `detailed`, they report their confidence."""

    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        schema: Any,
        *,
        stream: bool = False,
        detailed: bool = True,
    ) -> None:
        engine.loop.check_open()
        self.engine, self.settings, self.stream = engine, settings, stream
        self.detailed = detailed and not settings.tools
        self._vocabulary = engine.tokenizer.vocabulary
        engine.check_params(settings.params)
        self.answer: Constraint[Any] | None = None
        if schema is not None:
            self.answer = compile_constraint(engine.compiler, schema, settings.layout)
        self.constraint = self._turn(settings) if settings.tools else self.answer
        if settings.reasoning_tokens and not self.constraint:
            raise ConfigError("reasoning_tokens needs a schema for the answer that follows.")
        self.preamble = Preamble(settings, self.answer, engine.tokenizer)
        scored = self.constraint and self.detailed and not settings.reasoning_tokens
        self._options = self.constraint._compiled.options if self.constraint and scored else ()

    def job(self, prompt: Any, seed: int, sample: int) -> Job:
        params, constraint = self.settings.params, self.constraint
        deadline = None if params.timeout is None else time.monotonic() + params.timeout
        result: Result[Any] = Result()
        added: list[Message] = []
        retries = 0 if self.stream or self.settings.raw else params.retries
        while True:
            try:
                tokens = self._encode(prompt, added, constraint)
            except TypedraftError as error:
                result.error = result.error or error  # a retry that does not fit is not the cause
                return result
            request = Request(
                next(request_ids),
                tokens,
                params,
                noise_key(seed, sample, result.attempts),
                self._recipe(constraint, tokens),
                self._top_logprobs(),
                deadline and deadline - time.monotonic(),
                self.stream,
                starts_text=not self.settings.raw,
            )
            output = yield request
            result = self._result(constraint, request, output, result)
            if self._options and not result.error:
                yield from self._add_probabilities(result, request, output)
            text = self._value_text(output.text)
            repeats = result.tool_calls and text == self.stale_calls(prompt)
            if repeats or result._value is _DECLINED:
                constraint = self._turn(replace(self.settings, tool_choice="none"))
                continue
            # Asking again cannot mend a validator that crashed.
            retryable = isinstance(result.error and result.error.__cause__, ValueError | None)
            if not (isinstance(result.error, OutputValidationError) and retryable and retries):
                return result
            retries -= 1
            added = correction(self.preamble.lead + text, result.error)

    def stale_calls(self, prompt: Any) -> str:
        """A model with no tool format of its own was never taught to stop, and repeats its last
        calls once it has what it needs. That output, if any, is the cue to ask for its answer."""
        turn = self.constraint._turn if self.constraint else None
        if not (self.constraint and turn) or turn.required or turn.format != FALLBACK:
            return ""
        return last_calls(prompt, self.constraint._layout)

    def _turn(self, settings: Settings) -> Constraint[Any]:
        form = self.engine.tokenizer.tool_format
        return compile_turn(self.engine.compiler, settings, self.answer, form)

    def _encode(
        self, prompt: Any, added: list[Message], constraint: Constraint[Any] | None
    ) -> list[int]:
        tokenizer, limit = self.engine.tokenizer, self.engine.info.max_model_len
        if not self.settings.raw:
            may_call = bool(constraint and constraint._turn and constraint._turn.max_calls)
            messages = self.preamble.around(prompt, must_answer=not may_call) + added
            tokens = tokenizer.encode_chat(messages, limit, self.preamble.template_options)
            tokens += [] if may_call else self._vocabulary.encode(self.preamble.lead.encode())
        elif isinstance(prompt, TokenIds):
            self.engine.check_ids("The prompt", tokens := list(prompt))
        elif isinstance(prompt, str):
            tokens = tokenizer.encode_raw(prompt, limit)
        else:
            raise ConfigError(f"With raw=True a prompt is a string, not {prompt!r:.100}.")
        if not tokens:
            raise ConfigError("The prompt is empty. With raw=True it needs at least one token.")
        self.engine.check_prompt(len(tokens))
        return tokens

    def _recipe(self, constraint: Constraint[Any] | None, prompt: list[int]) -> Recipe | None:
        if constraint is None:
            return None
        return Recipe(
            constraint._source.spec,
            constraint._layout,
            constraint.backend,
            self.settings.reasoning_tokens,
            self._vocabulary.decode(prompt[-8:]).rstrip().endswith(reasoning.OPENING),
        )

    def _top_logprobs(self) -> int | None:
        asked = self.settings.params.logprobs
        if self._options:
            return max(asked or 0, ALTERNATIVES)
        return 0 if asked is None and self.constraint and self.detailed else asked

    def _value_text(self, text: str) -> str:
        return reasoning.split_reasoning(text)[1] if self.settings.reasoning_tokens else text

    def _result(
        self,
        constraint: Constraint[Any] | None,
        request: Request,
        output: Output,
        earlier: Result[Any],
    ) -> Result[Any]:
        result: Result[Any] = Result(
            text=output.text,
            token_ids=output.token_ids,
            finish_reason=output.finish_reason,
            error=output.error,
            usage=added_usage(earlier.usage, output.usage),
            attempts=earlier.attempts + 1,
        )
        if (top := request.params.logprobs) is not None:
            result.logprobs = [entry._replace(top=entry.top[:top]) for entry in output.logprobs]
        if self.settings.reasoning_tokens:
            result.reasoning = reasoning.split_reasoning(output.text)[0]
        try:
            if constraint is None:
                result._value = output.text
            elif not output.error:
                self._read_value(constraint, request, output, result)
        except TypedraftError as error:
            result.error = error
        except Exception as error:  # a validator's own fault, which must not sink a whole batch
            result.error = OutputValidationError(f"A validator raised {error!r}.")
            result.error.__cause__ = error
        result._content = self._value_text(result.text)
        if constraint and constraint._turn:
            result._content = read_turn(constraint._turn, result._content, final=True).answer
        if isinstance(turn := result._value, ParsedTurn):
            result._value, result.tool_calls = turn.answer, turn.calls
            if turn.calls and result.finish_reason == "stop":
                result.finish_reason = "tool_calls"
            if turn.declined and not turn.answer:
                result._value = _DECLINED
        if result.error:
            result.error.text = result.text
        return result

    def _read_value(
        self, constraint: Constraint[Any], request: Request, output: Output, result: Result[Any]
    ) -> None:
        logprobs, text, turn = output.logprobs, self._value_text(output.text), constraint._turn
        # Free text beside tools may be cut, like any free text.
        is_free = turn and not turn.answer and not read_turn(turn, text, final=True).calling
        if output.whole or is_free:
            result._value = constraint._parse(text)
        elif turn and not self.stream and (capped := before_loop(turn, text)):
            # A model that goes round in circles is capped, also where its tokens run out first.
            result._value, result.finish_reason = constraint._parse(capped), "stop"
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
            assert request.grammar
            so_far = replace(request.grammar, consumed=tuple(output.token_ids))
            for ending in endings(so_far.matcher(self.engine.compiler)):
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
        assert self.constraint and request.grammar
        info = self.engine.info
        search = option_probabilities(self._options, output.logprobs, self._vocabulary)
        try:
            path = next(search)
            while True:
                if len(request.prompt + path) >= min(info.max_model_len, info.kv_cache_tokens):
                    return
                continued = yield replace(
                    request,
                    id=next(request_ids),
                    prompt=request.prompt + path,
                    params=SamplingParams(**{k: getattr(request.params, k) for k in _CARRIED}),
                    grammar=replace(request.grammar, consumed=tuple(path)),
                    stream=False,
                )
                if continued.error:
                    return
                path = search.send(continued.logprobs)
        except StopIteration as finished:
            chances = dict(zip(self._options, finished.value, strict=True))
        result.probabilities = {}
        for text in sorted(chances, key=chances.__getitem__, reverse=True):
            result.probabilities[self.constraint._option(text)] = chances[text]


_CARRIED = ("priority", "timeout", "cache_salt")


def added_usage(earlier: Usage, later: Usage) -> Usage:
    sums = {f.name: getattr(earlier, f.name) + getattr(later, f.name) for f in fields(Usage)}
    sums["first_token_seconds"] = earlier.first_token_seconds or later.first_token_seconds
    return Usage(**sums)
