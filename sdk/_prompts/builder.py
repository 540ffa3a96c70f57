"""From a prompt to its tokens. What all prompts of a call share comes first, where it is cached."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from typedraft._prompts.describe import Description, describe
from typedraft._prompts.examples import example_messages
from typedraft._prompts.messages import Message, TokenIds, as_messages, message_of
from typedraft._prompts.tools import demand_answer, describe_tools, for_template
from typedraft._schemas.compiled import CompiledSchema
from typedraft._tools.function import ToolFunction
from typedraft.decoding.checks import check_int
from typedraft.decoding.errors import ConfigError
from typedraft.decoding.options import check_choices, option
from typedraft.engine.handle import Engine
from typedraft.grammars.tool_formats import FALLBACK


@dataclass(frozen=True)
class PromptOptions:
    system: str | None = option(None, "Instructions for the model.")
    examples: Sequence[tuple[str, Any]] = option(
        (), "`(text, value)` pairs. They are cached, feed the drafts, and raise accuracy."
    )
    describe_schema: bool = option(True, "Adds the schema to the system message.")
    raw: bool = option(False, "Skips the chat template, and lets the text spell control tokens.")
    reasoning_tokens: int | None = option(
        None, "A budget for free text in `<think>` tags before the value."
    )
    chat_template_kwargs: Mapping[str, Any] | None = option(None, "Variables for the template.")

    def __post_init__(self) -> None:
        check_choices(self)
        if not isinstance(self.system, str | None):
            raise ConfigError(f"system must be a string, not {self.system!r}.")
        check_int("reasoning_tokens", self.reasoning_tokens, 1, optional=True)
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise ConfigError("chat_template_kwargs must be a dict.")


class PromptBuilder:
    def __init__(
        self,
        engine: Engine,
        options: PromptOptions,
        answer: CompiledSchema | None,
        tools: Sequence[ToolFunction],
    ) -> None:
        self._engine, self._options = engine, options
        self._template_options = dict(options.chat_template_kwargs or {})
        description = Description("")
        if answer and options.describe_schema:
            description = describe(answer.spec)
        self._instruction = description.instruction
        self.lead = "" if options.reasoning_tokens else description.lead
        """Text that opens the model's turn, before the value."""
        self._final_instruction: str | None = None
        if tools and engine.tokenizer.tool_format == FALLBACK:
            # A small model that is shown the answer's schema skips the tools and makes it up.
            self._final_instruction, self._instruction = self._instruction, describe_tools(tools)
        elif tools:
            self._template_options["tools"] = [tool.definition for tool in tools]
            if self._instruction:
                self._instruction = f"When you need no more calls: {self._instruction}"
        self._examples = example_messages(options.examples or (), answer, self.lead)

    def encode(self, prompt: object, correction: Sequence[Message], *, may_call: bool) -> list[int]:
        """`correction` has the turns that ask again after a failed attempt."""
        engine = self._engine
        if self._options.raw:
            tokens = self._encode_raw(prompt)
        else:
            messages = [*self._messages(prompt, may_call), *correction]
            limit = engine.info.max_model_len
            tokens = engine.tokenizer.encode_chat(messages, limit, self._template_options)
            if not may_call:
                tokens += engine.tokenizer.vocabulary.encode(self.lead.encode())
        if not tokens:
            raise ConfigError("The prompt is empty. With raw=True it needs at least one token.")
        engine.check_prompt(len(tokens))
        engine.check_ids("The prompt", tokens)  # a tokenizer may know more than the model
        return tokens

    def _encode_raw(self, prompt: object) -> list[int]:
        if isinstance(prompt, TokenIds):
            return list(prompt)
        if not isinstance(prompt, str):
            raise ConfigError(f"With raw=True a prompt is a string, not {prompt!r:.100}.")
        return self._engine.tokenizer.encode_raw(prompt, self._engine.info.max_model_len)

    def _messages(self, prompt: object, may_call: bool) -> list[Message]:
        messages = as_messages(prompt)
        question = next((m["content"] for m in reversed(messages) if m["role"] == "user"), "")
        if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            messages = for_template(messages, self._engine.tokenizer)
        if self._final_instruction is not None and not may_call:
            messages.append(demand_answer(question, self._final_instruction))
        if not (self._options.system or self._instruction or self._examples):
            return messages
        own = messages.pop(0)["content"] if messages[0]["role"] == "system" else None
        system = "\n\n".join(filter(None, (self._options.system, own, self._instruction)))
        return [*([message_of("system", system)] if system else []), *self._examples, *messages]
