"""The keywords of a request, and the types of its arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeAlias, TypedDict

from typedraft._tools.tool import Tool, ToolLike, read_tools
from typedraft.decoding.checks import check_choice, check_int, check_names
from typedraft.decoding.errors import ConfigError
from typedraft.decoding.params import SamplingParams

Message: TypeAlias = Mapping[str, Any]
Prompt: TypeAlias = str | Sequence[Message]

DEFAULT_CALLS, MAX_CALLS = 8, 64
"""In one turn."""


class Options(TypedDict, total=False):
    system: str | None
    examples: Sequence[tuple[str, Any]]
    describe_schema: bool
    raw: bool
    layout: Literal["line", "indented", "free"] | None
    reasoning_tokens: int | None
    chat_template_kwargs: Mapping[str, Any] | None
    progress: bool
    tools: Sequence[ToolLike] | None
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool | int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int | None
    n: int
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    max_tokens: int | None
    min_tokens: int
    ignore_eos: bool
    logprobs: int | None
    logit_bias: Mapping[int, float] | None
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    priority: int
    timeout: float | None
    retries: int
    on_limit: Literal["raise", "close"]
    cache_salt: str | None
    prediction: str | None


@dataclass(frozen=True)
class Settings:
    """`Options`, checked and with their defaults."""

    params: SamplingParams
    system: str | None = None
    examples: Sequence[tuple[str, Any]] = ()
    describe_schema: bool = True
    raw: bool = False
    layout: Literal["line", "indented", "free"] | None = None
    reasoning_tokens: int | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    progress: bool = True
    tools: Mapping[str, Tool] = field(default_factory=dict)
    tool_choice: str = "auto"
    parallel_tool_calls: bool | int = True

    def __post_init__(self) -> None:
        if not isinstance(self.system, str | None):
            raise ConfigError(f"system must be a string, not {self.system!r}.")
        for name in ("describe_schema", "raw", "progress"):
            check_choice(name, getattr(self, name), [True, False])
        check_int("reasoning_tokens", self.reasoning_tokens, 1, optional=True)
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise ConfigError("chat_template_kwargs must be a dict.")
        if self.raw and (self.system or self.examples or self.chat_template_kwargs or self.tools):
            raise ConfigError(
                "raw=True skips the chat template, so it takes no system, examples or tools."
            )
        required = ["required"] if self.tools else []
        check_choice("tool_choice", self.tool_choice, ["auto", "none", *required, *self.tools])
        if not isinstance(self.parallel_tool_calls, bool):
            check_int("parallel_tool_calls", self.parallel_tool_calls, 1)

    @property
    def callable_tools(self) -> list[Tool]:
        if self.tool_choice in ("auto", "required"):
            return [*self.tools.values()]
        return [] if self.tool_choice == "none" else [self.tools[self.tool_choice]]

    @property
    def max_calls(self) -> int:
        if self.parallel_tool_calls is True:
            return DEFAULT_CALLS if self.tool_choice in ("auto", "required") else 1
        return max(self.parallel_tool_calls, 1)


def read_options(params: SamplingParams | None, options: Mapping[str, Any]) -> Settings:
    """Keywords override the fields of `params`."""
    if not isinstance(params, SamplingParams | None):
        raise ConfigError(
            f"The second argument must be a SamplingParams, not {params!r}. "
            "A schema goes in by keyword: schema=..."
        )
    check_names("option", options, Options.__annotations__)
    sampling = {field.name for field in fields(SamplingParams)}
    others = {name: value for name, value in options.items() if name not in sampling}
    others["tools"] = read_tools(others.get("tools") or ())
    match others.get("tool_choice"):
        case {"function": {"name": name}}:
            others["tool_choice"] = name
    return Settings(
        replace(params or SamplingParams(), **{k: v for k, v in options.items() if k in sampling}),
        **others,
    )
