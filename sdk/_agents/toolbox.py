"""An agent's tools: its own, and those of MCP servers, which may change."""

import contextlib
import time
from typing import Any

from typedraft._agents.mcp import Connection, MCPTools
from typedraft._tools.tool import Tool, function_of, read_tools
from typedraft.decoding.errors import ConfigError


class Toolbox:
    def __init__(self, given: Any) -> None:
        if not isinstance(given, list | tuple):
            given = read_tools(given).values()
        with contextlib.ExitStack() as connections:
            self._sources: list[Connection | Tool] = []
            for each in given:
                if isinstance(each, MCPTools):
                    connections.callback((connection := Connection(each)).close)
                    self._sources.append(connection)
                else:
                    self._sources += read_tools([each]).values()
            self.may_change = any(isinstance(each, Connection) for each in self._sources)
            self.tools = self._listed()
            self.close = connections.pop_all().close

    def refresh(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for source in self._sources:
            if isinstance(source, Connection):
                source.list_again(deadline - time.monotonic())
        self.tools = self._listed()

    def _listed(self) -> dict[str, Tool]:
        each = (x.tools() if isinstance(x, Connection) else [x] for x in self._sources)
        tools = read_tools([tool for own in each for tool in own])
        if idle := [name for name, tool in tools.items() if function_of(tool).fn is None]:
            raise ConfigError(f"The tool {idle[0]!r} has no function. Use Tool.from_schema.")
        return tools
