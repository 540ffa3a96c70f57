"""The routes that ask the model. Each reads its protocol's body, and picks its writer."""

from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response

from typedraft._interface.calls import Plan, make_plan, read_options
from typedraft.engine.handle import Engine
from typedraft.grammars.budget import in_thread
from typedraft.server.echo import echoes, no_output
from typedraft.server.protocols.body import Common, Json
from typedraft.server.protocols.chat import ChatRequest, CompletionRequest, Scorable
from typedraft.server.protocols.chat_writer import ChatWriter
from typedraft.server.protocols.messages import CountRequest, MessagesRequest
from typedraft.server.protocols.messages_writer import MessagesWriter
from typedraft.server.protocols.responses import ResponsesRequest
from typedraft.server.protocols.responses_writer import ResponsesWriter
from typedraft.server.protocols.store import ResponseStore
from typedraft.server.replies import reply

B = TypeVar("B", bound=Common)


def model_routes(
    engine_named: Callable[[str | None], Engine],
    base_name: str,
    defaults: Json,
    max_bytes: int,
) -> APIRouter:
    """`defaults` are request options."""
    router, store = APIRouter(prefix="/v1"), ResponseStore()

    def prepare(kind: type[B], data: bytes) -> tuple[B, Plan, list[Any]]:
        body: Any = kind.model_validate_json(data)
        engine = engine_named(body.model)
        if isinstance(body, ResponsesRequest):
            body = body.resolved(store, max_bytes - len(data))
        options = defaults | body.options(engine.tokenizer.abilities)
        settings, schema = read_options(None, options), body.constraint()
        if isinstance(body, ResponsesRequest):  # a grammar that cannot be checked is refused now
            for grammar in filter(None, (tool.grammar for tool in body.offered.values())):
                engine.compiler.compile(grammar).new_matcher()
        plan = make_plan(engine, settings, schema, stream=body.stream, with_confidence=False)
        return body, plan, body.prompts()

    async def read(kind: type[B], request: Request) -> tuple[B, Plan, list[Any]]:
        return await in_thread(prepare, kind, await request.body())

    def count(plan: Plan, prompts: list[Any]) -> int:
        return len(plan.prompts.tokenize(prompts[0], [], may_call=plan.may_call))

    def name_of(plan: Plan) -> str:
        return plan.engine.adapter or base_name

    async def completion(kind: type[Scorable], request: Request) -> Response:
        body, plan, prompts = await read(kind, request)
        top, is_alone, echoed = body.prompt_top(), body.asks_for_no_output(), []
        if body.echo or is_alone or top is not None:
            copies = 1 if isinstance(body, ChatRequest) else body.n
            echoed = await echoes(plan, prompts, top, copies=copies, alone=is_alone)
        writer = ChatWriter(plan, name_of(plan), body, echoed)
        if is_alone:
            return await reply(
                plan, echoed, writer, lambda echo: ((n, no_output(echo)) for n in range(body.n))
            )
        return await reply(plan, prompts, writer)

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await completion(ChatRequest, request)

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        return await completion(CompletionRequest, request)

    @router.post("/responses")
    async def respond(request: Request) -> Response:
        body, plan, prompts = await read(ResponsesRequest, request)
        return await reply(plan, prompts, ResponsesWriter(plan, name_of(plan), body, store))

    @router.get("/responses/{response_id}")
    def get_response(response_id: str) -> Json:
        return store.response(response_id)

    @router.delete("/responses/{response_id}")
    def delete_response(response_id: str) -> Json:
        store.delete(response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    @router.post("/messages")
    async def message(request: Request) -> Response:
        body, plan, prompts = await read(MessagesRequest, request)
        writer = MessagesWriter(plan, name_of(plan), body, await in_thread(count, plan, prompts))
        return await reply(plan, prompts, writer)

    @router.post("/messages/count_tokens")
    async def count_tokens(request: Request) -> Json:
        _, plan, prompts = await read(CountRequest, request)
        return {"input_tokens": await in_thread(count, plan, prompts)}

    return router
