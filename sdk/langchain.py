"""A chat model for LangChain, in the same process: `ChatTypedraft(llm=llm)`."""

import json
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, closing
from operator import itemgetter
from typing import Any

from langchain_core.language_models import BaseChatModel, LanguageModelInput, ModelProfile
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    convert_to_openai_messages,
)
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable, RunnableLambda, RunnableMap, RunnablePassthrough
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_json_schema, convert_to_openai_tool
from pydantic import BaseModel, Field, InstanceOf

from typedraft import LLM, ConfigError, Partial, Result

__all__ = ["ChatTypedraft"]


class ChatTypedraft(BaseChatModel):
    """Tool calls and structured outputs are written under typedraft's masks."""

    llm: InstanceOf[LLM]
    temperature: float | None = None
    max_tokens: int | None = None
    timeout: float | None = None
    stop: list[str] | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    """Any others of `LLM.complete`, which go with every request."""
    profile: ModelProfile | None = Field(
        default=ModelProfile(tool_calling=True, tool_choice=True, structured_output=True),
        exclude=True,
    )

    @property
    def model(self) -> str:
        return self.llm.name

    @property
    def _llm_type(self) -> str:
        return "typedraft"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return {"model": self.model, **self._options(None, {})}

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: Any = None,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """Calls are always strict."""
        choice = "required" if tool_choice in ("any", True) else tool_choice or "auto"
        return self.bind(tools=[*map(convert_to_openai_tool, tools)], tool_choice=choice, **kwargs)

    def with_structured_output(
        self, schema: dict[str, Any] | type, *, include_raw: bool = False, **kwargs: Any
    ) -> Runnable[LanguageModelInput, Any]:
        """Every `method` is served in one way: by masks, and then by the model's validators."""
        as_json = convert_to_json_schema(schema)
        is_model = isinstance(schema, type) and issubclass(schema, BaseModel)
        options = {key: x for key, x in kwargs.items() if key not in ("method", "strict")}
        asking = self.bind(
            schema=schema if is_model else as_json,
            ls_structured_output_format={"kwargs": {"method": "json_schema"}, "schema": as_json},
            **options,
        )

        def parse(message: AIMessage) -> Any:
            if is_model:
                return message.additional_kwargs["parsed"]
            value = json.loads(message.text)
            return schema.parse_obj(value) if hasattr(schema, "parse_obj") else value  # pydantic 1

        if not include_raw:
            return asking | RunnableLambda(parse)
        parsed = itemgetter("raw") | RunnableLambda(parse)
        return RunnableMap(raw=asking) | RunnablePassthrough.assign(
            parsed=parsed, parsing_error=lambda _: None
        )

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> ChatResult:
        return self._reply(self.llm.complete(_chat(messages), **self._options(stop, kwargs)))

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> ChatResult:
        return self._reply(await self.llm.acomplete(_chat(messages), **self._options(stop, kwargs)))

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        with closing(self.llm.stream(_chat(messages), **self._options(stop, kwargs))) as pieces:
            yield from map(self._chunk, pieces)

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        pieces = self.llm.astream(_chat(messages), **self._options(stop, kwargs))
        async with aclosing(pieces):
            async for piece in pieces:
                yield self._chunk(piece)

    def _options(self, stop: list[str] | None, given: dict[str, Any]) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("temperature", "max_tokens", "timeout")}
        own["stop"] = stop or self.stop
        options = self.options | {name: x for name, x in own.items() if x is not None} | given
        match options.pop("response_format", None):  # as LangChain's agents ask for a type
            case {"json_schema": {"schema": schema}}:
                options["schema"] = schema
            case other if other is not None:
                raise ConfigError(f"response_format needs a json_schema, not {other!r:.100}.")
        return options

    def _reply(self, result: Result[Any]) -> ChatResult:
        fields = self._closing_fields(result)
        calls = [{"name": x.name, "args": x.arguments, "id": x.id} for x in result.tool_calls]
        message = AIMessage(result.message["content"] or "", tool_calls=calls, **fields)
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _chunk(self, piece: Partial[Any]) -> ChatGenerationChunk:
        if piece.result is None:
            return ChatGenerationChunk(message=AIMessageChunk(content=piece.answer_delta))
        calls = [
            tool_call_chunk(name=x.name, args=json.dumps(x.arguments), id=x.id, index=index)
            for index, x in enumerate(piece.result.tool_calls)
        ]
        fields = self._closing_fields(piece.result)
        message = AIMessageChunk(
            content=piece.answer_delta, tool_call_chunks=calls, chunk_position="last", **fields
        )
        return ChatGenerationChunk(message=message)

    def _closing_fields(self, result: Result[Any]) -> dict[str, Any]:
        """Raises the result's error, so that a cut or invalid value is never passed on."""
        value, usage = result.value, result.usage
        extras = {"parsed": value} if isinstance(value, BaseModel) else {}
        return {
            "additional_kwargs": extras
            | ({"reasoning_content": x} if (x := result.reasoning) else {}),
            "response_metadata": {"model_name": self.model, "finish_reason": result.finish_reason},
            "usage_metadata": {
                "input_tokens": usage.prompt_tokens,
                "output_tokens": usage.output_tokens,
                "total_tokens": usage.prompt_tokens + usage.output_tokens,
                "input_token_details": {"cache_read": usage.cached_tokens},
            },
        }


def _chat(messages: list[BaseMessage]) -> Any:
    """LangChain also repeats calls and thoughts among a message's parts."""
    chat: Any = convert_to_openai_messages(messages)
    for turn in chat:
        if turn["role"] == "assistant" and isinstance(turn["content"], list):
            turn["content"] = [part for part in turn["content"] if part["type"] == "text"]
    return chat
