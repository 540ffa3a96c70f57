"""Tools from an MCP server, through the official client."""

import asyncio
import contextlib
import json
import threading
import warnings
import weakref
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from typedraft._schemas.declared import as_spec
from typedraft._tools.function import Check
from typedraft._tools.seen import parameter
from typedraft._tools.tool import Tool, function_of
from typedraft._tools.turn import check_satisfiable
from typedraft.decoding.errors import ConfigError, SchemaError, ToolError
from typedraft.grammars.json_text import leaves
from typedraft.grammars.schema.document import SchemaDocument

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
    seen: Sequence[str] = ()
    """The names of parameters that are `Seen`, in whichever tools have them."""
    prefix: str = ""
    """Goes before each tool's name, where two servers share one. Other options leave it out."""
    check: Check | None = None
    once: bool = True
    """Both as for a `Tool`."""
    timeout: float | None = 120.0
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
        self._wanted, self._lock = wanted, threading.Lock()
        self._session = contextlib.ExitStack()
        self._client: Any = None
        self._tools: dict[str, Tool | None] = {}
        """By each one's definition. None for one that cannot be used."""
        with contextlib.ExitStack() as stack:
            self._portal = stack.enter_context(start_blocking_portal())
            stack.callback(self._session.close)
            try:
                self._connect(CONNECT_SECONDS)
            except Exception as error:
                raise ConfigError(
                    f"Cannot use the MCP server {wanted.server!r}: {_cause(error)}"
                ) from error
            self._check_names()
            self.close = weakref.finalize(self, stack.pop_all().close)

    def list_again(self, seconds: float) -> None:
        """A server may change its tools, or may have restarted. If it is busy or gone, its tools
        stay, and their calls say so."""
        seconds = min(seconds, self._wanted.timeout or CONNECT_SECONDS, CONNECT_SECONDS)
        client = self._client
        try:
            self._listed = self._portal.call(_listed_by, client, seconds)
        except TimeoutError:
            pass
        except Exception:
            with self._lock, contextlib.suppress(Exception):
                if self._client is client and self.close.alive:  # or another run has connected
                    self._connect(seconds)

    def tools(self) -> list[Tool]:
        only = self._wanted.only
        listed = {x.model_dump_json(): x for x in self._listed if only is None or x.name in only}
        known = self._tools
        self._tools = {k: known[k] if k in known else self._tool(x) for k, x in listed.items()}
        return [*filter(None, self._tools.values())]

    def _connect(self, seconds: float) -> None:
        with contextlib.suppress(Exception):  # a connection that has broken may say so once more
            self._session.close()
        opened = self._portal.wrap_async_context_manager(_connected(self._wanted, seconds))
        self._client, self._listed = self._session.enter_context(opened)

    def _tool(self, listed: Any) -> Tool | None:
        """One malformed tool must not block the server's others."""
        wanted, approval = self._wanted, self._wanted.approval
        try:
            tool = Tool.from_schema(
                wanted.prefix + listed.name,
                listed.description or "",
                listed.input_schema,
                self._caller(listed.name),
                timeout=wanted.timeout,
                approval=approval if isinstance(approval, bool) else listed.name in approval,
                check=wanted.check,
                once=wanted.once,
                read_only=listed.annotations and listed.annotations.read_only_hint,
                seen=_seen_in(listed, wanted.seen),
            )
            check_satisfiable(as_spec(function_of(tool).strict_schema))
        except (ConfigError, SchemaError) as error:
            problem = f"The MCP server's tool {listed.name!r} cannot be used: {error}"
            if wanted.only is not None:
                raise ConfigError(problem) from error
            warnings.warn(f"{problem} It is left out.", RuntimeWarning, stacklevel=2)
            return None
        return tool

    def _check_names(self) -> None:
        wanted, names = self._wanted, [tool.name for tool in self._listed]
        guarded = () if isinstance(wanted.approval, bool) else wanted.approval
        if unknown := {*(wanted.only or ()), *guarded} - {*names}:
            raise ConfigError(
                f"The MCP server has no tool {min(unknown)!r}. Its tools: {', '.join(names)}."
            )
        if unknown := {*wanted.seen} - {
            x for tool in self._listed for x in _seen_in(tool, wanted.seen)
        }:
            raise ConfigError(
                f"No tool of the MCP server has a string or an integer {min(unknown)!r}."
            )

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
            return _with_structure(text, result.structured_content)

        return call


@contextlib.asynccontextmanager
async def _connected(wanted: MCPTools, seconds: float) -> AsyncIterator[tuple[Any, list[Any]]]:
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
        async with asyncio.timeout(seconds):
            client = await stack.enter_async_context(Client(server))
        yield client, await _listed_by(client, seconds)


async def _listed_by(client: Any, seconds: float) -> list[Any]:
    async with asyncio.timeout(seconds):
        pages = [await client.list_tools(cache_mode="bypass")]
        while cursor := pages[-1].next_cursor:
            pages.append(await client.list_tools(cursor=cursor, cache_mode="bypass"))
    return [tool for page in pages for tool in page.tools]


def _as_text(block: Any) -> str:
    if block.type == "resource_link":
        return " ".join(filter(None, [f"{block.name}: {block.uri}", block.description]))
    text = getattr(getattr(block, "resource", block), "text", None)
    return f"[{block.type}, which cannot be shown]" if text is None else str(text)


def _with_structure(text: str, structure: Any) -> Any:
    """Most servers give the same data in both forms, and then one is enough."""
    values = (x if isinstance(x, str) else json.dumps(x) for _, x in leaves(structure))
    if structure is None or (text and all(x in text or json.dumps(x) in text for x in values)):
        return text
    return f"{text}\n{json.dumps(structure, ensure_ascii=False)}".lstrip()


def _seen_in(tool: Any, names: Sequence[str]) -> list[str]:
    with contextlib.suppress(SchemaError):
        return [
            name for name in names if parameter(SchemaDocument(json.dumps(tool.input_schema)), name)
        ]
    return []


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__
