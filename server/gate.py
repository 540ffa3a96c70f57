"""What every request passes first: the key, the limits, and a watch for a client that leaves."""

import asyncio
import contextlib
import secrets
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from typedraft.decoding.errors import ConfigError, EngineClosedError
from typedraft.server.errors import failure

OPEN_PATHS = ("/health", "/metrics")
BODY_SECONDS = 60.0


@dataclass
class Gate:
    app: ASGIApp
    api_key: str | None
    max_body_bytes: int
    max_requests: int
    """Running and waiting together."""
    _inside: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS:
            await self.app(scope, receive, send)
        elif refusal := self._refusal(scope):
            await refusal(scope, receive, send)
        else:
            self._inside += 1
            try:
                await self._admit(scope, receive, send)
            finally:
                self._inside -= 1

    def _refusal(self, scope: Scope) -> Response | None:
        if self.api_key and not _has_key(Headers(scope=scope), self.api_key):
            return failure(
                scope, ConfigError("The API key is missing or wrong."), 401, "invalid_api_key"
            )
        if self._inside >= self.max_requests and scope["method"] == "POST":
            full = EngineClosedError(f"The server has {self._inside} requests already. Try again.")
            return failure(scope, full, 429, "queue_full")
        return None

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, more = bytearray(), True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(BODY_SECONDS):
                while more and len(body) <= self.max_body_bytes:
                    if (message := await receive())["type"] == "http.disconnect":
                        return
                    body += message.get("body", b"")
                    more = message.get("more_body", False)
        if len(body) > self.max_body_bytes:
            large = ConfigError(f"The body is larger than {self.max_body_bytes:,} bytes.")
            await failure(scope, large, 413, "body_too_large")(scope, receive, send)
        elif more:
            await failure(scope, ConfigError("The body never ended."), 408, "timeout")(
                scope, receive, send
            )
        else:
            await self._until_the_client_leaves(scope, bytes(body), receive, send)

    async def _until_the_client_leaves(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        began = False

        async def noting(message: Message) -> None:
            nonlocal began
            began = True
            await send(message)

        work = asyncio.ensure_future(self.app(scope, inbox.get, noting))
        left = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:  # the drain is over
            if not began:
                await failure(scope, EngineClosedError("The server is shutting down."))(
                    scope, receive, send
                )
        finally:
            left.cancel()
            work.cancel()  # which aborts its requests in the engine
            try:
                with contextlib.suppress(asyncio.CancelledError):
                    await work
            except Exception as error:  # a fault of ours, which `failure` logs and does not show
                response = failure(scope, error)
                if not began:
                    await response(scope, receive, send)


def _has_key(headers: Headers, wanted: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
    return any(secrets.compare_digest(key.encode("latin-1"), wanted.encode()) for key in given)
