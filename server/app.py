"""The routes of the server."""

import time
from dataclasses import dataclass, replace
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from typedraft._requests.options import read_options
from typedraft._requests.plan import make_plan
from typedraft.decoding.errors import ConfigError, EngineClosedError, TypedraftError
from typedraft.engine.handle import Engine
from typedraft.grammars.budget import in_thread
from typedraft.server.errors import failure
from typedraft.server.gate import Gate
from typedraft.server.metrics import MeteredLoop
from typedraft.server.protocol import ChatRequest, CompletionRequest
from typedraft.server.replies import Reply
from typedraft.server.sdk_routes import sdk_routes


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    model_name: str
    api_key: str | None = None
    describe_schema: bool = False
    max_body_bytes: int = 8_000_000
    max_requests: int = 512


def create_app(engine: Engine, options: ServerOptions) -> FastAPI:
    engine = replace(engine, loop=(metered := MeteredLoop(engine.loop)))
    app = FastAPI(openapi_url=None)
    app.add_middleware(
        Gate,
        api_key=options.api_key,
        max_body_bytes=options.max_body_bytes,
        max_requests=options.max_requests,
    )
    app.include_router(sdk_routes(engine))
    for kind in (TypedraftError, ValidationError, HTTPException):
        app.add_exception_handler(kind, _as_failure)
    card = {
        "id": options.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "typedraft",
        "max_model_len": engine.info.max_model_len,
    }

    def check_name(name: str | None) -> None:
        if name and name != options.model_name:
            raise HTTPException(
                404, f"This server has the model {options.model_name!r}, not {name!r}."
            )

    def prepare(kind: type[ChatRequest | CompletionRequest], data: bytes) -> tuple[Reply, Any]:
        body = kind.model_validate_json(data)
        check_name(body.model)
        settings = read_options(None, body.options() | {"describe_schema": options.describe_schema})
        plan = make_plan(
            engine, settings, body.constraint(), stream=body.stream, with_confidence=False
        )
        return Reply(plan, body.prompts(), options.model_name, chat=kind is ChatRequest), body

    async def answer(kind: type[ChatRequest | CompletionRequest], request: Request) -> Response:
        reply, body = await in_thread(prepare, kind, await request.body())
        if body.stream:
            return await reply.streamed(with_usage=bool(body.stream_options.include_usage))
        return await reply.whole()

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(ChatRequest, request)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await answer(CompletionRequest, request)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        check_name(name)
        return card

    @app.get("/health")
    async def health() -> dict[str, str]:
        engine.loop.check_open()
        if engine.loop.is_stuck():
            raise EngineClosedError("The engine is stuck: its step has not ended.")
        return {"status": "ok"}

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(metered.exposition(), media_type=CONTENT_TYPE_LATEST)

    return app


async def _as_failure(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        code = "not_found" if error.status_code == 404 else "invalid_request"
        return failure(ConfigError(error.detail), error.status_code, code)
    if isinstance(error, ValidationError):
        found = error.errors()[0]
        place = ".".join(map(str, found["loc"])) or "The body"
        problem = (
            "this field is not supported" if found["type"] == "extra_forbidden" else found["msg"]
        )
        return failure(ConfigError(f"{place}: {problem}."))
    return failure(error)
