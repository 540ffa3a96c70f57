"""The private routes behind `typedraft.connect`."""

import asyncio
import functools
from collections.abc import AsyncGenerator
from dataclasses import asdict, replace
from typing import Any

from fastapi import APIRouter, Request, Response

from typedraft._remote import wire
from typedraft.decoding.checks import check_int
from typedraft.decoding.errors import ConfigError
from typedraft.engine import request as core
from typedraft.engine.chat.tokenizer import Tokenizer
from typedraft.engine.handle import Engine
from typedraft.server.replies import Streamed

HEARTBEAT_SECONDS = 5.0


def sdk_routes(engine: Engine) -> APIRouter:
    router, tokenizer = APIRouter(prefix=wire.ROOT), engine.tokenizer
    assert isinstance(tokenizer, Tokenizer)

    @functools.cache
    def description() -> str:
        vocabulary = tokenizer.vocabulary
        return wire.Description(
            info=engine.info,
            pieces=vocabulary.pieces,
            special_ids=sorted(vocabulary.special_ids),
            end_ids=sorted(vocabulary.end_ids),
            leading_space=vocabulary.leading_space,
            continuations=tokenizer.continuations,
            spelled=tokenizer.spelled,
            abilities=tokenizer.abilities,
        ).model_dump_json()

    @router.get("/engine")
    def describe() -> Response:
        return Response(description(), media_type="application/json")

    @router.get("/stats")
    def stats() -> dict[str, Any]:
        return asdict(engine.loop.stats())

    @router.post("/tokenize")
    async def tokenize(http: Request) -> list[int]:
        prompt, limit = (
            wire.Prompt.model_validate_json(await http.body()),
            engine.info.max_model_len,
        )
        if isinstance(prompt.content, str):
            return await asyncio.to_thread(tokenizer.encode_raw, prompt.content, limit)
        encode, options = tokenizer.encode_chat, prompt.template_options
        return await asyncio.to_thread(encode, prompt.content, limit, options)

    @router.post("/generate")
    async def generate(http: Request) -> Response:
        request = wire.Submission.model_validate_json(await http.body()).request
        _check(engine, request)
        request = replace(request, id=next(core.request_ids))
        return Streamed(_updates(engine, request), media_type="application/x-ndjson")

    return router


def _check(engine: Engine, request: core.Request) -> None:
    """The SDK has checked all this, but the client might be something else."""
    engine.loop.check_open()
    if not request.prompt:
        raise ConfigError("The prompt is empty.")
    engine.check_prompt(len(request.prompt))
    engine.check_ids("The prompt", request.prompt)
    engine.check_ids("The output", request.grammar.consumed if request.grammar else ())
    engine.check_params(request.params)
    if (source := request.grammar and request.grammar.source) and source.backend != "llguidance":
        raise ConfigError("This route takes only llguidance's grammars.")
    check_int("logprobs", request.top_logprobs, 0, optional=True)
    if (request.seconds_left is None) != (request.params.timeout is None):
        raise ConfigError("seconds_left and timeout go together.")


async def _updates(engine: Engine, request: core.Request) -> AsyncGenerator[str, None]:
    updates: asyncio.Queue[core.Update] = asyncio.Queue()
    loop, update = asyncio.get_running_loop(), None
    try:
        engine.loop.submit(
            request, lambda news: loop.call_soon_threadsafe(updates.put_nowait, news)
        )
        while not (update and update.output):
            try:
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    update = await updates.get()
            except TimeoutError:
                yield "\n"
            else:
                yield wire.UpdateMessage.of(update).model_dump_json() + "\n"
    finally:
        engine.loop.abort(request.id)
