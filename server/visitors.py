"""The first thing that a request meets. It gets an id, and must come from the server's own user."""

import contextlib
import ipaddress
import logging
import re
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from typedraft.decoding.errors import ConfigError
from typedraft.server.errors import failure, request_id
from typedraft.server.gate import OPEN_PATHS

_log = logging.getLogger(__name__)


@dataclass
class Visitors:
    app: ASGIApp
    allowed_origins: tuple[str, ...]
    allowed_hosts: tuple[str, ...] | None
    """Beside the names of loopback. None allows any."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        name = (
            given if re.fullmatch(r"[\w.-]{1,64}", given, re.A) else f"req_{secrets.token_hex(8)}"
        )
        request_id.set(name)

        async def naming(message: Message) -> None:
            if message["type"] == "http.response.start":
                # OpenAI's clients read the first, and Anthropic's the second.
                MutableHeaders(scope=message).update({"x-request-id": name, "request-id": name})
                is_probe = scope["path"] in OPEN_PATHS and message["status"] == 200
                line = (name, scope["method"], scope["path"], message["status"])
                _log.log(logging.DEBUG if is_probe else logging.INFO, "%s %s %.200a %d", *line)
            await send(message)

        refusal = self._refusal(headers)
        answer = failure(scope, ConfigError(refusal), 403, "forbidden") if refusal else self.app
        await answer(scope, receive, naming)

    def _refusal(self, headers: Headers) -> str:
        """A browser sends a page's simple requests without asking first. And a page can point its
        own host name at loopback, after which only `Host` shows where it is from."""
        origin, host = headers.get("origin"), headers.get("host")
        if origin is not None and not {origin, "*"} & {*self.allowed_origins}:
            return f"The web page {origin!r:.100} may not call this server. See --allowed-origins."
        if host is None or self.allowed_hosts is None or is_loopback(name := _name_of(host)):
            return ""
        if {name, "*"} & {*map(_name_of, self.allowed_hosts)}:
            return ""
        return f"This server does not answer to the name {host!r:.100}. See --allowed-hosts."


def is_loopback(name: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost" or name.endswith(".localhost")


def _name_of(host: str) -> str:
    with contextlib.suppress(ValueError):
        return "" if "@" in host else urlsplit(f"//{host}").hostname or ""
    return ""
