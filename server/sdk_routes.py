"""The private routes behind `typedraft.connect`."""

import asyncio
import functools
from collections.abc import AsyncGenerator
from dataclasses import asdict, replace
from typing import Any

from fastapi import APIRouter, Request, Response

from typedraft._interface.calls import wire
from typedraft.decoding.checks import check_int
from typedraft.decoding.errors import ConfigError
from typedraft.decoding.prompt import Prompt
from typedraft.engine import request as core
from typedraft.engine.chat.pictures import check_pictures
from typedraft.engine.chat.tokenizer import Tokenizer
from typedraft.engine.handle import MAX_CONTINUATIONS, Engine, PromptEncoder
from typedraft.server.replies import Streamed

HEARTBEAT_SECONDS = 5.0


def sdk_routes(engine: Engine) -> APIRouter:
    router = APIRouter(prefix=wire.ROOT)

    @functools.cache
    def description() -> str:
        chats = [_described(name, chat.tokenizer) for name, chat in engine.chats.items()]
        return wire.Description(info=engine.info, chats=chats).model_dump_json()

    @router.get("/engine")
    def describe() -> Response:
        return Response(description(), media_type="application/json")

    @router.get("/stats")
    def stats() -> dict[str, Any]:
        return asdict(engine.loop.stats())

    @router.post("/tokenize")
    async def tokenize(http: Request) -> Response:
        conversation = wire.Conversation.model_validate_json(await http.body())
        encoded = wire.Encoded(prompt=await asyncio.to_thread(_encoded, engine, conversation))
        return Response(encoded.model_dump_json(), media_type="application/json")

    @router.post("/generate")
    async def generate(http: Request) -> Response:
        request = wire.Submission.model_validate_json(await http.body()).request
        _check(engine, request)
        if request.prompt.pictures:
            await asyncio.to_thread(_check_pictures, engine, request.prompt)
        request = replace(request, id=next(core.request_ids))
        return Streamed(_updates(engine, request), media_type="application/x-ndjson")

    return router


def _encoded(engine: Engine, conversation: wire.Conversation) -> Prompt:
    tokenizer, limit = (
        engine.with_adapter(conversation.adapter).tokenizer,
        engine.info.max_model_len,
    )
    content, options = conversation.content, conversation.template_options
    if isinstance(content, str):
        return Prompt(tokenizer.encode_raw(content, limit))
    if not conversation.images:
        return Prompt(tokenizer.encode_chat(content, limit, options))
    messages = [x | {"images": conversation.images.get(n, [])} for n, x in enumerate(content)]
    return tokenizer.encode_with_pictures(messages, limit, options)


def _check_pictures(engine: Engine, prompt: Prompt) -> None:
    assert isinstance(engine.tokenizer, Tokenizer)
    check_pictures(prompt.pictures, engine.tokenizer.vision(), len(prompt))


def _described(adapter: str | None, tokenizer: PromptEncoder) -> wire.Chat:
    assert isinstance(tokenizer, Tokenizer)
    vocabulary = tokenizer.vocabulary
    return wire.Chat(
        adapter=adapter,
        pieces=vocabulary.pieces,
        special_ids=sorted(vocabulary.special_ids),
        end_ids=sorted(vocabulary.end_ids),
        leading_space=vocabulary.leading_space,
        continuations=tokenizer.continuations,
        spelled=tokenizer.spelled,
        abilities=tokenizer.abilities,
    )


def _check(engine: Engine, request: core.Request) -> None:
    """The SDK has checked all this, but the client might be something else."""
    engine.loop.check_open()
    if not request.prompt:
        raise ConfigError("The prompt is empty.")
    engine.check_prompt(len(request.prompt))
    engine.check_ids("The prompt", request.prompt.tokens)
    engine.with_adapter(request.prompt.namespace.adapter)
    if len(request.continuations or ()) > MAX_CONTINUATIONS:
        raise ConfigError(f"A request scores at most {MAX_CONTINUATIONS} continuations.")
    for continuation in request.continuations or ():
        engine.check_prompt(len(request.prompt) + len(continuation) - 1)
        engine.check_ids("A continuation", continuation)
    if request.continuations is not None and (request.top_logprobs or request.grammar):
        raise ConfigError("A request that scores has no grammar and no alternatives.")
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
