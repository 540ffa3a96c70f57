"""OpenAI's requests, with vLLM's extras, and what they mean to the SDK.

An unknown field is refused, since it might be a constraint that would go unhonoured.
"""

import json
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, model_validator

from typedraft._prompts.messages import TokenIds
from typedraft.decoding.errors import ConfigError, SchemaError
from typedraft.decoding.params import SamplingParams
from typedraft.grammars.specs import Choice, Grammar, Regex, StructuralTags, Tag

MAX_CHOICES = 128
WITHOUT_EFFECT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id"),
    *("prompt_cache_key", "prompt_cache_retention", "guided_decoding_backend"),
}


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {k: v for k, v in body.items() if v is not None and k not in WITHOUT_EFFECT}


class StructuredOutputs(_Body):
    json_: Any = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: Any = None

    def constraints(self) -> list[Any]:
        given = [
            (self.json_, _json_schema),
            (self.json_object or None, lambda _: {"type": "object"}),
            (self.regex, Regex),
            (self.choice, Choice),
            (self.grammar, Grammar),
            (self.structural_tag, _tags),
        ]
        return [read(value) for value, read in given if value is not None]


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class Common(_Body):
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
    response_format: dict[str, Any] | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    def options(self) -> dict[str, Any]:
        shared = {field.name for field in fields(SamplingParams)} & Common.model_fields.keys()
        # A stream cannot be retried, and a request gives the same answer streamed or not.
        return {name: getattr(self, name) for name in shared} | {"retries": 0}

    def constraint(self) -> Any:
        kinds = ("json", "regex", "choice", "grammar")
        guided = {kind: getattr(self, f"guided_{kind}") for kind in kinds}
        found = StructuredOutputs.model_validate(guided).constraints()
        found += self.structured_outputs.constraints()
        match self.response_format:
            case None | {"type": "text"}:
                pass
            case {"type": "json_object"} as form:
                found.append(_json_schema(form.get("schema") or {"type": "object"}))
            case {"type": "json_schema", "json_schema": {"schema": schema}}:
                found.append(_json_schema(schema))
            case {"type": "structural_tag"}:
                found.append(_tags(self.response_format))
            case _:
                raise ConfigError(
                    "response_format must be of the type text, json_object, structural_tag, or "
                    'json_schema with "json_schema": {"schema": ...}.'
                )
        if len(found) > 1:
            raise ConfigError("The request has more than one constraint on its output. Give one.")
        return found[0] if found else None


class ChatRequest(Common):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: StrictBool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: StrictBool = True
    prediction: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_tokens: int | None = None
    modalities: list[Literal["text"]] | None = None

    def prompts(self) -> list[Any]:
        return [self.messages]

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ConfigError("top_logprobs needs logprobs to be true.")
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        return super().options() | {
            "max_tokens": limit,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "prediction": _predicted(self.prediction) if self.prediction else None,
            "chat_template_kwargs": self.chat_template_kwargs,
            "reasoning_tokens": self.reasoning_tokens,
        }


class CompletionRequest(Common):
    prompt: str | list[str] | list[StrictInt] | list[list[StrictInt]]
    max_tokens: int | None = 16
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    def prompts(self) -> list[Any]:
        prompt: Any = self.prompt
        each = (
            [prompt] if isinstance(prompt, str) or not prompt or type(prompt[0]) is int else prompt
        )
        if len(each) * self.n > MAX_CHOICES:
            raise ConfigError(f"Prompts times n must be at most {MAX_CHOICES}.")
        return [one if isinstance(one, str) else TokenIds(one) for one in each]

    def options(self) -> dict[str, Any]:
        return super().options() | {"logprobs": self.logprobs, "raw": True}


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise SchemaError(f"The constraint is not valid JSON: {error}.") from None


def _json_schema(value: Any) -> Any:
    """Never a string, which the SDK would take for the path of a file."""
    if not isinstance(schema := _parsed(value), dict | bool):
        raise SchemaError(f"A JSON Schema is an object, not {value!r:.100}.")
    return schema


def _tags(value: Any) -> StructuralTags:
    try:
        form = _parsed(value)
        tags = [Tag(s["begin"], _json_schema(s["schema"]), s["end"]) for s in form["structures"]]
        return StructuralTags(tags, form.get("triggers", ()))
    except (LookupError, TypeError):
        raise SchemaError(
            'A structural tag needs "structures", each with "begin", "schema" and "end".'
        ) from None


def _predicted(prediction: dict[str, Any]) -> str:
    match prediction.get("content"):
        case str(text):
            return text
        case list(parts) if all(isinstance(part, dict) for part in parts):
            return "".join(str(part.get("text", "")) for part in parts)
    raise ConfigError('prediction needs "content": text, or a list of text parts.')
