"""What the model is shown with a text, and how much text it reads well at once."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from typedraft._extraction.adapter_card import AdapterCard
from typedraft._extraction.labelled import Labelled
from typedraft._extraction.marking import DisplayedText, Marking
from typedraft._extraction.primer import listed_fields, record_messages
from typedraft._extraction.similarity import TextIndex
from typedraft._prompts.describe import describe
from typedraft._prompts.messages import Message, message_of
from typedraft._schemas.compiled import CompiledSchema
from typedraft.engine.handle import Engine
from typedraft.grammars.specs import JsonSchema

FEWEST_EXAMPLES, MOST_EXAMPLES, EXAMPLE_TOKENS = 2, 16, 1000
"""The nearest are shown: so many, and between those bounds, as many as have so many tokens."""
PRIMED_CONTEXT = 2048
"""A shorter one has no room for the made-up examples."""
NULL_RULE = "Write null for each field that the text does not state. Do not guess."
TURN_TOKENS = 12
"""About what a template adds for an example."""
WHOLE_CHARS, LIST_CHARS, FEWEST_CHARS = 3000, 800, 300
"""A small model reads a text whole up to the first. Lists it finds better in shorter parts."""
LARGE_HIDDEN_SIZE, LARGE_SCALE = 2048, 3
"""A model of a billion parameters or more reads so many times as much."""


class Prompts:
    def __init__(
        self,
        engine: Engine,
        schema: CompiledSchema,
        system: str | None,
        examples: Sequence[Labelled],
        describes: bool,
    ) -> None:
        self._vocabulary, self.examples = engine.tokenizer.vocabulary, examples
        self.learnt = _learnt_for(engine, schema)
        self.marking: Marking | None = None
        if self.learnt and self.learnt.marks and isinstance(schema.spec, JsonSchema):
            self.marking = Marking.of(json.loads(schema.spec.text))
            if not self.marking:  # the fields have changed their rules, so only JSON will do
                self.learnt = None
        self._scale = 1 if is_small(engine) else LARGE_SCALE
        self._system = self.learnt.system if self.learnt and system is None else system
        self._instruction = self.lead = ""
        if describes and not self.learnt:
            self._instruction, self.lead = describe(schema.spec)
        if '"null"' in self._instruction and not is_small(engine):
            self._instruction += f"\n{NULL_RULE}"
        if (
            len(examples) >= MOST_EXAMPLES
            and '"description": ' not in self._instruction
            and is_small(engine)
        ):
            self._instruction = ""  # the examples say all that it does
        context = engine.info.context
        needs_primer = schema.has_verbatim and is_small(engine) and not self.has_seen_answers
        is_primed = describes and needs_primer
        self.primed_fields: list[str] = []
        if is_primed and context >= PRIMED_CONTEXT and isinstance(schema.spec, JsonSchema):
            self.primed_fields = listed_fields(json.loads(schema.spec.text))
        fixed = self.count_tokens(f"{self._system or ''}{self._instruction}") + 4 * TURN_TOKENS
        self._share = max(context - fixed, 0) // 3
        """The tokens that the examples, the text and the answer may each count on."""

    @property
    def has_seen_answers(self) -> bool:
        return bool(self.examples or self.learnt)

    def messages(self, text: str) -> list[Message]:
        text = text.replace("\r\n", "\n")
        if self.primed_fields:
            return record_messages(self._system, self.primed_fields, text)
        system = "\n\n".join(filter(None, (self._system, self._instruction)))
        messages = [message_of("system", system)] if system else []
        for example in self._examples_for(text):
            question, answer = self.exchange(example)
            messages += [message_of("user", question), message_of("assistant", answer)]
        return [*messages, message_of("user", text)]

    def exchange(self, row: Labelled) -> tuple[str, str]:
        """What the model reads of a labelled row, and what it should write."""
        if not self.marking:
            return row.text, self.lead + row.answer
        row = replace(row, text=row.text.strip())
        shown = DisplayedText(row.text, self._vocabulary)
        return shown.text, self.marking.write(row, shown)

    def part_sizes(self, *, has_lists: bool) -> tuple[int, int]:
        """In characters: the longest text that is read whole, and the parts of a longer one."""
        scale = self._scale
        usual = self.learnt.text_chars if self.learnt else usual_chars(self.examples)
        if has_lists and usual:
            return 2 * (size := max(usual, FEWEST_CHARS * scale)), size
        whole = max(WHOLE_CHARS * scale, 2 * usual)
        return whole, LIST_CHARS * scale if has_lists else whole

    def chars_that_fit(self, text: str) -> int:
        """How much of its start the context has room for."""
        tokens = self._vocabulary.encode(text.encode(errors="replace"))
        if len(tokens) <= self._share or not self._share:  # with no room, the prompt is refused
            return len(text)
        return len(self._vocabulary.decode(tokens[: self._share]).decode(errors="ignore"))

    def count_tokens(self, text: str) -> int:
        return len(self._vocabulary.encode(text.encode(errors="replace")))

    @cached_property
    def index(self) -> TextIndex:
        return TextIndex([example.text for example in self.examples])

    @cached_property
    def _lengths(self) -> list[int]:
        return [self.count_tokens("".join(self.exchange(x))) + TURN_TOKENS for x in self.examples]

    def _examples_for(self, text: str) -> Sequence[Labelled]:
        """The nearest comes last. If all are shown, they keep their order, and are cached."""
        chosen: list[Labelled] = []
        spent = 0
        for number in np.argsort(-self.index.similarities(text), kind="stable")[
            : 2 * MOST_EXAMPLES
        ]:
            limit = (
                self._share if len(chosen) < FEWEST_EXAMPLES else min(self._share, EXAMPLE_TOKENS)
            )
            if spent + self._lengths[number] <= limit and len(chosen) < MOST_EXAMPLES:
                chosen.append(self.examples[number])
                spent += self._lengths[number]
        return self.examples if len(chosen) == len(self.examples) else chosen[::-1]


def is_small(engine: Engine) -> bool:
    return 0 < engine.info.hidden_size < LARGE_HIDDEN_SIZE


def usual_chars(examples: Sequence[Labelled]) -> int:
    return int(np.quantile([len(each.text) for each in examples], 0.9)) if examples else 0


def _learnt_for(engine: Engine, schema: CompiledSchema) -> AdapterCard | None:
    """None unless the adapter was trained on these fields."""
    if not (engine.info.adapter_prompting and isinstance(schema.spec, JsonSchema)):
        return None
    learnt = AdapterCard.loads(engine.info.adapter_prompting)
    fields = [
        {*each.get("properties", ())} if isinstance(each, dict) else set()
        for each in (learnt.schema, json.loads(schema.spec.text))
    ]
    return learnt if fields[0] == fields[1] else None
