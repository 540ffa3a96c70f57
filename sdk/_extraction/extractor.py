"""From a text to its result: split, ask for each part, ground, merge, validate."""

import json
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

from typedraft._extraction.choices import Choices
from typedraft._extraction.findings import ExactNumber, Finding, read_findings
from typedraft._extraction.grounding import CORRECTED, ground, uncut_numbers
from typedraft._extraction.labelled import Labelled, labelled
from typedraft._extraction.loops import without_loops
from typedraft._extraction.marking import DisplayedText, Marking
from typedraft._extraction.mentions import Mentions
from typedraft._extraction.merging import merge
from typedraft._extraction.parts import split
from typedraft._extraction.primer import trim_messages
from typedraft._extraction.prompts import Prompts, is_small
from typedraft._extraction.schemas import (
    COPIED,
    for_a_part,
    has_lists,
    with_optional_values_unmasked,
)
from typedraft._extraction.spans import Spans, fit_taggers
from typedraft._prompts.messages import Framed, Message, correction
from typedraft._requests.attempts import Sample, may_be_mended, run_sample
from typedraft._requests.dispatch import PartialSample
from typedraft._requests.options import Settings
from typedraft._requests.plan import Plan, make_plan
from typedraft._requests.reading import as_failure
from typedraft._requests.result import Result, Source, content_of
from typedraft._schemas.constraint import compile_schema
from typedraft.decoding.errors import ConfigError, TruncatedError, TypedraftError
from typedraft.engine.handle import Engine
from typedraft.engine.request import Output, Request, total_usage
from typedraft.grammars.schema.document import Document
from typedraft.grammars.schema.render import dumps
from typedraft.grammars.specs import Choice, JsonSchema, StructuralTags
from typedraft.grammars.verbatim import Passage, held_to

ANSWER_TOKENS, ANSWER_PER_TEXT_TOKEN = 160, 3
"""An answer that is longer than this is looked at for loops."""
TRIMMED_CHARS, SURE_TRIM = 80, 0.7
"""A value of up to so many characters is cut down, if the model is so sure of that."""
MAX_ROUNDS = 8
"""Unless `max_tokens` is given, an answer may be so many times that."""


class _Question(NamedTuple):
    plan: Plan
    document: Document


@dataclass
class _Progress:
    """Of one text."""

    text: str
    parts: list[Source]
    results: dict[int, Result[Finding]] = field(default_factory=dict)
    failure: TypedraftError | None = None
    started: float = field(default_factory=time.monotonic)


