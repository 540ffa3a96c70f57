"""Reads one stretch of text: ask in a form, propose candidates, score them, and select."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from typedraft._calls.attempts import run_sample
from typedraft._calls.dispatch import Steps, Together
from typedraft._calls.options import Settings
from typedraft._calls.plan import Plan, make_plan
from typedraft._calls.prompts.messages import Framed, Message
from typedraft._calls.result import Result, content_of
from typedraft._documents.source import Source
from typedraft._extraction.adapter_card import AdapterCard, card_for, text_mark
from typedraft._extraction.doubts import weigh_doubts
from typedraft._extraction.findings import Finding, single_values
from typedraft._extraction.fitted.candidates import Decision, decisions_of, propose_from_text
from typedraft._extraction.fitted.priors import PRIOR
from typedraft._extraction.fitted.questions import score_in_place
from typedraft._extraction.fitted.sources import FittedSources
from typedraft._extraction.fitting import FittedModels, fitted_models
from typedraft._extraction.forms import AnswerFormat, JsonFormat, MarksFormat, form_of
from typedraft._extraction.labelled import labelled
from typedraft._extraction.many_labels import Labels, described_labels
from typedraft._extraction.places import Places, ground
from typedraft._extraction.prompts import Prompts
from typedraft._extraction.ranking import Ranking
from typedraft._extraction.repetition import without_loops
from typedraft._extraction.schemas import (
    as_json_schema,
    for_a_part,
    has_lists,
    with_optional_values_unmasked,
)
from typedraft._schemas.compiled import CompiledSchema
from typedraft.decoding.errors import TruncatedError
from typedraft.engine.handle import Engine
from typedraft.engine.request import total_usage
from typedraft.grammars.schema.document import SchemaDocument

ANSWER_TOKENS, ANSWER_PER_TEXT_TOKEN = 160, 3
"""An answer that is longer than this is looked at for loops."""
MAX_ROUNDS = 8
"""Unless `max_tokens` is given, an answer may be so many times that."""


class _Question(NamedTuple):
    plan: Plan
    document: SchemaDocument


@dataclass
class PartAnswer:
    result: Result[Any]
    """As the model answered."""
    finding: Finding = field(default_factory=lambda: Finding(None))
    decisions: list[Decision] = field(default_factory=list)
    sureness: dict[Any, float] = field(default_factory=dict)
    """The model's own, of each of the answer's members."""
    first: Finding | None = None
    """What the model wrote, before any value gave way to another."""
    ranking: Ranking | None = None
    """None where the model can be asked no question of ours."""


class Reader:
    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        answer: CompiledSchema,
        card: AdapterCard | None = None,
    ) -> None:
        """`card` is of an adapter that is yet to be trained."""
        self._engine, self._settings, self._answer = engine, settings, answer
        asked, self.schema = settings.prompting, as_json_schema(answer.spec)
        self._examples = [
            labelled(f"Example {number}", example, answer)
            for number, example in enumerate(asked.examples or (), 1)
        ]
        if answer.is_json and not card:
            card = card_for(engine.info.adapter_prompting, self.schema)
        form = card and form_of(card, answer, self.schema, engine.tokenizer.vocabulary)
        self.card = card if form else None  # or the fields have changed their rules
        self.form: AnswerFormat = form or JsonFormat(answer)
        self._is_taught = bool(self._examples or self.card)
        self._is_student = bool(self.card and self.card.selector)
        """What such a model would write without the masks means nothing."""
        self.prompts = Prompts(
            engine,
            answer,
            self.form,
            self.card,
            asked.system,
            self._examples,
            asked.describe_schema,
            settings.locale,
        )
        self._for_wholes = self._questions(self.schema, retries=0)
        self.plan = self._for_wholes[-1].plan

    def read(
        self,
        text: str,
        part: Source,
        added: Sequence[Message] = (),
        *,
        is_part: bool = False,
        most_tokens: int | None = None,
    ) -> Steps[PartAnswer]:
        """`added` has the turns that ask again. Nothing may then undo the model's correction."""
        passage, fitted = text[part.start : part.end], self._fitted
        sources = FittedSources() if added else fitted.sources
        reading = yield from self.consider(
            passage,
            fitted._replace(sources=sources),
            added,
            is_part=is_part,
            most_tokens=most_tokens,
        )
        for decision in reading.decisions if added else ():
            del decision.candidates[1:]
        if self._is_taught:
            fitted.selector.select(reading.finding, reading.decisions)
        else:
            weigh_doubts(reading.finding)
        for _, node in reading.finding.walk() if part.start else ():
            node.place = node.place and node.place.moved(part.start)
        return replace(reading, decisions=[])

    def consider(
        self,
        text: str,
        fitted: FittedModels,
        added: Sequence[Message] = (),
        *,
        is_part: bool = False,
        most_tokens: int | None = None,
        is_trial: bool = False,
    ) -> Steps[PartAnswer]:
        """All but the selecting. A trial is of a labelled text, and not of the caller's."""
        places, result = Places(text, self._settings.locale), None
        prompt = self.prompts.prompt(self.form.shown(text), added, is_trial=is_trial)
        # A model that has rambled is asked again with all masks, which do not let it.
        for question in self._for_parts if is_part else self._for_wholes:
            plan, earlier = replace(question.plan, is_follow_up=is_trial), result
            result = yield from self._ask(plan, prompt, places, most_tokens)
            if earlier:
                usage, attempts = (
                    total_usage(earlier.usage, result.usage),
                    earlier.attempts + result.attempts,
                )
                result = replace(result, usage=usage, attempts=attempts)
            if most_tokens or not isinstance(result.error, TruncatedError):
                break
        assert result
        if result.error:
            return PartAnswer(result)
        finding = self.form.read(question.document, result, text)
        ground(finding, places)
        members = finding.children if isinstance(finding.content, dict) else {}
        sureness = {key: each.confidence for key, each in (members or {"": finding}).items()}
        reading = PartAnswer(result, finding, [], sureness, finding.copy())
        if not self.card and self._answer.is_json and result.reasoning is None:
            reading.ranking = Ranking(
                self._for_questions, self.prompts.prompt(text, is_trial=is_trial), places
            )
        if not (self.card or added or result.reasoning):
            yield Together([*self._second_thoughts(reading, text, fitted.sources)])
        if not self._is_taught:
            return reading
        decisions = reading.decisions = decisions_of(finding)
        if self._is_student and not (self._examples or fitted.sources.taggers):
            return reading
        propose_from_text(decisions, places, fitted.sources.taggers)
        fitted.sources.propose(finding, decisions, places)
        fitted.selector.weigh(decisions)
        if result.reasoning is None and not self._is_student:
            yield from score_in_place(plan, prompt, content_of(result), decisions)
        return reading

    def _second_thoughts(
        self, reading: PartAnswer, text: str, sources: FittedSources
    ) -> Iterator[Steps[None]]:
        """About the single values that no source has been fitted to."""
        for name, node in single_values(reading.finding):
            if name in sources.taggers or name in sources.wordings:
                continue
            if described_labels(node):
                yield self._labels.reconsider(name, node, text)
            elif reading.ranking and name:
                yield reading.ranking.reconsider(name, node)

    def has_seen(self, text: str) -> bool:
        """As an example, or in training."""
        was_trained = self.card is not None and text_mark(text) in self.card.seen
        return was_trained or any(text == row.text for row in self._examples)

    def _ask(
        self, plan: Plan, prompt: Framed, places: Places, most: int | None
    ) -> Steps[Result[Any]]:
        params, thought = plan.settings.params, plan.settings.prompting.reasoning_tokens or 0
        usual = (
            ANSWER_TOKENS + ANSWER_PER_TEXT_TOKEN * self.prompts.count_tokens(places.text) + thought
        )
        limit = params.max_tokens or (most + thought if most else MAX_ROUNDS * usual)
        limited = replace(params, max_tokens=limit, on_limit="raise" if most else params.on_limit)
        sample = run_sample(replace(plan, settings=replace(plan.settings, params=limited)), prompt)
        may_close = not isinstance(self.form, MarksFormat) and has_lists(self.schema)
        return without_loops(sample, plan, places, usual, has_lists=may_close)

    @cached_property
    def _fitted(self) -> FittedModels:
        if self._examples:
            return fitted_models(self, self._examples, self._answer, self._settings)
        if card := self.card:
            return FittedModels(FittedSources(card.taggers), card.selector or PRIOR)
        return FittedModels(FittedSources(), PRIOR)

    @cached_property
    def _labels(self) -> Labels:
        return Labels(self._for_questions, self.prompts, is_json=self._answer.is_json)

    @cached_property
    def _for_parts(self) -> list[_Question]:
        return self._questions(for_a_part(self.schema), self._settings.params.retries)

    @cached_property
    def _for_questions(self) -> Plan:
        bare = replace(self.plan.settings.prompting, reasoning_tokens=None)
        return make_plan(
            self._engine, replace(self.plan.settings, prompting=bare), None, may_think=False
        )

    def _questions(self, schema: Any, retries: int) -> list[_Question]:
        """Their plans have no validators of Python's, and add nothing to the messages."""
        settings = self._settings
        bare = replace(settings.prompting, system=None, examples=(), describe_schema=False)
        params = replace(settings.params, retries=retries)
        settings = replace(settings, prompting=bare, params=params, layout="line")
        free = schema if self._is_taught else with_optional_values_unmasked(schema)
        questions = []
        for each in [schema] if free == schema else [free, schema]:
            plan = make_plan(self._engine, settings, self.form.constraint(each))
            plan = replace(plan, weighs_masks=not self._is_student)
            plan.prompts.lead = "" if bare.reasoning_tokens else self.prompts.lead
            questions.append(_Question(plan, SchemaDocument(json.dumps(each))))
        return questions
