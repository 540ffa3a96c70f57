"""A small MCP server: over stdio, or given a port, over HTTP on the loopback interface."""

import asyncio
import os
import sys

from mcp.server.mcpserver import MCPServer
from mcp.types import CallToolResult, ResourceLink, TextContent

server = MCPServer("test")


@server.tool()
def divide(a: int, b: int) -> float:
    """Divides."""
    return a / b


@server.tool()
def process() -> int:
    return os.getpid()


@server.tool()
def crash() -> None:
    os._exit(1)


@server.tool()
async def hang() -> None:
    await asyncio.sleep(60)


@server.tool()
def find() -> CallToolResult:
    link = ResourceLink(type="resource_link", name="bill", uri="file:///bills/77.pdf")
    content = [TextContent(type="text", text="Found one."), link]
    return CallToolResult(content=content, structured_content={"order_id": 5108})


@server.tool()
def unlock() -> None:
    server.add_tool(lambda: "open", name="vault")


if len(sys.argv) > 1:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
