"""The requests of OpenAI's chat completions, and of its plain completions."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, StrictBool, StrictInt

from typedraft._interface.calls import TokenIds
from typedraft.decoding.errors import ConfigError
from typedraft.engine.chat.abilities import ChatAbilities
from typedraft.server.protocols.body import MAX_CHOICES, Common, Conversation, Effort

Alternatives: TypeAlias = Annotated[int, Field(ge=0, le=20)]


class Scorable(Common):
    """A request that may ask about its own prompt."""

    prompt_logprobs: Alternatives | None = None
    echo: StrictBool = False

    def prompt_top(self) -> int | None:
        """How many alternatives each of the prompt's tokens needs. None if it needs no score."""
        if self.stream and self.prompt_logprobs is not None:
            raise ConfigError("prompt_logprobs cannot be streamed.")
        return self.prompt_logprobs

    def asks_for_no_output(self) -> bool:
        return False


class ChatRequest(Scorable, Conversation):
    echo: Literal[False] = False
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: StrictBool = False
    top_logprobs: Alternatives = 0
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: StrictBool = True
    prediction: dict[str, Any] | None = None
    reasoning_effort: Effort | None = None
    modalities: list[Literal["text"]] | None = None

    def prompts(self) -> list[Any]:
        return [self.messages]

    def effort(self) -> str | None:
        return self.reasoning_effort

    def options(self, abilities: ChatAbilities) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ConfigError("top_logprobs needs logprobs to be true.")
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        return super().options(abilities) | {
            "max_tokens": limit,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "prediction": _predicted(self.prediction) if self.prediction else None,
        }


class CompletionRequest(Scorable):
    prompt: str | list[str] | list[StrictInt] | list[list[StrictInt]]
    max_tokens: int | None = 16
    logprobs: Alternatives | None = None
    best_of: Literal[1] = 1

    def prompt_top(self) -> int | None:
        asked = (super().prompt_top(), self.logprobs if self.echo else None)
        return max((top for top in asked if top is not None), default=None)

    def asks_for_no_output(self) -> bool:
        return self.max_tokens == 0 and (self.echo or self.prompt_logprobs is not None)

    def prompts(self) -> list[Any]:
        prompt: Any = self.prompt
        each = (
            [prompt] if isinstance(prompt, str) or not prompt or type(prompt[0]) is int else prompt
        )
        if len(each) * self.n > MAX_CHOICES:
            raise ConfigError(f"Prompts times n must be at most {MAX_CHOICES}.")
        return [one if isinstance(one, str) else TokenIds(one) for one in each]

    def options(self, abilities: ChatAbilities) -> dict[str, Any]:
        options = super().options(abilities) | {"logprobs": self.logprobs, "raw": True}
        return options | ({"max_tokens": None} if self.asks_for_no_output() else {})


def _predicted(prediction: dict[str, Any]) -> str:
    match prediction.get("content"):
        case str(text):
            return text
        case list(parts) if all(isinstance(part, dict) for part in parts):
            return "".join(str(part.get("text", "")) for part in parts)
    raise ConfigError('prediction needs "content": text, or a list of text parts.')
