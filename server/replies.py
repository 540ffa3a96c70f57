"""Runs a call through a protocol's writer, into one reply or into server-sent events."""

import contextlib
import json
from collections.abc import AsyncGenerator, Iterable
from typing import Any, ClassVar

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from typedraft._interface.calls import Plan, SamplesOf
from typedraft.server.deltas import Delta, deltas
from typedraft.server.protocols.body import Json


class Writer:
    """It is given every delta, whether its events are sent or not."""

    names_events: ClassVar[bool] = True
    """Whether each has an `event:` line. Otherwise the stream ends with [DONE]."""

    def write(self, delta: Delta) -> Iterable[Json]:
        raise NotImplementedError

    def end(self) -> Iterable[Json]:
        return ()

    def fail(self, error: Exception) -> Iterable[Json]:
        """Ends a stream that has begun."""
        raise NotImplementedError

    def whole(self) -> Json:
        raise NotImplementedError


class Streamed(StreamingResponse):
    """Closes its generator even when it is cancelled in the middle of a write."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self.body_iterator):  # type: ignore[type-var]
            await self.stream_response(send)


async def reply(
    plan: Plan, prompts: list[Any], writer: Writer, samples_of: SamplesOf | None = None
) -> Response:
    events = _events(deltas(plan, prompts, samples_of), writer)
    if not plan.stream:
        async with contextlib.aclosing(events):
            async for _ in events:
                pass
        return JSONResponse(writer.whole())
    first = await anext(events)  # so that a request that is refused gets its own status

    async def lines() -> AsyncGenerator[str, None]:
        async with contextlib.aclosing(events):
            yield _framed(writer, first)
            try:
                async for event in events:
                    yield _framed(writer, event)
            except Exception as error:
                for event in writer.fail(error):
                    yield _framed(writer, event)
        if not writer.names_events:
            yield "data: [DONE]\n\n"

    return Streamed(lines(), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")


async def _events(
    stream: AsyncGenerator[Delta, None], writer: Writer
) -> AsyncGenerator[Json, None]:
    async with contextlib.aclosing(stream):
        async for delta in stream:
            for event in writer.write(delta):
                yield event
    for event in writer.end():
        yield event


def _framed(writer: Writer, event: Json) -> str:
    name = f"event: {event['type']}\n" if writer.names_events else ""
    return f"{name}data: {json.dumps(event, separators=(',', ':'))}\n\n"
