"""From a text to its result: read it whole or in parts, merge the parts, and validate."""

import json
import os
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from typedraft._calls.attempts import may_be_mended
from typedraft._calls.dispatch import Steps, Together
from typedraft._calls.options import Settings
from typedraft._calls.parsing import as_failure
from typedraft._calls.prompts.messages import Message, correction
from typedraft._calls.result import Result, content_of
from typedraft._documents.document import Document
from typedraft._documents.read import read, unread_error
from typedraft._documents.source import Source
from typedraft._extraction.doubts import weigh_doubts
from typedraft._extraction.evidence import find_evidence
from typedraft._extraction.findings import MODEL, Finding, single_values
from typedraft._extraction.merging import disputed_booleans, fill_gaps, merge
from typedraft._extraction.parts import split
from typedraft._extraction.places import Places
from typedraft._extraction.reader import PartAnswer, Reader
from typedraft._extraction.schemas import has_lists, lists_choices
from typedraft._extraction.validators import search
from typedraft._files.limits import MissingExtraError
from typedraft._schemas.constraint import compile_schema
from typedraft._schemas.typed_values import validating_with
from typedraft.decoding.errors import ConfigError, TruncatedError, TypedraftError
from typedraft.engine.handle import Engine
from typedraft.engine.request import total_usage
from typedraft.grammars.schema.render import dumps
from typedraft.grammars.specs import StructuralTags
from typedraft.grammars.spellings.table import DOUBT, GUESS
from typedraft.grammars.verbatim import Passage, held_to

READ_WELL, FEW_ITEMS = 0.5, 4
"""A longer list that the model was less sure of is also looked for part by part."""
MISREAD_WEIGHT = 3
"""The OCR gives a mean over a line's characters, and one wrong character spoils a value."""
TRIAL_TOKENS = 1024
"""A longer answer shows that a long text is too dense to be read whole."""


