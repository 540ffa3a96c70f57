"""The keywords of a request."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, replace
from typing import Any, Literal, TypedDict

from typedraft._calls.prompts.builder import PromptOptions
from typedraft._calls.prompts.pictures import Image
from typedraft._tools.tool import ToolLike, function_of, read_tools
from typedraft._tools.turn import ToolOptions
from typedraft.decoding.checks import check_names
from typedraft.decoding.errors import ConfigError
from typedraft.decoding.options import check_choices, declared, option
from typedraft.decoding.params import SamplingParams
from typedraft.grammars.schema.render import Layout
from typedraft.grammars.spellings.conventions import checked_locale


class Options(TypedDict, total=False):
    """`REQUEST_OPTIONS`, for type checkers. A test keeps the two alike."""

    system: str | None
    examples: Sequence[tuple[str, Any]]
    images: Sequence[Image] | None
    describe_schema: bool
    raw: bool
    layout: Literal["line", "indented", "free"] | None
    reasoning_tokens: int | None
    chat_template_kwargs: Mapping[str, Any] | None
    locale: str | None
    adapter: str | None
    context: Any
    on_prompt: Callable[[str], object] | None
    allow_unread: bool
    progress: bool
    tools: Sequence[ToolLike] | None
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool | int
    allowed_tools: Sequence[str] | None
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
    speculate: bool


@dataclass(frozen=True)
class Settings:
    """A call's options, checked and with their defaults."""

    params: SamplingParams
    prompting: PromptOptions
    calling: ToolOptions
    layout: Layout | None = option(
        None, 'Of JSON: "line" (the default), "indented", or "free" with up to 24 blanks in a row.'
    )
    locale: str | None = option(
        None, 'Of the text, such as "de_DE". It settles spellings such as 03.04.2026 and 1.234.'
    )
    adapter: str | None = option(None, "The name of one of the `LLM`'s `adapters`.")
    context: Any = option(None, "For pydantic's validators, and an agent's tools and hooks.")
    on_prompt: Callable[[str], object] | None = option(
        None, "Is called with each attempt's prompt, just as the model reads it."
    )
    allow_unread: bool = option(
        False, "Lets `extract` go on with a document that has parts which could not be read."
    )
    progress: bool = option(True, "Shows a progress bar for a batch.")

    def __post_init__(self) -> None:
        check_choices(self)
        if self.locale is not None:
            object.__setattr__(self, "locale", checked_locale(self.locale))
        prompting = self.prompting
        templated = prompting.system or prompting.examples or prompting.chat_template_kwargs
        if prompting.raw and (templated or prompting.images or self.calling.tools):
            raise ConfigError(
                "raw=True skips the chat template, so it takes no system, examples, images or "
                "tools."
            )

    def check_one_sample(self, verb: str) -> None:
        if self.params.n > 1:
            raise ConfigError(f"{verb} gives one sample. For n above 1, use complete(...).samples.")

    def check_one_value(self, verb: str) -> None:
        self.check_one_sample(verb)
        if self.calling.tools:
            raise ConfigError(f"{verb} returns no calls. Use complete(...).tool_calls or an Agent.")


REQUEST_OPTIONS: dict[str, Field[Any]] = {
    name: each
    for group in (PromptOptions, Settings, ToolOptions, SamplingParams)
    for name, each in declared(group).items()
}
OTHER_NAMES_FOR_SCHEMA = {
    *("response_model", "output_type", "result_type", "response_format", "text_format", "format")
}
"""Of instructor, pydantic-ai, OpenAI and Ollama."""


def read_options(params: SamplingParams | None, options: Mapping[str, Any]) -> Settings:
    """Keywords override the fields of `params`."""
    if not isinstance(params, SamplingParams | None):
        raise ConfigError(
            f"The second argument must be a SamplingParams, not {params!r}. "
            "A schema goes in by keyword: schema=..."
        )
    for name in options.keys() & OTHER_NAMES_FOR_SCHEMA:
        raise ConfigError(f"Unknown option {name!r}. The type of the answer goes in as schema=...")
    check_names("option", options, REQUEST_OPTIONS)

    def given(group: type) -> dict[str, Any]:
        return {name: options[name] for name in declared(group) if name in options}

    calling = given(ToolOptions)
    tools = read_tools(calling.get("tools") or ())
    calling["tools"] = {name: function_of(tool) for name, tool in tools.items()}
    match calling.get("tool_choice"):
        case {"function": {"name": name}}:
            calling["tool_choice"] = name
    return Settings(
        replace(params or SamplingParams(), **given(SamplingParams)),
        PromptOptions(**given(PromptOptions)),
        ToolOptions(**calling),
        **given(Settings),
    )
