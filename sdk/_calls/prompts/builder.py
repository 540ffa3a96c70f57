"""From a prompt to its tokens. What all prompts of a call share comes first, where it is cached."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from typedraft._calls.prompts.describe import SchemaDescription, describe
from typedraft._calls.prompts.examples import example_messages
from typedraft._calls.prompts.messages import (
    Framed,
    Message,
    TokenIds,
    as_messages,
    is_no_source,
    last_question,
    message_of,
    with_images,
    with_results_pictures_apart,
)
from typedraft._calls.prompts.pictures import Image, bytes_of, given_images
from typedraft._calls.prompts.tools import (
    demand_answer,
    describe_tools,
    for_template,
    warn_of_unknown_format,
)
from typedraft._schemas.compiled import CompiledSchema
from typedraft._tools.function import ToolFunction
from typedraft.decoding.checks import check_int
from typedraft.decoding.errors import ConfigError
from typedraft.decoding.options import check_choices, option
from typedraft.decoding.prompt import Prompt
from typedraft.engine.handle import Engine
from typedraft.grammars.reasoning import Thinking
from typedraft.grammars.schema.render import dumps
from typedraft.grammars.spellings.found import Kind
from typedraft.grammars.spellings.prompt import spelled_kinds


@dataclass(frozen=True)
class PromptOptions:
    system: str | None = option(None, "Instructions for the model.")
    examples: Sequence[tuple[str, Any]] = option(
        (),
        "`(text, value)` pairs, which raise accuracy and feed the drafts. `generate` shows them "
        "all, and caches them. `extract` shows those that are most like each text.",
    )
    images: Sequence[Image] | None = option(
        None,
        "For a model that sees: paths, bytes or PIL images, shown before the user's last text.",
    )
    describe_schema: bool = option(True, "Adds the schema to the system message.")
    raw: bool = option(False, "Skips the chat template, and lets the text spell control tokens.")
    reasoning_tokens: int | None = option(
        None, "Lets the model think first, for up to so many tokens."
    )
    chat_template_kwargs: Mapping[str, Any] | None = option(None, "Variables for the template.")

    def __post_init__(self) -> None:
        check_choices(self)
        object.__setattr__(self, "images", [*map(bytes_of, given_images(self.images))] or None)
        if not isinstance(self.system, str | None):
            raise ConfigError(f"system must be a string, not {self.system!r}.")
        check_int("reasoning_tokens", self.reasoning_tokens, 1, optional=True)
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise ConfigError("chat_template_kwargs must be a dict.")


THOUGHT_TAG_TOKENS = 16


class PromptBuilder:
    def __init__(
        self,
        engine: Engine,
        options: PromptOptions,
        answer: CompiledSchema | None,
        tools: Sequence[ToolFunction],
        *,
        may_think: bool = True,
        must_call: bool = False,
        locale: str | None = None,
    ) -> None:
        self._engine, self._options, self._locale = engine, options, locale
        self._has_verbatim = bool(answer and answer.has_verbatim)
        self._described = (
            answer if options.describe_schema and not (tools or options.examples) else None
        )
        """The answer, if its description alone says how its values are spelled."""
        abilities = self._abilities = engine.tokenizer.abilities
        self._template_options = dict(options.chat_template_kwargs or {})
        self.thinking = self._plan_thinking(may_think, is_constrained=bool(answer or tools))
        """None where the output is all value."""
        description = SchemaDescription("")
        if answer and options.describe_schema:
            description = describe(answer.spec)
        self._instruction = description.instruction
        self.lead = "" if self.thinking and self.thinking.is_certain else description.lead
        """Text that opens the model's turn, before the value."""
        if answer and self.thinking and not self.thinking.is_certain:
            self.thinking = None
        self._final_instruction: str | None = None
        """A model that is shown the answer's schema too soon skips the tools, and makes it up."""
        self._may_remind = False
        self._system_fields: dict[str, str] = {}
        if tools and abilities.tools_go_in == "instructions":
            warn_of_unknown_format(engine.tokenizer)
            self._final_instruction, self._instruction = self._instruction, describe_tools(tools)
        elif tools:
            definitions = [tool.definition for tool in tools]
            if abilities.tools_go_in == "template":
                self._template_options["tools"] = definitions
            else:
                self._system_fields["tools"] = dumps([each["function"] for each in definitions])
            self._final_instruction, self._instruction = self._instruction or None, ""
            self._may_remind = not must_call
        self._examples = example_messages(options.examples or (), answer, self.lead)

    def _plan_thinking(self, may_think: bool, *, is_constrained: bool) -> Thinking | None:
        """Sets the template's switch, unless the caller has."""
        abilities, budget = self._abilities, self._options.reasoning_tokens
        switch, tags = abilities.thinking_switch, abilities.thought
        is_constrained |= not may_think
        is_on = bool(budget) or (abilities.thinks_by_default and not is_constrained)
        if self._options.raw:
            return Thinking(tags, True, budget) if budget else None
        if abilities.has_channels:
            is_wanted = may_think and self._template_options.get("reasoning_effort") != "none"
            if self._template_options.get("reasoning_effort") in ("none", "minimal"):
                self._template_options["reasoning_effort"] = "low"
            return Thinking(tags, True, budget) if is_wanted or budget else None
        if switch and (budget or is_constrained or switch in self._template_options):
            is_on = bool(self._template_options.setdefault(switch, is_on))
        is_certain = bool(budget) or (is_on and (is_constrained or abilities.prompt_opens_thought))
        return Thinking(tags, is_certain, budget)

    def opens_thought(self, prompt: list[int]) -> bool:
        ending = self._engine.tokenizer.vocabulary.decode(prompt[-THOUGHT_TAG_TOKENS:])
        return self._abilities.thought.is_open_in(ending.decode(errors="replace"))

    def _turn_opening(self, prompt: list[int], may_call: bool) -> str:
        """Closes a thought that is not wanted, and opens one that no mask would."""
        tags, thinking, is_open = self._abilities.thought, self.thinking, self.opens_thought(prompt)
        if thinking and thinking.is_certain:
            is_forced = thinking.budget or not self._abilities.prompt_opens_thought
            return "" if is_open or is_forced else tags.start
        closing = f"\n{tags.closing}{tags.gap}" if is_open else ""
        closing += "" if may_call else self._abilities.calls.answer_opening
        if may_call or not self.lead:
            return closing
        return closing + " " * self._abilities.opens_with_space + self.lead

    def encode(self, prompt: object, correction: Sequence[Message], *, may_call: bool) -> Prompt:
        """`correction` has the turns that ask again after a failed attempt."""
        if not (encoded := self.tokenize(prompt, correction, may_call=may_call)):
            raise ConfigError("The prompt is empty. With raw=True it needs at least one token.")
        self._engine.check_prompt(len(encoded))
        self._engine.check_ids("The prompt", encoded.tokens)  # a tokenizer may know more
        return encoded

    def tokenize(self, prompt: object, correction: Sequence[Message], *, may_call: bool) -> Prompt:
        """The same tokens, even if the engine could not take them."""
        if self._options.raw:
            return Prompt(self._encode_raw(prompt))
        tokenizer, limit = self._engine.tokenizer, self._engine.info.max_model_len
        messages = [*self._messages(prompt, may_call), *correction]
        if any("images" in message for message in messages):
            encoded = self._with_pictures(messages)
        else:
            encoded = Prompt(tokenizer.encode_chat(messages, limit, self._template_options))
        opening = self._turn_opening(encoded.tokens, may_call)
        return encoded.extended(tokenizer.vocabulary.encode(opening.encode()))

    def _with_pictures(self, messages: list[Message]) -> Prompt:
        if self._has_verbatim:
            raise ConfigError(
                "A Verbatim value is copied from the text, and cannot come from a picture. "
                "Use str, or read the picture with extract."
            )
        read = [
            {**x, "images": [(at, bytes_of(image)) for at, image in x["images"]]}
            if "images" in x
            else x
            for x in messages
        ]
        tokenizer, limit = self._engine.tokenizer, self._engine.info.max_model_len
        return tokenizer.encode_with_pictures(read, limit, self._template_options)

    def text_of(self, prompt: object) -> str:
        """What verbatim values are held to, for a prompt that `encode` has taken."""
        if isinstance(prompt, TokenIds):
            return self._engine.tokenizer.vocabulary.decode(prompt).decode(errors="replace")
        return prompt.text if isinstance(prompt, Framed) else last_question(as_messages(prompt))

    def texts_of(self, prompt: object) -> list[str]:
        """What values may be copied from: the instructions and the messages, but no examples."""
        if isinstance(prompt, TokenIds):
            return [self.text_of(prompt)]
        if isinstance(prompt, Framed):
            instructions = [m["content"] for m in prompt if m["role"] == "system"]
            return [*instructions, prompt.text.replace("\r\n", "\n")]  # as the model is shown it
        return [self._options.system or "", *(m["content"] for m in as_messages(prompt))]

    def copied_kinds(self, prompt: object) -> frozenset[Kind]:
        """The kinds of values that the model is asked to write as the text does."""
        if isinstance(prompt, Framed):
            return prompt.copied
        if self._described is None or self._options.raw:
            return frozenset()
        return spelled_kinds(self.text_of(prompt), self._described.grammar, self._locale)

    def given_texts(self, prompt: object) -> list[str]:
        """Those of the user and of tools. The model's own do not count, and nor do errors."""
        if isinstance(prompt, TokenIds | Framed):
            return self.texts_of(prompt)
        given = (m for m in as_messages(prompt) if m["role"] != "assistant" and not is_no_source(m))
        return [self._options.system or "", *(message["content"] for message in given)]

    def _encode_raw(self, prompt: object) -> list[int]:
        if isinstance(prompt, TokenIds):
            return list(prompt)
        if not isinstance(prompt, str):
            raise ConfigError(f"With raw=True a prompt is a string, not {prompt!r:.100}.")
        return self._engine.tokenizer.encode_raw(prompt, self._engine.info.max_model_len)

    def _messages(self, prompt: object, may_call: bool) -> list[Message]:
        messages = with_images(as_messages(prompt), self._options.images or ())
        question = last_question(messages)
        instruction, has_result = self._instruction, messages[-1]["role"] == "tool"
        if self._described and (copied := self.copied_kinds(prompt)):
            instruction = describe(self._described.spec, copied).instruction
        if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            messages = for_template(with_results_pictures_apart(messages), self._abilities)
        if self._final_instruction is not None and not may_call:
            messages.append(demand_answer(question, self._final_instruction))
        elif self._final_instruction and self._may_remind and has_result:
            instruction = f"When you need no more calls: {self._final_instruction}"
        if not (self._options.system or instruction or self._examples or self._system_fields):
            return messages
        own = messages.pop(0)["content"] if messages[0]["role"] == "system" else None
        system = "\n\n".join(filter(None, (self._options.system, own, instruction)))
        opening = {**message_of("system", system), **self._system_fields}
        return [*([opening] if system or self._system_fields else []), *self._examples, *messages]