class Extractor:
    def __init__(self, engine: Engine, settings: Settings, schema: Any) -> None:
        settings.check_one_value("extract")
        if schema is None or isinstance(schema, StructuralTags) or settings.prompting.raw:
            raise ConfigError("extract needs the schema of one value, and takes no raw prompt.")
        engine = engine.with_adapter(settings.adapter)
        self._engine, self._settings = engine, settings
        self._answer = compile_schema(engine.compiler, schema, "line")
        asked = settings.prompting
        examples = [
            labelled(f"Example {number}", example, self._answer)
            for number, example in enumerate(asked.examples or (), 1)
        ]
        self._schema, self._examples = _as_json_schema(self._answer.spec), examples
        self._mentions = (
            Mentions.of(self._schema)
            if examples and is_small(engine) and not engine.info.adapter_prompting
            else None
        )
        if mentions := self._mentions:
            examples = [
                Labelled(each.text, dumps(mentions.write(json.loads(each.answer), each.text)))
                for each in examples
            ]
        self._prompts = Prompts(engine, self._answer, asked.system, examples, asked.describe_schema)
        self._spans = self._second_opinion_on_spans()
        self._has_lists = has_lists(self._schema)
        self._for_wholes = self._questions(self._schema, retries=0)
        self.plan = replace(self._for_wholes[1].plan, settings=settings, answer=self._answer)
        """With the caller's own options and schema."""

    def samples(self, text: Any) -> Iterator[tuple[int, PartialSample]]:
        """One for each part. The last to end gives the result."""
        if not isinstance(text, str) or not text.strip():
            problem = "is empty" if isinstance(text, str) else f"must be a string: {text!r:.100}"
            yield 0, _refused(ConfigError(f"The text {problem}."))
            return
        progress = _Progress(text, self._split(text))
        if len(progress.parts) == 1:
            yield 0, self._read_whole(progress)
        else:
            for number in range(len(progress.parts)):
                yield 0, self._read_part(progress, number)

    def _split(self, text: str) -> list[Source]:
        whole, size = self._prompts.part_sizes(has_lists=self._has_lists)
        size = whole if len(text.strip()) <= whole else size
        return [*split(text, lambda at: at + self._prompts.chars_that_fit(text[at : at + size]))]

    def _read_whole(self, progress: _Progress) -> Sample:
        """Only here can a value that a validator refuses be asked for again."""
        [part], asked = progress.parts, list[Result[Finding]]()
        added: list[Message] = []
        while True:
            asked.append((yield from self._ask(progress.text, part, added, is_part=False)))
            last = asked[-1]
            result = last if last.error else self._validated(progress.text, last.value, last)
            is_mendable = result.error and may_be_mended(result.error)
            if not is_mendable or len(asked) > self._settings.params.retries:
                return _spent(result, asked)
            assert result.error
            added = correction(self._prompts.lead + content_of(last), result.error)

    def _read_part(self, progress: _Progress, number: int) -> PartialSample:
        part, result = progress.parts[number], Result[Finding]()
        if not progress.failure:  # or the rest need not run
            result = yield from self._ask(progress.text, part, [], is_part=True)
        if result.error and not progress.failure:
            where = f"In characters {part.start:,} to {part.end:,} of the text"
            progress.failure = type(result.error)(f"{where}: {result.error}")
            progress.failure.__cause__, progress.failure.text = result.error, result.text
        progress.results[number] = replace(result, token_ids=[], logprobs=None)
        if len(progress.results) < len(progress.parts):
            return None
        asked = [progress.results[each] for each in range(len(progress.parts))]
        failed = progress.failure and Result[Any](error=progress.failure)
        whole = _spent(failed or (yield from self._merged(progress, asked)), asked)
        # The parts run side by side, so their times do not add up.
        waited, took = asked[0].usage.queue_seconds, time.monotonic() - progress.started
        return replace(whole, usage=replace(whole.usage, queue_seconds=waited, total_seconds=took))

    def _merged(self, progress: _Progress, asked: list[Result[Finding]]) -> Sample:
        findings = [each.value for each in asked]
        is_closed = any(each.finish_reason == "closed" for each in asked)
        plain = Result[Any](finish_reason="closed" if is_closed else "stop")
        result = self._validated(progress.text, merged := merge(findings), plain)
        if result.error:  # no part may have offered a required field, so the first has to
            asked.append(
                (yield from self._ask(progress.text, progress.parts[0], [], is_part=False))
            )
            if not asked[-1].error:
                _fill_gaps(merged, asked[-1].value)
                result = self._validated(progress.text, merged, plain)
        return result

    def _ask(self, text: str, part: Source, added: list[Message], *, is_part: bool) -> Sample:
        """The result's value is a `Finding`."""
        passage = Passage(text[part.start : part.end])
        question = self._for_parts if is_part else self._for_wholes
        if marking := self._prompts.marking:
            result = yield from self._ask_for_marks(marking, question[1].plan, passage, added)
        else:
            result = yield from self._ask_for_value(*question, passage, added)
        if result.error:
            return result
        finding: Finding = result.value
        written = finding.value
        ground(finding, passage)
        if self._prompts.primed_fields:
            result = _spent(result, [result, *(yield from self._trim(finding))])
        if is_small(self._engine) and not self._prompts.has_seen_answers and not added:
            uncut_numbers(finding, passage)
        if self._choices:
            self._choices.reconsider(finding, passage)
        if self._spans and not added:  # or it would undo the correction
            self._spans.reconsider(finding, passage)
        finding.find_places(passage, part.start)
        probabilities = result.probabilities if finding.value == written else None
        return replace(result, _value=finding, probabilities=probabilities)

    def _ask_for_value(
        self, question: _Question, masked: _Question, passage: Passage, added: list[Message]
    ) -> Sample:
        prompt = Framed([*self._prompts.messages(passage.text), *added], passage.text)
        result = yield from self._run(question.plan, prompt, passage)
        if isinstance(result.error, TruncatedError) and masked is not question:
            question, first = masked, result  # it has rambled, which masks do not let it
            result = yield from self._run(question.plan, prompt, passage)
            result = _spent(result, [first, result])
        if result.error:
            return result
        written, confidence = result.value, result.confidence
        if self._answer.is_json:
            written = json.loads(content_of(result), parse_float=ExactNumber)
        if self._mentions:
            written, confidence = self._mentions.read(written, confidence)
        return replace(result, _value=read_findings(question.document, written, confidence))

    def _ask_for_marks(
        self, marking: Marking, plan: Plan, passage: Passage, added: list[Message]
    ) -> Sample:
        shown = DisplayedText(passage.text, self._engine.tokenizer.vocabulary)
        prompt = Framed([*self._prompts.messages(shown.text), *added], shown.text)
        result = yield from self._run(plan, prompt, passage)
        if result.error:
            return result
        record = marking.read(result.value, result.confidence, shown, passage.text)
        return replace(result, _value=record)

    def _trim(self, record: Finding) -> Generator[Request, Output, list[Result[Any]]]:
        """Under masks, a small model tends to copy on to the end of the line."""
        asked = []
        for name, member in record.children.items():
            value = member.content or ""
            if " " in value and len(value) <= TRIMMED_CHARS:
                prompt = Framed(trim_messages(name, value), value)
                asked.append(result := (yield from run_sample(self._for_trimming, prompt)))
                if not result.error and result.confidence[""] >= SURE_TRIM:
                    member.content = result.value
        return [replace(each, attempts=0) for each in asked]

    def _run(self, plan: Plan, prompt: Framed, passage: Passage) -> Sample:
        params = plan.settings.params
        usual = ANSWER_TOKENS + ANSWER_PER_TEXT_TOKEN * self._prompts.count_tokens(passage.text)
        usual += plan.settings.prompting.reasoning_tokens or 0
        limited = replace(params, max_tokens=params.max_tokens or MAX_ROUNDS * usual)
        sample = run_sample(replace(plan, settings=replace(plan.settings, params=limited)), prompt)
        has_lists = self._has_lists and not self._prompts.marking
        return without_loops(sample, plan, passage, usual, has_lists=has_lists)

    def _validated(self, text: str, finding: Finding, asked: Result[Any]) -> Result[Any]:
        written = finding.as_json() if self._answer.is_json else finding.value
        result = replace(
            asked, text=written, _content=written, _value=None, confidence={}, sources={}
        )
        try:
            with held_to(Passage(text, ((at.start, at.end) for at in finding.places))):
                value = self._answer.parse(written)
        except Exception as error:
            failure = as_failure(error)
            failure.text = written
            return replace(result, error=failure)
        nodes = dict(finding.walk())
        if self._answer.is_json and (probabilities := result.probabilities):
            typed = {self._answer.option_value(dumps(k)): p for k, p in probabilities.items()}
            result = replace(result, probabilities=typed)
        return replace(
            result,
            _value=value,
            _passage=text,
            confidence={p: each.confidence for p, each in nodes.items() if p or len(nodes) == 1},
            sources={p: each.place for p, each in nodes.items() if each.is_verbatim and each.place},
        )

    @cached_property
    def _for_parts(self) -> tuple[_Question, _Question]:
        return self._questions(for_a_part(self._schema), self._settings.params.retries)

    @cached_property
    def _for_trimming(self) -> Plan:
        return self._question(COPIED, retries=0).plan

    def _questions(self, schema: Any, retries: int) -> tuple[_Question, _Question]:
        """The one to ask first, and the one with all masks."""
        masked = self._question(schema, retries)
        if (
            self._prompts.has_seen_answers
            or (free := with_optional_values_unmasked(schema)) == schema
        ):
            return masked, masked
        return self._question(free, retries), masked

    def _question(self, schema: Any, retries: int) -> _Question:
        """Its plan has no validators of Python's, and adds nothing to the messages."""
        settings = self._settings
        bare = replace(settings.prompting, system=None, examples=(), describe_schema=False)
        params = replace(settings.params, retries=retries)
        settings = replace(settings, prompting=bare, params=params, layout="line")
        asked = self._mentions.schema(schema) if self._mentions else schema
        asked = self._prompts.marking.spec if self._prompts.marking else asked
        plan = make_plan(
            self._engine, settings, asked if self._answer.is_json else self._answer.spec
        )
        plan.prompts.lead = "" if bare.reasoning_tokens else self._prompts.lead
        return _Question(plan, Document(json.dumps(schema)))

    def _second_opinion_on_spans(self) -> Spans | None:
        taggers = self._prompts.learnt.taggers if self._prompts.learnt else {}
        if self._examples and self._answer.has_verbatim and not taggers:
            taggers = fit_taggers(json.dumps(self._schema), tuple(self._examples))
        return Spans(taggers, is_large_model=not is_small(self._engine)) if taggers else None

    @cached_property
    def _choices(self) -> Choices | None:
        if self._prompts.learnt:
            return None
        document, read = self._for_wholes[1].document, json.loads if self._answer.is_json else str
        examples = [(x.text, read_findings(document, read(x.answer), {})) for x in self._examples]
        return Choices(examples)


def _as_json_schema(spec: Any) -> Any:
    if isinstance(spec, JsonSchema):
        return Document(spec.text).root.schema
    return {"enum": [*spec.options]} if isinstance(spec, Choice) else {"type": "string"}


def _fill_gaps(finding: Finding, other: Finding) -> None:
    if isinstance(finding.content, dict) and isinstance(other.content, dict):
        for key in finding.content.keys() & other.content.keys():
            _fill_gaps(finding.content[key], other.content[key])
    elif finding.content is None and other.is_verbatim and not other.may_be_null:
        vars(finding).update(vars(other), confidence=min(other.confidence, CORRECTED))


def _spent(result: Result[Any], asked: list[Result[Any]]) -> Result[Any]:
    usage = reduce(total_usage, (each.usage for each in asked))
    return replace(result, usage=usage, attempts=sum(each.attempts for each in asked))


def _refused(error: TypedraftError) -> Sample:
    yield from ()
    return Result(error=error)
