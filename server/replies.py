"""Writes a call's events as OpenAI's responses, whole or as a stream of chunks."""

import contextlib
import json
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from typedraft._requests.dispatch import Dispatcher, Event
from typedraft._requests.plan import Plan
from typedraft._requests.result import Result
from typedraft._requests.stream import PartialReader
from typedraft._tools.call import new_call_id
from typedraft.decoding.errors import TruncatedError
from typedraft.decoding.sampler import TokenLogprob
from typedraft.server.errors import failure_body

Json: TypeAlias = dict[str, Any]


class Streamed(StreamingResponse):
    """Closes its generator even when it is cancelled in the middle of a write."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self.body_iterator):  # type: ignore[type-var]
            await self.stream_response(send)


class Reply:
    def __init__(self, plan: Plan, prompts: list[Any], model: str, *, chat: bool) -> None:
        self._plan, self._chat = plan, chat
        self._events = Dispatcher(plan, prompts).run_async()
        self._head = {
            "id": ("chatcmpl-" if chat else "cmpl-") + secrets.token_hex(12),
            "object": "chat.completion" if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._results: dict[int, Result[Any]] = {}
        self._readers: defaultdict[int, PartialReader] = defaultdict(
            lambda: PartialReader(plan, prompts[0], parse=False)
        )
        self._sent_arguments: defaultdict[int, list[str]] = defaultdict(list)
        self._unsent_logprobs: defaultdict[int, list[TokenLogprob]] = defaultdict(list)
        self._thought_chars: defaultdict[int, int] = defaultdict(int)
        self._offsets: defaultdict[int, int] = defaultdict(int)

    async def whole(self) -> Response:
        async with contextlib.aclosing(self._events):
            async for event in self._events:
                self._take(event)
        choices = []
        for index, result in sorted(self._results.items()):
            thought = {"reasoning_content": result.reasoning} if result.reasoning else {}
            content = {"message": result.message | thought} if self._chat else {"text": result.text}
            choices.append(self._choice(index, content, result.logprobs or (), result))
        return JSONResponse({**self._head, "choices": choices, "usage": self._usage()})

    async def streamed(self, *, with_usage: bool) -> Response:
        """Waits for the first chunk, so that a request that is refused gets its own status."""
        chunks = self._chunks(with_usage)
        first = await anext(chunks)

        async def lines() -> AsyncGenerator[str, None]:
            async with contextlib.aclosing(chunks):
                yield _line(first)
                try:
                    async for chunk in chunks:
                        yield _line(chunk)
                except Exception as error:
                    yield _line(failure_body(error)[1])
            yield "data: [DONE]\n\n"

        return Streamed(
            lines(), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
        )

    async def _chunks(self, with_usage: bool) -> AsyncGenerator[Json, None]:
        head = {**self._head, **({"object": "chat.completion.chunk"} if self._chat else {})}
        async with contextlib.aclosing(self._events):
            async for event in self._events:
                self._take(event)
                for choice in self._stream_choices(event):
                    yield {**head, "choices": [choice], **({"usage": None} if with_usage else {})}
        if with_usage:
            yield {**head, "choices": [], "usage": self._usage()}

    def _take(self, event: Event) -> None:
        if isinstance(result := event.item, Result):
            if result.error and not isinstance(result.error, TruncatedError):
                raise result.error
            self._results[event.sample] = result

    def _stream_choices(self, event: Event) -> Iterator[Json]:
        index, item = event
        if not isinstance(item, Result):
            self._unsent_logprobs[index] += item.logprobs
            if item.output:  # the result follows, and may be a refusal
                return
        if index not in self._readers and self._chat:
            yield self._choice(index, {"delta": {"role": "assistant", "content": ""}})
        piece = self._readers[index].read(item)
        text, calls = piece.delta if piece else "", [*self._call_deltas(index)]
        delta: Json = ({"content": text} if text else {}) | ({"tool_calls": calls} if calls else {})
        if piece and (more := (piece.reasoning or "")[self._thought_chars[index] :]):
            delta["reasoning_content"] = more
            self._thought_chars[index] += len(more)
        result = item if isinstance(item, Result) else None
        if delta or result:
            content = {"delta": delta} if self._chat else {"text": text}
            yield self._choice(index, content, self._unsent_logprobs.pop(index, ()), result)

    def _call_deltas(self, index: int) -> Iterator[Json]:
        sent = self._sent_arguments[index]
        for number, (name, arguments) in enumerate(self._readers[index].turn.calls):
            if number == len(sent):
                function = {"name": name, "arguments": arguments}
                sent.append(arguments)
                yield {
                    "index": number,
                    "id": new_call_id(),
                    "type": "function",
                    "function": function,
                }
            elif more := arguments[len(sent[number]) :]:
                sent[number] = arguments
                yield {"index": number, "function": {"arguments": more}}

    def _choice(
        self,
        index: int,
        content: Json,
        logprobs: Sequence[TokenLogprob] = (),
        result: Result[Any] | None = None,
    ) -> Json:
        reason = result and ("length" if result.error else result.finish_reason)
        asked = self._plan.settings.params.logprobs is not None and (logprobs or result)
        shown = self._logprobs(index, logprobs) if asked else None
        return {"index": index, **content, "logprobs": shown, "finish_reason": reason}

    def _logprobs(self, index: int, entries: Sequence[TokenLogprob]) -> Json:
        pieces = self._plan.engine.tokenizer.vocabulary.pieces
        entries = [entry for entry in entries if pieces[entry.token_id]]

        def text(token: int) -> str:
            return pieces[token].decode(errors="backslashreplace")

        def described(token: int, logprob: float) -> Json:
            return {"token": text(token), "logprob": logprob, "bytes": list(pieces[token])}

        if self._chat:
            content = [
                described(token, logprob) | {"top_logprobs": [described(*other) for other in top]}
                for token, logprob, top in entries
            ]
            return {"content": content, "refusal": None}
        tokens = [text(entry.token_id) for entry in entries]
        *offsets, self._offsets[index] = accumulate(map(len, tokens), initial=self._offsets[index])
        return {
            "tokens": tokens,
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{text(t): logprob for t, logprob in entry.top} for entry in entries],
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


def _line(chunk: Json) -> str:
    return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n"
