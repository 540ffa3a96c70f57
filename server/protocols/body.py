"""What the requests of all protocols share, with vLLM's extras, and what it means to the SDK.

An unknown field is refused, since it might be a constraint that would go unhonoured.
"""

import json
import logging
from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, model_validator

from typedraft.decoding.errors import ConfigError, SchemaError
from typedraft.decoding.params import SamplingParams
from typedraft.engine.chat.abilities import ChatAbilities
from typedraft.grammars.specs import Choice, Grammar, Regex, StructuralTags, Tag
from typedraft.server.errors import request_id

MAX_CHOICES = 128
WITHOUT_EFFECT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id"),
    *("prompt_cache_key", "prompt_cache_retention", "guided_decoding_backend"),
    *("prompt_cache_options", "cache_control", "cache_prompt", "inference_geo", "speed"),
    *("verbosity", "skip_special_tokens", "spaces_between_special_tokens"),
    "client_metadata",
}
NEUTRAL_VALUES = {
    **dict.fromkeys(("echo", "background", "use_beam_search", "continue_final_message"), False),
    **dict.fromkeys(("include_stop_str_in_output", "return_token_ids"), False),
    **dict.fromkeys(("add_generation_prompt", "include_reasoning"), True),
    "best_of": 1,
    "length_penalty": 1,
    "bad_words": [],
    "context_management": [],
}
"""Fields that we lack, each with the value at which it asks for nothing."""
THINKING_TOKENS = {
    "none": 0,
    "minimal": 0,
    "low": 512,
    "medium": 2048,
    "high": 8192,
    "xhigh": 16384,
    "max": 32768,
}

Json: TypeAlias = dict[str, Any]
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_log = logging.getLogger(__name__)


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if cls._matters(name, value)}

    @classmethod
    def _matters(cls, name: str, value: Any) -> bool:
        asks_nothing = name in WITHOUT_EFFECT or value == NEUTRAL_VALUES.get(name)
        return value is not None and (name in cls.model_fields or not asks_nothing)


class StructuredOutputs(Body):
    json_: Any = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: Any = None

    def constraints(self) -> list[Any]:
        given = [
            (self.json_, json_schema),
            (self.json_object or None, lambda _: {"type": "object"}),
            (self.regex, Regex),
            (self.choice, Choice),
            (self.grammar, Grammar),
            (self.structural_tag, _tags),
        ]
        return [read(value) for value, read in given if value is not None]


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class Common(Body):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    n: Annotated[int, Field(le=MAX_CHOICES)] = 1
    stop: str | Annotated[list[str], Field(max_length=64)] | None = None
    stop_token_ids: list[int] | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    logit_bias: dict[int, float] | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    priority: int = 0
    cache_salt: str | None = None
    speculate: bool = True
    locale: str | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def options(self, abilities: ChatAbilities) -> dict[str, Any]:
        shared = {field.name for field in fields(SamplingParams)} & Common.model_fields.keys()
        # A stream cannot be retried, and a request gives the same answer streamed or not.
        options = {name: getattr(self, name) for name in shared} | {"retries": 0}
        options |= {"locale": self.locale} if self.locale else {}
        return options | ({"top_p": 1.0, "top_k": 1} if self.top_p == 0 else {})

    def output_format(self) -> Json | None:
        """As a chat request's `response_format`."""
        return self.response_format

    def constraint(self) -> Any:
        kinds = ("json", "regex", "choice", "grammar")
        guided = {kind: getattr(self, f"guided_{kind}") for kind in kinds}
        found = StructuredOutputs.model_validate(guided).constraints()
        found += self.structured_outputs.constraints()
        match self.output_format():
            case None | {"type": "text"}:
                pass
            case {"type": "json_object"} as form:
                found.append(json_schema(form.get("schema") or {"type": "object"}))
            case {"type": "json_schema", "json_schema": {"schema": schema}}:
                found.append(json_schema(schema))
            case {"type": "structural_tag"} as form:
                found.append(_tags(form))
            case _:
                raise ConfigError(
                    "response_format must be of the type text, json_object, structural_tag, or "
                    'json_schema with "json_schema": {"schema": ...}.'
                )
        if len(found) > 1:
            raise ConfigError("The request has more than one constraint on its output. Give one.")
        return found[0] if found else None


class Conversation(Common):
    """A request with messages, in any protocol."""

    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_tokens: int | None = None

    def effort(self) -> str | None:
        """How hard to think, where the request says so in words."""
        return None

    def options(self, abilities: ChatAbilities) -> dict[str, Any]:
        """An effort means nothing to a model that was not trained to think."""
        variables, budget = dict(self.chat_template_kwargs or {}), self.reasoning_tokens
        switch, effort = abilities.thinking_switch, self.effort()
        if effort and abilities.has_channels:  # gpt-oss was trained on the words themselves
            is_known = effort in ("none", "minimal", "low", "medium")
            variables.setdefault("reasoning_effort", effort if is_known else "high")
        elif effort and not budget and (switch or abilities.thinks_by_default):
            if switch and not THINKING_TOKENS[effort]:
                variables.setdefault(switch, False)
            elif variables.get(switch or "", True):
                budget = max(THINKING_TOKENS[effort], 1)
        thinking = {"chat_template_kwargs": variables or None, "reasoning_tokens": budget}
        return super().options(abilities) | thinking


def is_hosted(tool: Any, kinds: tuple[str, ...]) -> bool:
    """Whether the vendor's own servers would run it."""
    return isinstance(tool, dict) and str(tool.get("type")).startswith(kinds)


def log_left_out(tools: Sequence[Any], kinds: tuple[str, ...]) -> None:
    if hosted := [tool["type"] for tool in tools if is_hosted(tool, kinds)]:
        _log.info("%s offers hosted tools, which are left out: %.200a", request_id.get(), hosted)


def function_tool(name: Any, description: Any, parameters: Any) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def text_of(content: Any, where: str) -> str:
    """Of a string, or of a list of text parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ConfigError(f"{where} must be text, or a list of text parts.")
    texts = []
    for part in content:
        match part:
            case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case _:
                raise unsupported(f"In {where}, a part", part)
    return "\n".join(texts)


def content_of(content: Any, where: str) -> str | list[Json]:
    """As `text_of`, but where there are pictures, the parts stay parts."""
    kinds = ("image", "input_image")
    parts = content if isinstance(content, list) else ()
    pictures = [isinstance(part, dict) and part.get("type") in kinds for part in parts]
    if not any(pictures):
        return text_of(content, where)
    return [
        part if is_picture else {"type": "text", "text": text_of([part], where)}
        for part, is_picture in zip(parts, pictures, strict=True)
    ]


def unsupported(what: str, given: Any) -> ConfigError:
    kind = given.get("type") if isinstance(given, dict) else type(given).__name__
    return ConfigError(f"{what} of the type {kind!r:.60} is not supported, or lacks a field.")


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise SchemaError(f"The constraint is not valid JSON: {error}.") from None


def json_schema(value: Any) -> Any:
    """Never a string, which the SDK would take for the path of a file."""
    if not isinstance(schema := _parsed(value), dict | bool):
        raise SchemaError(f"A JSON Schema is an object, not {value!r:.100}.")
    return schema


def _tags(value: Any) -> StructuralTags:
    try:
        form = _parsed(value)
        tags = [Tag(s["begin"], json_schema(s["schema"]), s["end"]) for s in form["structures"]]
        return StructuralTags(tags, form.get("triggers", ()))
    except (LookupError, TypeError):
        raise SchemaError(
            'A structural tag needs "structures", each with "begin", "schema" and "end".'
        ) from None
