"""The server: its routes, behind the gate."""

import time
from dataclasses import dataclass, replace
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from typedraft.decoding.errors import ConfigError, EngineClosedError, TypedraftError
from typedraft.engine.handle import Engine
from typedraft.server.errors import failure
from typedraft.server.gate import Gate
from typedraft.server.metrics import MeteredLoop
from typedraft.server.model_routes import model_routes
from typedraft.server.sdk_routes import sdk_routes
from typedraft.server.token_routes import token_routes
from typedraft.server.visitors import Visitors


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    model_name: str
    api_key: str | None = None
    describe_schema: bool = False
    locale: str | None = None
    max_body_bytes: int = 8_000_000
    max_requests: int = 512
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] | None = None
    """Beside the names of loopback. None allows any."""


def create_app(engine: Engine, options: ServerOptions) -> FastAPI:
    engine = replace(engine, loop=(metered := MeteredLoop(engine.loop)))
    app = FastAPI(openapi_url=None)
    app.add_middleware(
        Gate,
        api_key=options.api_key,
        max_body_bytes=options.max_body_bytes,
        max_requests=options.max_requests,
    )
    if options.allowed_origins:  # outside the gate, since a browser asks first without the key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id"],
        )
    app.add_middleware(
        Visitors, allowed_origins=options.allowed_origins, allowed_hosts=options.allowed_hosts
    )
    app.include_router(sdk_routes(engine))
    for kind in (TypedraftError, ValidationError, HTTPException):
        app.add_exception_handler(kind, _as_failure)
    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "typedraft",
        "max_model_len": engine.info.max_model_len,
    }
    base = options.model_name
    cards = {base: {"id": base, **card}}
    cards |= {x.name: {"id": x.name, **card, "parent": base} for x in engine.info.adapters}

    def engine_named(name: str | None) -> Engine:
        if name and name not in cards:
            known = ", ".join(map(repr, cards))
            raise HTTPException(404, f"This server has the model {known}, not {name!r}.")
        return engine.with_adapter(name if name and name != base else None)

    defaults = {"describe_schema": options.describe_schema, "locale": options.locale}
    app.include_router(model_routes(engine_named, base, defaults, options.max_body_bytes))
    app.include_router(token_routes(engine_named))

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [*cards.values()]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        engine_named(name)
        return cards[name or base]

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
        code = {404: "not_found", 413: "body_too_large"}.get(error.status_code, "invalid_request")
        return failure(request.scope, ConfigError(error.detail), error.status_code, code)
    if isinstance(error, ValidationError):
        found = error.errors()[0]
        place = ".".join(map(str, found["loc"])) or "The body"
        problem = (
            "this field is not supported" if found["type"] == "extra_forbidden" else found["msg"]
        )
        return failure(request.scope, ConfigError(f"{place}: {problem}."))
    return failure(request.scope, error)
