"""`/tokenize` and `/detokenize`, as vLLM has them."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request
from pydantic import StrictInt

from typedraft._interface.calls import make_plan, read_options
from typedraft.decoding.errors import ConfigError
from typedraft.engine.chat.tokenizer import Tokenizer
from typedraft.engine.handle import Engine
from typedraft.grammars.budget import in_thread
from typedraft.server.protocols.body import Body, Json


class TokenizeRequest(Body):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    """For a prompt. A chat template writes its own."""
    messages: list[Json] | None = None
    tools: list[Json] | None = None
    chat_template_kwargs: Json | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: list[StrictInt]


def token_routes(engine_named: Callable[[str | None], Engine]) -> APIRouter:
    router = APIRouter()

    def named(model: str | None) -> tuple[Engine, Tokenizer]:
        engine = engine_named(model)
        assert isinstance(engine.tokenizer, Tokenizer)
        return engine, engine.tokenizer

    def encode(data: bytes) -> Json:
        body = TokenizeRequest.model_validate_json(data)
        engine, tokenizer = named(body.model)
        context = engine.info.max_model_len
        if (body.prompt is None) == (body.messages is None):
            raise ConfigError("Give either a prompt or messages.")
        if body.prompt is not None:
            tokens = tokenizer.encode_raw(body.prompt, context, body.add_special_tokens)
        else:
            settings = read_options(
                None, body.model_dump(include={"tools", "chat_template_kwargs"})
            )
            plan = make_plan(engine, settings, None)
            tokens = plan.prompts.tokenize(body.messages, [], may_call=plan.may_call).tokens
        names = tokenizer.names(tokens) if body.return_token_strs else None
        return {
            "count": len(tokens),
            "max_model_len": context,
            "tokens": tokens,
            "token_strs": names,
        }

    def decode(data: bytes) -> Json:
        body = DetokenizeRequest.model_validate_json(data)
        engine, tokenizer = named(body.model)
        engine.check_ids("tokens", body.tokens)
        return {"prompt": tokenizer.decode(body.tokens)}

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Any:
        return await in_thread(encode, await request.body())

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Any:
        return await in_thread(decode, await request.body())

    return router
