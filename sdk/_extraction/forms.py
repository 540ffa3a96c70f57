"""The forms that the model can answer in. Each has a constraint to ask with, a way to write an
example, and a way to read a reply."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from typedraft._calls.result import Result, content_of
from typedraft._documents.source import Source
from typedraft._extraction.adapter_card import AdapterCard
from typedraft._extraction.findings import ExactNumber, Finding, read_findings
from typedraft._extraction.labelled import Labelled
from typedraft._extraction.merging import merge
from typedraft._extraction.places import Places, ground
from typedraft._extraction.schemas import COPIED, NULL, is_plain_list, plain_members, without_notes
from typedraft._extraction.short_form import ShortFormat
from typedraft._schemas.compiled import CompiledSchema
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.grammars.json_text import value_spans
from typedraft.grammars.marks import SIGNS, Mark, write_marks
from typedraft.grammars.schema.document import SchemaDocument
from typedraft.grammars.specs import MarkedText

NULLABLE = (
    {"anyOf": [COPIED, NULL]},
    {"anyOf": [NULL, COPIED]},
    COPIED | {"type": ["string", "null"]},
    COPIED | {"type": ["null", "string"]},
)
STAND_INS = dict(zip(SIGNS, "(/)", strict=True))


class AnswerFormat(Protocol):
    def constraint(self, schema: Any) -> Any:
        """What to ask with, for a value of `schema`."""

    def shown(self, text: str) -> str: ...

    def exchange(self, row: Labelled) -> tuple[str, str]:
        """What the model reads of a labelled row, and what it should write."""

    def read(self, document: SchemaDocument, result: Result[Any], text: str) -> Finding: ...


def form_of(
    card: AdapterCard, answer: CompiledSchema, schema: Any, vocabulary: Vocabulary
) -> AnswerFormat | None:
    """None if the schema has rules that the adapter's form cannot keep."""
    if card.form == "short":
        return ShortFormat.like(card.schema, schema)
    return MarksFormat.of(schema, vocabulary) if card.form == "marks" else JsonFormat(answer)


@dataclass(frozen=True)
class JsonFormat:
    """Or for a choice or a pattern, the bare value."""

    answer: CompiledSchema

    def constraint(self, schema: Any) -> Any:
        return schema if self.answer.is_json else self.answer.spec

    def shown(self, text: str) -> str:
        return text

    def exchange(self, row: Labelled) -> tuple[str, str]:
        return row.text, row.answer

    def read(self, document: SchemaDocument, result: Result[Any], text: str) -> Finding:
        if not self.answer.is_json:
            return read_findings(document, result.value, result.confidence)
        value = json.loads(reply := content_of(result), parse_float=ExactNumber)
        finding = read_findings(document, value, result.confidence)
        spans = {pointer: (start, end) for start, end, pointer in value_spans(reply)}
        for pointer, node in finding.walk():
            node.span = spans.get(pointer)
        return finding


class DisplayedText:
    """A text as the model reads and copies it: without the marks' signs, with plain line breaks,
    and with a question mark for each character that the tokenizer cannot spell."""

    def __init__(self, text: str, vocabulary: Vocabulary) -> None:
        def is_spelled(char: str) -> bool:
            data = char.encode(errors="surrogatepass")
            return vocabulary.decode(vocabulary.encode(data)) == data

        changes = {char: "?" for char in set(text) if not is_spelled(char)} | STAND_INS
        self._offsets = [at for at in range(len(text)) if not text.startswith("\r\n", at)]
        self.text = "".join(changes.get(text[at], text[at]) for at in self._offsets)

    def source_of(self, mark: Mark) -> Source:
        return Source(self._offsets[mark.start], self._offsets[mark.end - 1] + 1)

    def mark_at(self, place: Source, label: str) -> Mark:
        return Mark(self._offsets.index(place.start), self._offsets.index(place.end - 1) + 1, label)


@dataclass(frozen=True)
class MarksFormat:
    """A flat record of verbatim values as a copy of the text, with each value marked.

    In JSON, a model has to search the text for each field. Here it decides about each word as it
    copies it, which a small model learns better where a text has many values.
    """

    document: SchemaDocument
    vocabulary: Vocabulary
    is_list: Mapping[str, bool]
    """For each field. The others may be null."""

    @classmethod
    def of(cls, schema: Any, vocabulary: Vocabulary) -> Self | None:
        """None if a field needs a value, or has a rule that a marked one might break."""
        members = plain_members(schema)
        for name, member in members.items():
            is_label = name and set(name).isdisjoint(SIGNS)
            if not is_label or not (is_plain_list(member) or without_notes(member) in NULLABLE):
                return None
        is_list = {name: is_plain_list(member) for name, member in members.items()}
        return cls(SchemaDocument(json.dumps(schema)), vocabulary, is_list) if members else None

    def constraint(self, schema: Any) -> MarkedText:
        return MarkedText(tuple(self.is_list))

    def shown(self, text: str) -> str:
        return DisplayedText(text, self.vocabulary).text

    def can_write(self, row: Labelled) -> bool:
        """Marks cannot overlap."""
        places = self._places(row)
        return len(_apart(places)) == len(places)

    def exchange(self, row: Labelled) -> tuple[str, str]:
        row = replace(row, text=row.text.strip())
        shown = DisplayedText(row.text, self.vocabulary)
        marks = [shown.mark_at(place, name) for place, name in _apart(self._places(row))]
        return shown.text, write_marks(shown.text, marks)

    def read(self, document: SchemaDocument, result: Result[Any], text: str) -> Finding:
        """A list or a null is right only if no mark is missing, or has another field's label. So
        it has the confidence of the whole."""
        shown, confidence = DisplayedText(text, self.vocabulary), result.confidence
        found: defaultdict[str, list[Finding]] = defaultdict(list)
        for index, mark in enumerate(result.value):
            place, chance = shown.source_of(mark), confidence[f"/{index}"]
            value = text[place.start : place.end]
            found[mark.label].append(Finding(value, dict(COPIED), confidence=chance, place=place))
        empty: dict[str, Any] = {k: [] if is_list else None for k, is_list in self.is_list.items()}
        record = read_findings(self.document, empty, {})
        for name, field in record.children.items():
            field.confidence = confidence[""]
            if self.is_list[name]:
                field.content = found[name]
            elif found[name]:
                record.content[name] = replace(
                    merge(found[name]), rules=field.rules | COPIED, admits=field.admits
                )
        return record

    def _places(self, row: Labelled) -> list[tuple[Source, str]]:
        record = read_findings(self.document, json.loads(row.answer), {})
        ground(record, Places(row.text))
        fields = ((name, field) for name, field in record.children.items() if name in self.is_list)
        return [(place, name) for name, field in fields for place in field.places]


def _apart(places: Sequence[tuple[Source, str]]) -> list[tuple[Source, str]]:
    """Of those that overlap, the first."""
    kept: list[tuple[Source, str]] = []
    for place, name in sorted(places):
        if not kept or kept[-1][0].end <= place.start:
            kept.append((place, name))
    return kept
