"""The request of Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool

from typedraft.decoding.errors import ConfigError
from typedraft.engine.chat.abilities import ChatAbilities
from typedraft.server.errors import NoThreadsError
from typedraft.server.protocols.body import (
    Body,
    Conversation,
    Effort,
    Json,
    is_hosted,
    log_left_out,
    tool_call,
    unsupported,
)
from typedraft.server.protocols.messages_blocks import (
    HOSTED,
    blocks_content,
    system_text,
    tools_on_offer,
)


class OutputConfig(Body):
    effort: Effort = "medium"
    format: Json | None = None


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]
    output_config: OutputConfig | None = None
    """Its effort holds from here on."""


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: StrictBool = False


class Thinking(Body):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Annotated[int, Field(ge=1)] | None = None
    display: str = "summarized"


class ContextManagement(Body):
    edits: list[Json] = Field(default_factory=list)
    """Those that clear thoughts or old results only save room, and are let pass."""


class CountRequest(Conversation):
    messages: Annotated[list[Message], Field(min_length=1)]
    system: str | list[Json] = ""
    tools: list[Json] = Field(default_factory=list)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    beta_format: Json | None = Field(None, alias="output_format")
    """Where clients sent the format before `output_config`."""
    stop_sequences: Annotated[list[str], Field(max_length=64)] | None = None
    context_management: ContextManagement | list[Json] = Field(default_factory=ContextManagement)
    n: Literal[1] = 1

    def prompts(self) -> list[Any]:
        if self.messages[-1].role == "assistant":
            raise ConfigError("messages: prefill is not supported. End with a user's message.")
        system = system_text(self.system)
        messages = [{"role": "system", "content": system}] if system else []
        return [messages + [each for message in self.messages for each in _as_chat(message)]]

    def effort(self) -> str | None:
        if self.thinking is None:
            return None
        configs = [self.output_config, *filter(None, (x.output_config for x in self.messages))]
        return "none" if self.thinking.type == "disabled" else configs[-1].effort

    def output_format(self) -> Json | None:
        match self.output_config.format or self.beta_format:
            case None:
                return self.response_format
            case {"type": "json_schema", "schema": dict()} as form:
                return {"type": "json_schema", "json_schema": form}
        raise ConfigError("output_config.format must be of the type json_schema, with a schema.")

    def options(self, abilities: ChatAbilities) -> dict[str, Any]:
        managed = self.context_management
        for edit in managed if isinstance(managed, list) else managed.edits:
            if not str(edit.get("type")).startswith("clear_"):
                raise unsupported("context_management: an edit", edit)
        log_left_out(self.tools, HOSTED)
        blocks = (
            x for each in self.messages if isinstance(each.content, list) for x in each.content
        )
        choice, tools = self.tool_choice, tools_on_offer(self.tools, blocks)
        for hosted in (tool for tool in self.tools if is_hosted(tool, HOSTED)):
            if hosted.get("name") == choice.name or (choice.type == "any" and not tools):
                raise unsupported("A required tool", hosted)
        names = {"auto": "auto", "none": "none", "any": "required", "tool": choice.name}
        options = super().options(abilities) | {
            "stop": self.stop_sequences or self.stop,
            "tools": tools,
            "tool_choice": names[choice.type],
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }
        if self.thinking and self.thinking.type == "enabled":
            budget = options["reasoning_tokens"] = self.thinking.budget_tokens
            if budget is None or (self.max_tokens is not None and budget >= self.max_tokens):
                raise ConfigError("thinking needs budget_tokens, which must be below max_tokens.")
        return options


class MessagesRequest(CountRequest):
    max_tokens: Annotated[int, Field(ge=0)]
    """0 only puts the prompt into the cache."""
    thread: Json | None = None

    def options(self, abilities: ChatAbilities) -> dict[str, Any]:
        if self.thread:
            raise NoThreadsError("thread: this server keeps none. Send the whole conversation.")
        return super().options(abilities) | {"max_tokens": max(self.max_tokens, 1)}


def _as_chat(message: Message) -> Iterator[Json]:
    """Each tool result becomes a message of its own."""
    if isinstance(message.content, str):
        yield {"role": message.role, "content": message.content}
        return
    parts, calls = [], []
    for block in message.content:
        match message.role, block:
            case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
                content = blocks_content(block.get("content") or "", "a tool_result")
                if block.get("is_error"):
                    note = {"type": "text", "text": "Error: "}
                    content = f"Error: {content}" if isinstance(content, str) else [note, *content]
                yield {"role": "tool", "tool_call_id": call_id, "content": content}
            case "assistant", {
                "type": "tool_use",
                "id": str(id_),
                "name": str(name),
                "input": given,
            }:
                calls.append(tool_call(id_, name, json.dumps(given, ensure_ascii=False)))
            case "assistant", {"type": "thinking" | "redacted_thinking"}:
                pass  # a model is not shown its earlier thoughts
            case _, {"type": "tool_addition" | "tool_removal"}:
                pass  # see `tools_on_offer`
            case _:
                parts.append(block)
    if parts or calls or message.role == "assistant":
        chat = {"role": message.role, "content": blocks_content(parts, "messages")}
        yield chat | {"tool_calls": calls} if calls else chat