class Extractor:
    def __init__(self, engine: Engine, settings: Settings, schema: Any) -> None:
        settings.check_one_value("extract")
        if schema is None or isinstance(schema, StructuralTags) or settings.prompting.raw:
            raise ConfigError("extract needs the schema of one value, and takes no raw prompt.")
        if settings.prompting.images:
            raise ConfigError("extract takes no images. Give it the file in place of the text.")
        engine = engine.with_adapter(settings.adapter)
        self._settings, self._answer = settings, compile_schema(engine.compiler, schema, "line")
        with validating_with(settings.context):  # for the examples
            self.reader = Reader(engine, settings, self._answer)
        self.plan = replace(self.reader.plan, settings=settings, answer=self._answer)
        """With the caller's own options and schema."""

    def samples(self, given: Any) -> Iterator[tuple[int, Steps[Result[Any]]]]:
        yield 0, self.extract(given)

    def extract(self, given: Any) -> Steps[Result[Any]]:
        try:
            document = _as_document(given)
        except MissingExtraError:
            raise
        except ConfigError as error:
            return Result(error=error)
        if document.unread and not self._settings.allow_unread:
            return Result(error=unread_error(document), document=document)
        if not document.text.strip():
            return Result(error=ConfigError("The text is empty."), document=document)
        result = yield from self._extract(document.text.strip())
        lead = len(document.text) - len(document.text.lstrip())
        moved = {pointer: source.moved(lead) for pointer, source in result.sources.items()}
        result = replace(result, sources=moved, _passage=document.text if result.confidence else "")
        confidence = dict(result.confidence)
        for pointer, source in result.sources.items():
            if (legible := document.legibility(source)) < 1 and pointer in confidence:
                confidence[pointer] *= legible**MISREAD_WEIGHT
        sources = {pointer: document.located(source) for pointer, source in result.sources.items()}
        return replace(result, document=document, sources=sources, confidence=confidence)

    def _extract(self, text: str) -> Steps[Result[Any]]:
        prompts, started, asked = self.reader.prompts, time.monotonic(), list[Result[Any]]()
        only_whole, tried_whole, size = prompts.sizes(has_lists=has_lists(self.reader.schema))
        whole = Source(0, len(text))
        length, first = whole.end - whole.start, None
        if length <= only_whole and prompts.chars_that_fit(text) >= whole.end:
            return (yield from self._read_whole(text, whole))
        if length <= tried_whole and prompts.chars_that_fit(text, 2) >= whole.end:
            first = yield from self.reader.read(text, whole, most_tokens=TRIAL_TOKENS)
            asked.append(first.result)
            if not (first.result.error or _may_lack_items(first)):
                if not (result := (yield from self._passing(text, first))).error:
                    return result
            elif first.result.error and not isinstance(first.result.error, TruncatedError):
                first = None

        def reach(start: int) -> int:
            return start + prompts.chars_that_fit(text[start : start + size])

        parts = [*split(text, reach, overlapping=not lists_choices(self.reader.schema))]
        result = _spent((yield from self._read_parts(text, parts, first, asked)), asked)
        # The parts run side by side, so their times do not add up.
        waited, took = asked[0].usage.queue_seconds, time.monotonic() - started
        return replace(
            result, usage=replace(result.usage, queue_seconds=waited, total_seconds=took)
        )

    def _read_whole(self, text: str, part: Source) -> Steps[Result[Any]]:
        """Only here can a value that a validator refuses be asked for again."""
        asked: list[Result[Any]] = []
        added: list[Message] = []
        while True:
            reading = yield from self.reader.read(text, part, added)
            asked.append(result := reading.result)
            if not result.error:
                result = yield from self._passing(text, reading)
            is_mendable = result.error and may_be_mended(result.error)
            if not is_mendable or len(asked) > self._settings.params.retries:
                return _spent(result, asked)
            assert result.error
            added = correction(self.reader.prompts.lead + content_of(reading.result), result.error)

    def _passing(self, text: str, reading: PartAnswer) -> Steps[Result[Any]]:
        """If a validator refuses the value, the model's own may pass, or others of the text."""
        finding, ranking = reading.finding, reading.ranking
        result = self._validated(text, finding, reading.result)
        if not (result.error and may_be_mended(result.error)):
            return result
        if reading.first and reading.first.value != finding.value:
            weigh_doubts(reading.first)
            if not (own := self._validated(text, reading.first, reading.result)).error:
                return own
        fields = {node: name for name, node in single_values(finding) if name and ranking}
        ranked = yield Together([ranking.ranked(name, x) for x, name in fields.items() if ranking])
        if search(dict(zip(fields, ranked, strict=True)), lambda: self._passes(text, finding)):
            return self._validated(text, finding, reading.result)
        return result

    def _read_parts(
        self, text: str, parts: list[Source], whole: PartAnswer | None, asked: list[Result[Any]]
    ) -> Steps[Result[Any]]:
        failures: list[TypedraftError] = []

        def read(part: Source) -> Steps[Finding | None]:
            if failures:  # then the rest need not run
                return None
            reading = yield from self.reader.read(text, part, is_part=True)
            asked.append(replace(reading.result, token_ids=[], logprobs=None))
            if error := reading.result.error:
                where = f"In characters {part.start:,} to {part.end:,} of the text"
                failures.append(type(error)(f"{where}: {error}"))
                failures[-1].__cause__, failures[-1].text = error, reading.result.text
            return reading.finding

        findings = yield Together([*map(read, parts)])
        if failures:
            return Result(error=failures[0])
        merged = merge(findings)
        yield from self._settle_booleans(text, merged, dict(zip(parts, findings, strict=True)))
        if whole and not whole.result.error:
            merged = _with_parts(whole, merged)
        is_closed = any(each.finish_reason == "closed" for each in asked)
        plain = Result[Any](finish_reason="closed" if is_closed else "stop")
        if (result := self._validated(text, merged, plain)).error:
            # No part may have offered a required field, so the first has to.
            again = yield from self.reader.read(text, parts[0])
            asked.append(again.result)
            if not again.result.error:
                fill_gaps(merged, again.finding)
                result = self._validated(text, merged, plain)
        return result

    def _settle_booleans(
        self, text: str, merged: Finding, parts: Mapping[Source, Finding]
    ) -> Steps[None]:
        """Only the field's meaning says whether one part's yes or one part's no decides. So the
        model reads the surest part of each side together."""
        readings: dict[tuple[Source, ...], PartAnswer] = {}
        for name, node, sides in disputed_booleans(merged, parts):
            if sides not in readings:
                joined = "\n\n".join(text[part.start : part.end] for part in sides)
                whole = Source(0, len(joined))
                readings[sides] = yield from self.reader.read(joined, whole, is_part=True)
            verdict = dict(single_values(readings[sides].finding)).get(name)
            if verdict and isinstance(verdict.content, bool):
                node.content, node.confidence = verdict.content, min(verdict.confidence, GUESS)
            else:
                node.confidence = min(node.confidence, DOUBT)

    def _written(self, finding: Finding) -> str:
        return finding.as_json() if self._answer.is_json else str(finding.value)

    def _parsed(self, text: str, finding: Finding) -> Any:
        passage = Passage(text, ((at.start, at.end) for at in finding.places))
        with held_to(passage), validating_with(self._settings.context):
            return self._answer.parse(self._written(finding))

    def _passes(self, text: str, finding: Finding) -> bool:
        try:
            self._parsed(text, finding)
        except Exception:
            return False
        return True

    def _validated(self, text: str, finding: Finding, asked: Result[Any]) -> Result[Any]:
        written = self._written(finding)
        result = replace(asked, text=written, _content=written, _value=None)
        try:
            result = replace(result, _value=self._parsed(text, finding))
        except Exception as error:
            failure = as_failure(error)
            failure.text = written
            invalid = json.loads(written) if self._answer.is_json else written
            result = replace(result, error=failure, invalid=invalid)
        find_evidence(finding, Places(text))
        nodes = dict(finding.walk())
        chances = result.probabilities if finding.origin == MODEL else None
        if chances and self._answer.is_json:
            chances = {self._answer.option_value(dumps(k)): p for k, p in chances.items()}
        return replace(
            result,
            _passage=text,
            probabilities=chances,
            confidence={p: each.confidence for p, each in nodes.items() if p or len(nodes) == 1},
            sources={p: each.place for p, each in nodes.items() if each.place},
            origins={p: each.origin for p, each in nodes.items() if each.origin != MODEL},
        )


