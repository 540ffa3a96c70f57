"""Writes OpenAI's chat completions, and its plain completions."""

import codecs
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from typedraft import Result
from typedraft._interface.calls import Plan
from typedraft.decoding.sampler import TokenLogprob
from typedraft.engine.chat.tokenizer import Tokenizer
from typedraft.server.deltas import CallDelta, Delta
from typedraft.server.echo import Echo
from typedraft.server.errors import failure_body
from typedraft.server.protocols.body import Json, tool_call
from typedraft.server.protocols.chat import ChatRequest, Scorable
from typedraft.server.replies import Writer


class ChatWriter(Writer):
    names_events = False

    def __init__(self, plan: Plan, model: str, body: Scorable, echoes: Sequence[Echo]) -> None:
        """`echoes` has one for each prompt, if the request asks about them."""
        self._plan, self._body, self._echoes = plan, body, echoes
        chat = self._chat = isinstance(body, ChatRequest)
        self._with_usage = bool(body.stream_options.include_usage)
        self._echoed: set[int] = set()
        chat_object = "chat.completion.chunk" if plan.stream else "chat.completion"
        self._head = {
            "id": ("chatcmpl-" if chat else "cmpl-") + secrets.token_hex(12),
            "object": chat_object if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._has_begun = False
        self._results: dict[int, Result[Any]] = {}
        self._offsets: defaultdict[int, int] = defaultdict(int)
        self._decoders: defaultdict[int, codecs.IncrementalDecoder]
        self._decoders = defaultdict(partial(codecs.getincrementaldecoder("utf-8"), "replace"))
        """A character may take several tokens."""

    def write(self, delta: Delta) -> Iterator[Json]:
        if delta.result:
            self._results[delta.sample] = delta.result
        usage = {"usage": None} if self._with_usage else {}
        for choice in self._stream_choices(delta) if self._plan.stream else ():
            yield {**self._head, "choices": [choice], **usage}

    def end(self) -> Iterator[Json]:
        if self._with_usage:
            yield {**self._head, "choices": [], "usage": self._usage()}

    def fail(self, error: Exception) -> Iterator[Json]:
        yield failure_body(error)[1]

    def whole(self) -> Json:
        choices = []
        for index, result in sorted(self._results.items()):
            thought = {"reasoning_content": result.reasoning} if result.reasoning else {}
            content = {"message": result.message | thought} if self._chat else {"text": result.text}
            choices.append(self._choice(index, content, result.logprobs or (), result))
        whole = {**self._head, "choices": choices, "usage": self._usage()}
        if (top := self._body.prompt_logprobs) is not None:
            for index, place in enumerate([whole] if self._chat else choices):
                place["prompt_logprobs"] = self._echoes[index // self._body.n].prompt_logprobs(top)
        return whole

    def _stream_choices(self, delta: Delta) -> Iterator[Json]:
        if self._chat and not self._has_begun:
            self._has_begun = True
            # OpenAI's client needs the choices to open in order, whichever has text first.
            for index in range(self._plan.settings.params.n):
                yield self._choice(index, {"delta": {"role": "assistant", "content": ""}})
        parts = {
            "content": delta.text,
            "tool_calls": [*map(_call_part, delta.calls)],
            "reasoning_content": delta.thought,
        }
        if (added := {name: part for name, part in parts.items() if part}) or delta.result:
            content: Json = {"delta": added} if self._chat else {"text": delta.text}
            yield self._choice(delta.sample, content, delta.logprobs, delta.result)

    def _choice(
        self,
        index: int,
        content: Json,
        logprobs: Sequence[TokenLogprob] = (),
        result: Result[Any] | None = None,
    ) -> Json:
        reason = result and ("length" if result.error else result.finish_reason)
        top, entries = self._plan.settings.params.logprobs, list[Any](logprobs)
        if self._body.echo and index not in self._echoed:
            self._echoed.add(index)
            echo = self._echoes[index // self._body.n]
            content = {"text": echo.text + content["text"]}
            entries[:0] = echo.entries(top or 0)
        shown = self._logprobs(index, entries) if top is not None and (entries or result) else None
        return {"index": index, **content, "logprobs": shown, "finish_reason": reason}

    def _logprobs(self, index: int, entries: Sequence[Any]) -> Json:
        if self._chat:
            return {"content": described_logprobs(self._plan, entries), "refusal": None}
        tokenizer = self._plan.engine.tokenizer
        assert isinstance(tokenizer, Tokenizer)
        if not self._body.echo:  # with it, evaluation harnesses count on an entry for every token
            entries = [entry for entry in entries if tokenizer.vocabulary.pieces[entry[0]]]
        tokens = [tokenizer.text_of(token) for token, _, _ in entries]
        pieces = (
            tokenizer.vocabulary.pieces[x[0]] or text.encode()
            for x, text in zip(entries, tokens, strict=True)
        )
        lengths = (len(self._decoders[index].decode(piece)) for piece in pieces)
        *offsets, self._offsets[index] = accumulate(lengths, initial=self._offsets[index])
        return {
            "tokens": tokens,
            "token_logprobs": [logprob for _, logprob, _ in entries],
            "top_logprobs": [
                None if logprob is None else {tokenizer.text_of(other): p for other, p in top}
                for _, logprob, top in entries
            ],
            "text_offset": offsets,
        }

    def _usage(self) -> Json:
        n = self._plan.settings.params.n
        firsts = [result.usage for index, result in self._results.items() if index % n == 0]
        prompt = sum(usage.prompt_tokens for usage in firsts)
        completion = sum(result.usage.output_tokens for result in self._results.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in firsts)},
        }


def described_logprobs(plan: Plan, entries: Sequence[TokenLogprob]) -> list[Json]:
    pieces = plan.engine.tokenizer.vocabulary.pieces

    def described(token: int, logprob: float) -> Json:
        text = pieces[token].decode(errors="backslashreplace")
        return {"token": text, "logprob": logprob, "bytes": list(pieces[token])}

    return [
        described(token, logprob) | {"top_logprobs": [described(*other) for other in top]}
        for token, logprob, top in entries
        if pieces[token]
    ]


def _call_part(call: CallDelta) -> Json:
    if call.is_first:
        return {"index": call.number, **tool_call(call.id, call.name, call.arguments)}
    return {"index": call.number, "function": {"arguments": call.arguments}}
