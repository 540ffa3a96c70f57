"""What all the prompts of one call share. Making it finds any fault in the schema or options."""

from dataclasses import dataclass, replace
from typing import Any

from typedraft._calls.options import Settings
from typedraft._calls.prompts.builder import PromptBuilder
from typedraft._calls.prompts.tools import last_calls
from typedraft._schemas.compiled import CompiledSchema
from typedraft._schemas.constraint import compile_schema
from typedraft._schemas.typed_values import validating_with
from typedraft._tools.turn import NOTHING_SEEN, compile_turn
from typedraft.decoding.errors import SchemaError
from typedraft.decoding.prompt import Namespace, Prompt
from typedraft.engine.handle import Engine
from typedraft.grammars.json_text import without_blanks
from typedraft.grammars.reasoning import Thinking
from typedraft.grammars.recipe import Recipe
from typedraft.grammars.schema.prepare import UnsatisfiableError
from typedraft.grammars.seen import SeenValues, has_seen
from typedraft.grammars.specs import JsonSchema
from typedraft.grammars.spellings.conversion import Conversion
from typedraft.grammars.spellings.prompt import Spellings, spellings_in
from typedraft.grammars.verbatim import Passage


@dataclass(frozen=True)
class Plan:
    engine: Engine
    settings: Settings
    prompts: PromptBuilder
    answer: CompiledSchema | None
    constraint: CompiledSchema | None
    """What the masks follow: the answer's schema, or beside tools, the whole turn's."""
    stream: bool
    with_confidence: bool
    is_follow_up: bool = False
    """Whether its requests are our own questions, and none of the caller's."""
    weighs_masks: bool = True
    """Whether confidence counts what the masks have removed."""

    @property
    def choices(self) -> tuple[str, ...]:
        """The possible outputs, where each is to get a probability."""
        scored = self.with_confidence and not self.prompts.thinking
        return self.constraint.grammar.options if self.constraint and scored else ()

    @property
    def may_call(self) -> bool:
        return bool(self.constraint and self.constraint.turn and self.constraint.turn.max_calls)

    @property
    def thinking(self) -> Thinking | None:
        """Where no call may follow the thought, the answer's channel is opened with its end."""
        thinking, opening = (
            self.prompts.thinking,
            self.engine.tokenizer.abilities.calls.answer_opening,
        )
        return (
            thinking.followed_by(opening)
            if thinking and opening and not self.may_call
            else thinking
        )

    def prompt(self, encoded: Prompt) -> Prompt:
        """In this call's namespace."""
        namespace = Namespace(self.settings.params.cache_salt, self.engine.adapter)
        return replace(encoded, namespace=namespace)

    def narrowed(self, prompt: Any) -> "Plan":
        """With each `Seen` value held to those of this prompt."""
        constraint, compiler = self.constraint, self.engine.compiler
        turn = constraint.turn if constraint else None
        specs = (
            [turn.answer, *dict(turn.tools).values()] if turn else [constraint and constraint.spec]
        )
        if not (constraint and any(map(has_seen, specs))):
            return self
        seen = SeenValues.of(self.prompts.given_texts(prompt))
        if turn:
            return replace(self, constraint=_turn_of(self.engine, self.settings, self.answer, seen))
        assert isinstance(constraint.spec, JsonSchema)
        source = replace(constraint.source, spec=seen.narrowed(constraint.spec))
        try:
            return replace(self, constraint=CompiledSchema.of(compiler, source, constraint.layout))
        except UnsatisfiableError as error:
            raise SchemaError(f"{NOTHING_SEEN} {error}") from None

    def answering(self) -> "Plan":
        """The same plan, with the tools shown but no call allowed."""
        calling = replace(self.settings.calling, tool_choice="none")
        settings = replace(self.settings, calling=calling)
        return replace(self, constraint=_turn_of(self.engine, settings, self.answer))

    @property
    def opens_with_space(self) -> bool:
        """Whether the masks must leave room for the space in the model's first token."""
        prompts, thinking = self.prompts, self.prompts.thinking
        is_first = not (thinking and thinking.is_certain) and (self.may_call or not prompts.lead)
        opens_turn = is_first and not self.settings.prompting.raw
        return opens_turn and self.engine.tokenizer.abilities.opens_with_space

    def spellings(self, prompt: Any) -> Spellings | None:
        """None unless the prompt spells a value of the schema's in a way that needs our care."""
        if not (self.constraint and self.constraint.grammar.slots):
            return None
        texts = tuple(self.prompts.texts_of(prompt))
        return spellings_in(
            texts,
            self.constraint.grammar,
            self.settings.locale,
            "number" in self.prompts.copied_kinds(prompt),
        )

    def recipe(
        self, prompt: Prompt, passage: Passage, spellings: Spellings | None = None
    ) -> Recipe | None:
        thinking, constraint, source = self.thinking, self.constraint, None
        has_channels = self.engine.tokenizer.abilities.has_channels
        if constraint is None and not (thinking and (thinking.budget or has_channels)):
            return None
        if constraint:
            grammar, compile = constraint.grammar, self.engine.compiler.compile
            if self.opens_with_space:
                grammar = compile(constraint.spec, constraint.layout, after_space=True)
            source = spellings.source(grammar) if spellings else grammar.source
        return Recipe(
            source and self.engine.compiler.for_passage(source, passage),
            thinking and thinking._replace(already_open=self.prompts.opens_thought(prompt.tokens)),
        )

    def split(self, text: str, *, final: bool = True) -> tuple[str | None, str]:
        """An output's thought, and the rest."""
        if (thinking := self.thinking) is None:
            return None, text
        thought, rest = thinking.split(text, final=final)
        return thought, rest.lstrip("\n") if thought is not None and not self.answer else rest

    def converted(self, text: str, conversion: Conversion | None) -> str:
        """A whole output, with its spellings in standard form."""
        if conversion is None:
            return text
        value = self.split(text)[1]
        return text.removesuffix(value) + conversion.whole(value)

    def stale_calls(self, prompt: Any) -> str:
        """A model with no tool format of its own was never taught to stop, and repeats its last
        calls once it has what it needs. That output, if any, is the cue to ask for its answer."""
        turn, form = self.constraint and self.constraint.turn, self.engine.tokenizer.abilities.calls
        if not turn or turn.required or not form.repeats_when_done:
            return ""
        return without_blanks(last_calls(prompt, form))


def make_plan(
    engine: Engine,
    settings: Settings,
    schema: Any,
    *,
    stream: bool = False,
    with_confidence: bool = True,
    may_think: bool = True,
) -> Plan:
    engine = engine.with_adapter(settings.adapter)
    engine.loop.check_open()
    engine.check_params(settings.params)
    tools = [*settings.calling.tools.values()]
    answer = None if schema is None else compile_schema(engine.compiler, schema, settings.layout)
    constraint = _turn_of(engine, settings, answer) if tools else answer
    must_call = settings.calling.tool_choice not in ("auto", "none")
    with validating_with(settings.context):  # for the examples
        prompts = PromptBuilder(
            engine,
            settings.prompting,
            answer,
            tools,
            may_think=may_think,
            must_call=must_call,
            locale=settings.locale,
        )
    return Plan(
        engine, settings, prompts, answer, constraint, stream, with_confidence and not tools
    )


def _turn_of(
    engine: Engine,
    settings: Settings,
    answer: CompiledSchema | None,
    seen: SeenValues | None = None,
) -> CompiledSchema:
    layout, form = settings.layout or "line", engine.tokenizer.abilities.tool_format
    return compile_turn(engine.compiler, settings.calling, answer, layout, form, seen)
