"""Tools from an MCP server, through the official client."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from typedraft._tools.tool import Tool
from typedraft.decoding.errors import ConfigError, ToolError

CONNECT_SECONDS = 60.0


@dataclass(frozen=True)
class MCPTools:
    """For an `Agent`'s tools. `server` is a URL, or a command as a list of its words.

    Each agent connects, or starts the command, as it is made, and ends that as it is closed.
    """

    server: str | Sequence[str]
    _: KW_ONLY
    only: Sequence[str] | None = None
    """The names of the tools to take. By default, all."""
    approval: bool | Sequence[str] = False
    """True, or the names of the tools whose calls wait for a person."""
    once: bool = False
    """As for a `Tool`."""
    timeout: float | None = None
    """Seconds for a call."""
    env: Mapping[str, str] | None = field(default=None, repr=False)
    """For a command, which inherits only a few harmless variables."""
    headers: Mapping[str, str] | None = field(default=None, repr=False)
    """For a URL."""

    def __post_init__(self) -> None:
        is_url = isinstance(self.server, str) and self.server.startswith(("http://", "https://"))
        if not is_url and not (isinstance(self.server, list | tuple) and self.server):
            raise ConfigError(
                f'An MCP server is a URL, or a command as in ["python", "server.py"], '
                f"not {self.server!r:.100}."
            )


class Connection:
    """The client lives on a thread of its own, so that any thread and event loop can call it."""

    def __init__(self, wanted: MCPTools) -> None:
        try:
            import mcp  # noqa: F401
            from anyio.from_thread import start_blocking_portal
        except ImportError:
            raise ConfigError(
                "MCP needs the mcp package. Install typedraft's `mcp` extra."
            ) from None
        self._wanted = wanted
        try:
            with contextlib.ExitStack() as stack:
                self._portal = stack.enter_context(start_blocking_portal())
                opened = self._portal.wrap_async_context_manager(_connected(wanted))
                self._client, self._listed = stack.enter_context(opened)
                self.close = weakref.finalize(self, stack.pop_all().close)
        except Exception as error:
            raise ConfigError(
                f"Cannot use the MCP server {wanted.server!r}: {_cause(error)}"
            ) from error

    def tools(self) -> list[Tool]:
        wanted, names = self._wanted, [tool.name for tool in self._listed]
        guarded = names * wanted.approval if isinstance(wanted.approval, bool) else wanted.approval
        if unknown := {*(wanted.only or ()), *guarded} - {*names}:
            raise ConfigError(
                f"The MCP server has no tool {min(unknown)!r}. Its tools: {', '.join(names)}."
            )
        return [
            Tool.from_schema(
                tool.name,
                tool.description or "",
                tool.input_schema,
                self._caller(tool.name),
                timeout=wanted.timeout,
                approval=tool.name in guarded,
                once=wanted.once,
            )
            for tool in self._listed
            if wanted.only is None or tool.name in wanted.only
        ]

    def _caller(self, name: str) -> Callable[..., Any]:
        async def call(**arguments: Any) -> Any:
            if not self.close.alive:
                raise ConfigError("This agent is closed, and so is its MCP server.")
            try:
                started = self._portal.start_task_soon(self._client.call_tool, name, arguments)
                result = await asyncio.wrap_future(started)
            except Exception as error:
                raise ToolError(_cause(error)) from error
            text = "\n".join(map(_as_text, result.content))
            if result.is_error:
                raise ToolError(text)
            return text or result.structured_content or ""

        return call


@contextlib.asynccontextmanager
async def _connected(wanted: MCPTools) -> AsyncIterator[tuple[Any, list[Any]]]:
    """The client, and the tools that the server lists."""
    import httpx2
    from mcp import Client, StdioServerParameters
    from mcp.client.streamable_http import streamable_http_client

    async with contextlib.AsyncExitStack() as stack:
        server: Any
        if isinstance(wanted.server, str):
            patience = httpx2.Timeout(CONNECT_SECONDS, read=None)
            http = httpx2.AsyncClient(headers=wanted.headers, timeout=patience)
            await stack.enter_async_context(http)
            server = streamable_http_client(wanted.server, http_client=http)
        else:
            command, *words = map(str, wanted.server)
            server = StdioServerParameters(command=command, args=words, env=dict(wanted.env or {}))
        async with asyncio.timeout(CONNECT_SECONDS):
            client = await stack.enter_async_context(Client(server))
            pages = [await client.list_tools()]
            while cursor := pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=cursor))
        yield client, [tool for page in pages for tool in page.tools]


def _as_text(block: Any) -> str:
    text = getattr(getattr(block, "resource", block), "text", None)
    return f"[{block.type}, which cannot be shown]" if text is None else str(text)


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__
