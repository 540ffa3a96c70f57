"""A model for pydantic-ai, in the same process: `Agent(TypedraftModel(llm), output_type=...)`."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from pydantic_ai import RunContext, messages
from pydantic_ai.models import (
    Model,
    ModelRequestParameters,
    StreamedResponse,
    sendable_request_parts,
)
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.settings import ModelSettings, ToolOrOutput
from pydantic_ai.usage import RequestUsage

from typedraft import LLM, ConfigError, Partial, Result, Tool

__all__ = ["TypedraftModel"]

_SAME_SETTINGS = (
    *("max_tokens", "temperature", "top_p", "top_k", "seed", "parallel_tool_calls"),
    *("presence_penalty", "frequency_penalty"),
)
_FINISH_REASONS: dict[str, messages.FinishReason] = {
    "stop": "stop",
    "tool_calls": "tool_call",
    "length": "length",
    "closed": "length",
}


class TypedraftModel(Model):
    """Tool calls and typed outputs are written under typedraft's masks, so they are always valid.

    `options` are those of `LLM.complete`, and go with every request.
    """

    def __init__(self, llm: LLM, *, settings: ModelSettings | None = None, **options: Any) -> None:
        profile = ModelProfile(
            supports_json_schema_output=True, default_structured_output_mode="native"
        )
        super().__init__(settings=settings, profile=profile)
        self._llm, self._options = llm, options

    @property
    def model_name(self) -> str:
        return self._llm.name

    @property
    def system(self) -> str:
        return "typedraft"

    async def request(
        self,
        history: list[messages.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> messages.ModelResponse:
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        options = self._options | _options_of(settings or {}, parameters)
        result = await self._llm.acomplete(self._chat(history, parameters), **options)
        if result.error:
            raise result.error
        parts: list[messages.ModelResponsePart] = []
        if result.reasoning:
            parts.append(messages.ThinkingPart(result.reasoning))
        if text := result.message["content"]:
            parts.append(messages.TextPart(text))
        return messages.ModelResponse(
            [*parts, *_calls_of(result)],
            usage=_usage_of(result),
            model_name=self.model_name,
            provider_name=self.system,
            finish_reason=_FINISH_REASONS[result.finish_reason],
        )

    @asynccontextmanager
    async def request_stream(
        self,
        history: list[messages.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        options = self._options | _options_of(settings or {}, parameters)
        pieces = self._llm.astream(self._chat(history, parameters), **options)
        async with aclosing(pieces):
            yield _Stream(parameters, _pieces=pieces, _name=self.model_name)

    def _chat(
        self, history: list[messages.ModelMessage], parameters: ModelRequestParameters
    ) -> list[dict[str, Any]]:
        chat = [turn for message in history for turn in _turns_of(message)]
        system = [part.content for part in self._get_instruction_parts(history, parameters) or ()]
        opening = []
        while chat and chat[0]["role"] == "system":
            opening.append(chat.pop(0)["content"])
        text = "\n\n".join([*opening, *system])
        return [{"role": "system", "content": text}, *chat] if text else chat


@dataclass(kw_only=True)
class _Stream(StreamedResponse):
    _pieces: AsyncIterator[Partial[Any]]
    _name: str
    _started: datetime = field(default_factory=lambda: datetime.now(UTC))

    async def _get_event_iterator(self) -> AsyncIterator[messages.ModelResponseStreamEvent]:
        parts, thought = self._parts_manager, ""
        async for piece in self._pieces:
            if self.cancelled:
                return
            events: list[messages.ModelResponseStreamEvent] = []
            if more := (piece.reasoning or "")[len(thought) :]:
                thought += more
                events += parts.handle_thinking_delta(vendor_part_id="thought", content=more)
            if piece.answer_delta:
                events += parts.handle_text_delta(vendor_part_id="text", content=piece.answer_delta)
            if (result := piece.result) and not result.error:
                self._usage = _usage_of(result)
                self.finish_reason = _FINISH_REASONS[result.finish_reason]
                for call in _calls_of(result):
                    events.append(parts.handle_part(vendor_part_id=call.tool_call_id, part=call))
            for event in events:
                yield event

    async def close_stream(self) -> None:
        """The next piece ends the loop, and leaving `request_stream` ends the request."""

    @property
    def model_name(self) -> str:
        return self._name

    @property
    def provider_name(self) -> str:
        return "typedraft"

    @property
    def provider_url(self) -> None:
        return None

    @property
    def timestamp(self) -> datetime:
        return self._started


def _options_of(settings: ModelSettings, parameters: ModelRequestParameters) -> dict[str, Any]:
    options: dict[str, Any] = {k: v for k, v in settings.items() if k in _SAME_SETTINGS}
    if "stop_sequences" in settings:
        options["stop"] = settings["stop_sequences"]
    if "logit_bias" in settings:
        options["logit_bias"] = {int(token): x for token, x in settings["logit_bias"].items()}
    if isinstance(timeout := settings.get("timeout"), int | float):
        options["timeout"] = timeout
    if output := parameters.output_object:
        options["schema"] = output.json_schema
    if not (tools := parameters.declared_tool_defs.values()):
        return options
    outputs, allowed = [tool.name for tool in parameters.output_tools], None
    must_call = not parameters.allow_text_output
    match settings.get("tool_choice"):
        case "none" | []:
            allowed = outputs
        case "required":
            must_call = True
        case list(names):
            allowed, must_call = names, True
        case ToolOrOutput(function_tools=names):
            allowed = [*names, *outputs]
    return options | {
        "tools": [
            Tool.from_schema(tool.name, tool.description or "", tool.parameters_json_schema)
            for tool in tools
        ],
        "allowed_tools": allowed,
        "tool_choice": "required" if must_call else "auto",
    }


def _turns_of(message: messages.ModelMessage) -> Iterator[dict[str, Any]]:
    if isinstance(message, messages.ModelResponse):
        calls = [
            {
                "id": call.tool_call_id,
                "function": {"name": call.tool_name, "arguments": call.args_as_json_str()},
            }
            for call in message.tool_calls
        ]
        turn = {"role": "assistant", "content": message.text or ""}
        yield turn | {"tool_calls": calls} if calls else turn
        return
    attached = []
    for part in sendable_request_parts(message.parts):
        if isinstance(part, messages.SystemPromptPart):
            yield {"role": "system", "content": part.content}
        elif isinstance(part, messages.UserPromptPart):
            items = [part.content] if isinstance(part.content, str) else part.content
            yield {"role": "user", "content": [each for x in items for each in _content_of(x)]}
        elif isinstance(part, messages.ToolReturnPart):
            text, files = part.model_response_str_and_user_content()
            attached += [each for file in files for each in _content_of(file)]
            yield {"role": "tool", "tool_call_id": part.tool_call_id, "content": text}
        else:
            raise ConfigError(f"TypedraftModel cannot read a {type(part).__name__}.")
    if attached:
        yield {"role": "user", "content": attached}


def _content_of(item: messages.UserContent) -> list[dict[str, Any]]:
    if isinstance(item, str | messages.TextContent | messages.StructuredContent):
        return [{"type": "text", "text": item if isinstance(item, str) else item.content}]
    if isinstance(item, messages.BinaryContent) and item.is_image:
        return [{"type": "image", "image": item.data}]
    if isinstance(item, messages.CachePoint):  # every prefix is cached
        return []
    raise ConfigError(f"TypedraftModel takes text and a picture's bytes, not {item!r:.100}.")


def _calls_of(result: Result[Any]) -> list[messages.ToolCallPart]:
    return [messages.ToolCallPart(x.name, x.arguments, x.id) for x in result.tool_calls]


def _usage_of(result: Result[Any]) -> RequestUsage:
    usage = result.usage
    return RequestUsage(
        input_tokens=usage.prompt_tokens,
        cache_read_tokens=usage.cached_tokens,
        output_tokens=usage.output_tokens,
    )
