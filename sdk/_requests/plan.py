"""What all the prompts of one call share. Making it finds any fault in the schema or options."""

from dataclasses import dataclass, replace
from typing import Any

from typedraft._prompts.builder import PromptBuilder
from typedraft._prompts.tools import last_calls
from typedraft._requests.options import Settings
from typedraft._schemas.compiled import CompiledSchema
from typedraft._schemas.constraint import compile_schema
from typedraft._tools.turn import compile_turn
from typedraft.decoding.errors import ConfigError
from typedraft.engine.handle import Engine
from typedraft.grammars.json_text import without_blanks
from typedraft.grammars.reasoning import split_reasoning
from typedraft.grammars.tool_formats import FALLBACK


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

    @property
    def choices(self) -> tuple[str, ...]:
        """The possible outputs, where each is to get a probability."""
        scored = self.with_confidence and not self.settings.prompting.reasoning_tokens
        return self.constraint.grammar.options if self.constraint and scored else ()

    @property
    def may_call(self) -> bool:
        return bool(self.constraint and self.constraint.turn and self.constraint.turn.max_calls)

    def answering(self) -> "Plan":
        """The same plan, with the tools shown but no call allowed."""
        calling = replace(self.settings.calling, tool_choice="none")
        settings = replace(self.settings, calling=calling)
        return replace(self, constraint=_turn_of(self.engine, settings, self.answer))

    def split(self, text: str) -> tuple[str | None, str]:
        """An output's reasoning, and the rest."""
        return split_reasoning(text) if self.settings.prompting.reasoning_tokens else (None, text)

    def stale_calls(self, prompt: Any) -> str:
        """A model with no tool format of its own was never taught to stop, and repeats its last
        calls once it has what it needs. That output, if any, is the cue to ask for its answer."""
        turn = self.constraint.turn if self.constraint else None
        if not (self.constraint and turn) or turn.required or turn.format != FALLBACK:
            return ""
        return without_blanks(last_calls(prompt))


def make_plan(
    engine: Engine,
    settings: Settings,
    schema: Any,
    *,
    stream: bool = False,
    with_confidence: bool = True,
) -> Plan:
    engine.loop.check_open()
    engine.check_params(settings.params)
    tools = [*settings.calling.tools.values()]
    answer = None if schema is None else compile_schema(engine.compiler, schema, settings.layout)
    constraint = _turn_of(engine, settings, answer) if tools else answer
    if settings.prompting.reasoning_tokens and not constraint:
        raise ConfigError("reasoning_tokens needs a schema for the answer that follows.")
    prompts = PromptBuilder(engine, settings.prompting, answer, tools)
    return Plan(
        engine, settings, prompts, answer, constraint, stream, with_confidence and not tools
    )


def _turn_of(engine: Engine, settings: Settings, answer: CompiledSchema | None) -> CompiledSchema:
    layout, form = settings.layout or "line", engine.tokenizer.tool_format
    return compile_turn(engine.compiler, settings.calling, answer, layout, form)
