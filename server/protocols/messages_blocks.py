"""The content blocks of Anthropic's Messages API, as text and as tools."""

import base64
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from typedraft import read
from typedraft._interface.files import unread_error
from typedraft.decoding.errors import ConfigError
from typedraft.server.protocols.body import (
    Json,
    content_of,
    function_tool,
    is_hosted,
    text_of,
    unsupported,
)

HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search_tool", "advisor", "mcp_toolset")
BILLING_LINE = "x-anthropic-billing-header:"
"""Claude Code opens its instructions with it. It changes often, and would spoil the cache."""


def system_text(system: str | list[Json]) -> str:
    text = text_of(system, "system")
    return text.partition("\n")[2] if text.startswith(BILLING_LINE) else text


def blocks_content(content: Any, where: str) -> str | list[Json]:
    return content_of([*map(_as_text, content)] if isinstance(content, list) else content, where)


def _as_text(block: Any) -> Any:
    match block:
        case {"type": "tool_reference", "tool_name": str(name)}:
            return {"type": "text", "text": f"The tool {name} can now be called."}
        case {"type": "document", "source": dict(source)}:
            notes = (block.get(key) for key in ("title", "context"))
            texts = [*(x for x in notes if isinstance(x, str)), _document(source)]
            return {"type": "text", "text": "\n".join(texts)}
    return block


def _document(source: Json) -> str:
    match source:
        case {"type": "text", "data": str(text)}:
            return text
        case {"type": "content", "content": content}:
            return text_of(content, "a document")
        case {"type": "base64", "media_type": "application/pdf", "data": str(data)}:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    (path := Path(folder, "document.pdf")).write_bytes(base64.b64decode(data))
                    if (document := read(path)).unread:
                        raise unread_error(document)
                    return document.text
                except ValueError as error:
                    raise ConfigError(str(error).replace(f"{folder}/", "")) from None
    raise unsupported("A document's source", source)


def tools_on_offer(tools: list[Json], blocks: Iterable[Json]) -> list[Json]:
    """A deferred tool waits until the conversation's `blocks` name it. If that would take a search
    of the vendor's, it is on offer from the start."""
    own = {str(tool.get("name")): tool for tool in tools if not is_hosted(tool, HOSTED)}
    defers = not any(is_hosted(tool, ("tool_search_tool",)) for tool in tools)
    shown = dict.fromkeys(
        k for k, tool in own.items() if not (defers and tool.get("defer_loading"))
    )
    for block in _with_inner(blocks):
        match block:
            case {"type": "tool_addition", "tool": {"definition": {"name": str(name)} as tool}}:
                own[name], shown[name] = tool, None
            case {"type": "tool_addition", "tool": {"name": str(name)}}:
                shown[name] = None
            case {"type": "tool_reference", "tool_name": str(name)}:
                shown[name] = None
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                shown.pop(name, None)
    return [_function(own[name]) for name in shown if name in own]


def _with_inner(blocks: Iterable[Json]) -> Iterator[Any]:
    for block in blocks:
        yield block
        yield from inner if isinstance(inner := block.get("content"), list) else ()


def _function(tool: Json) -> Json:
    match tool:
        case {"name": str(name), "input_schema": dict(schema)}:
            return function_tool(name, tool.get("description"), schema)
    raise unsupported("A tool with no input_schema,", {"type": "custom"} | tool)
