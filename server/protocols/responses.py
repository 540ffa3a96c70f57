"""The request of OpenAI's Responses API."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool
from starlette.exceptions import HTTPException

from typedraft.decoding.errors import ConfigError
from typedraft.engine.chat.abilities import ChatAbilities
from typedraft.server.protocols.body import (
    Body,
    Conversation,
    Effort,
    Json,
    content_of,
    log_left_out,
    text_of,
    tool_call,
    unsupported,
)
from typedraft.server.protocols.responses_tools import HOSTED, INPUT, Offered, flat_name, offered
from typedraft.server.protocols.store import ResponseStore


class Reasoning(Body):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class Text(Body):
    format: Json = Field(default_factory=lambda: {"type": "text"})


class ResponsesRequest(Conversation):
    input: str | list[Json] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: StrictBool = True
    metadata: Annotated[dict[str, str], Field(max_length=16)] = Field(default_factory=dict)
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    text: Text = Field(default_factory=Text)
    reasoning: Reasoning = Field(default_factory=Reasoning)
    tools: list[Json] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: StrictBool = True
    include: list[str] = Field(default_factory=list)
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    """Nothing is ever dropped: a prompt that is too long is refused either way."""
    max_tool_calls: int | None = None
    """It counts only calls of hosted tools."""
    n: Literal[1] = 1

    def items(self) -> list[Json]:
        return (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )

    def resolved(self, store: ResponseStore, room: int) -> "ResponsesRequest":
        """With all that it refers to written out as its input, if that has `room`, in bytes."""
        earlier = store.conversation(self.previous_response_id) if self.previous_response_id else []
        own = [store.item(str(x.get("id"))) if _is_reference(x) else x for x in self.items()]
        if sum(len(each) for each in (*earlier, *own) if isinstance(each, bytes)) > room:
            raise HTTPException(413, "With the items that it refers to, the body is too large.")
        items = [json.loads(x) if isinstance(x, bytes) else x for x in (*earlier, *own)]
        return self.model_copy(update={"input": [*items[0], *items[1:]] if earlier else items})

    @property
    def offered(self) -> dict[str, Offered]:
        return offered(self._all_tools())

    def _all_tools(self) -> list[Any]:
        added = (x.get("tools") for x in self.items() if x.get("type") == "additional_tools")
        return [*self.tools, *(x for some in added if isinstance(some, list) for x in some)]

    def prompts(self) -> list[Any]:
        messages: list[Json] = []
        for item in self.items():
            _append(messages, item)
        if not messages:
            raise ConfigError("input: the request needs at least one message.")
        called = {call["id"] for message in messages for call in message.get("tool_calls", ())}
        answered = {message["tool_call_id"] for message in messages if message["role"] == "tool"}
        if stray := answered - called:
            raise ConfigError(f"input: no function_call has the call_id {min(stray)!r}.")
        if unanswered := called - answered:
            raise ConfigError(f"input: no function_call_output is for {min(unanswered)!r}.")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return [system + messages]

    def effort(self) -> str | None:
        return self.reasoning.effort

    def output_format(self) -> Json | None:
        match self.text.format:
            case {"type": "text"}:
                return self.response_format
            case {"type": "json_object"}:
                return self.text.format
            case {"type": "json_schema", "schema": dict(), "name": str()}:
                return {"type": "json_schema", "json_schema": self.text.format}
        raise ConfigError(
            "text.format must be of the type text, json_object, or json_schema with a name and a "
            "schema."
        )

    def options(self, abilities: ChatAbilities) -> dict[str, Any]:
        log_left_out(self._all_tools(), HOSTED)
        tools = self.offered
        choice: str | Json = self.tool_choice
        match choice:
            case {"type": "function" | "custom", "name": str()} if isinstance(choice, dict):
                choice = flat_name(choice)
            case {
                "type": "allowed_tools",
                "mode": "auto" | "required" as mode,
                "tools": list(some),
            }:
                names = {flat_name(each) for each in some if isinstance(each, dict)}
                tools, choice = {name: x for name, x in tools.items() if name in names}, mode
            case "required" if self.tools and not tools:
                raise unsupported("A required tool", self.tools[0])
            case dict():
                raise unsupported("A tool_choice", choice)
        with_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return super().options(abilities) | {
            "max_tokens": self.max_output_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if with_logprobs else None,
            "tools": [tool.definition for tool in tools.values()],
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }


def _is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or item.keys() == {"id"}


def _append(messages: list[Json], item: Json) -> None:
    """The items of one turn of the model's become one message."""

    def own_turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    match {"type": "message"} | item:
        case {"type": "message", "role": "assistant", "content": content}:
            turn = own_turn()
            turn["content"] = "\n".join(filter(None, [turn["content"], text_of(content, "input")]))
        case {"type": "message", "role": "user" | "system" | "developer" as role, "content": parts}:
            messages.append({"role": role, "content": content_of(parts, "input")})
        case {"type": "function_call", "call_id": str(id_), "name": str(), "arguments": str(a)}:
            own_turn().setdefault("tool_calls", []).append(tool_call(id_, flat_name(item), a))
        case {"type": "custom_tool_call", "call_id": str(id_), "name": str(), "input": str(text)}:
            call = tool_call(id_, flat_name(item), json.dumps({INPUT: text}, ensure_ascii=False))
            own_turn().setdefault("tool_calls", []).append(call)
        case {
            "type": "function_call_output" | "custom_tool_call_output",
            "call_id": str(id_),
            "output": output,
        }:
            content = content_of(output, "a function's output")
            messages.append({"role": "tool", "tool_call_id": id_, "content": content})
        case {"type": "reasoning"} | {"type": "additional_tools", "tools": list()}:
            pass  # a model is not shown its earlier thoughts, and is shown all tools at the start
        case other:
            raise unsupported("An input item", other)