def _as_document(given: Any) -> Document:
    if isinstance(given, os.PathLike):
        return read(given)
    if not isinstance(given, str | Document):
        raise ConfigError(f"The text must be a string, a Path or a Document: {given!r:.100}.")
    if isinstance(given, str) and len(given) < 1024 and os.path.isfile(given):
        warnings.warn(
            f"{given!r} is the name of a file, but a string is always taken as the text itself. "
            f"To read the file, pass Path({given!r}).",
            stacklevel=2,
        )
    return Document(given) if isinstance(given, str) else given


def _may_lack_items(whole: PartAnswer) -> bool:
    """A model that reads a long text whole finds only some of many items."""
    members = (
        whole.finding.children if isinstance(whole.finding.content, dict) else {"": whole.finding}
    )
    return any(
        whole.sureness[key] < READ_WELL and len(each.content) > FEW_ITEMS
        for key, member in members.items()
        for _, each in member.walk()
        if each.is_list
    )


def _with_parts(whole: PartAnswer, parts: Finding) -> Finding:
    """What the model was sure of in the whole text stands."""
    own = whole.finding
    if not isinstance(own.content, dict) or own.kind != parts.kind:
        return merge([own, parts])
    for key, member in parts.children.items():
        if whole.sureness.get(key, 0) < READ_WELL:
            own.content[key] = merge([own.content[key], member]) if key in own.content else member
    return own


def _spent(result: Result[Any], asked: list[Result[Any]]) -> Result[Any]:
    usage = reduce(total_usage, (each.usage for each in asked))
    return replace(result, usage=usage, attempts=sum(each.attempts for each in asked))
