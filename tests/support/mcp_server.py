"""A small MCP server: over stdio, or given a port, over HTTP on the loopback interface."""

import os
import sys

from mcp.server.mcpserver import MCPServer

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


if len(sys.argv) > 1:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
