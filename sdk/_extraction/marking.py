"""Asks for a flat record of verbatim values as a copy of the text, with each value marked.

In JSON, a model has to search the text for each field. Here it decides about each word as it
copies it, which a small model learns better where a text has many values.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from typedraft._extraction.findings import Finding, read_findings
from typedraft._extraction.labelled import Labelled
from typedraft._extraction.merging import merge
from typedraft._extraction.schemas import COPIED, NULL, is_plain_list, plain_members, without_notes
from typedraft._requests.result import Source
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.grammars.marks import SIGNS, Mark, write_marks
from typedraft.grammars.schema.document import Document
from typedraft.grammars.specs import MarkedText
from typedraft.grammars.verbatim import Passage

NULLABLE = (
    {"anyOf": [COPIED, NULL]},
    {"anyOf": [NULL, COPIED]},
    COPIED | {"type": ["string", "null"]},
    COPIED | {"type": ["null", "string"]},
)
STAND_INS = dict(zip(SIGNS, "(/)", strict=True))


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
class Marking:
    document: Document
    is_list: Mapping[str, bool]
    """For each field. The others may be null."""

    @classmethod
    def of(cls, schema: Any) -> Self | None:
        """None if a field needs a value, or has a rule that a marked one might break."""
        members = plain_members(schema)
        for name, member in members.items():
            is_label = name and set(name).isdisjoint(SIGNS)
            if not is_label or not (is_plain_list(member) or without_notes(member) in NULLABLE):
                return None
        is_list = {name: is_plain_list(member) for name, member in members.items()}
        return cls(Document(json.dumps(schema)), is_list) if members else None

    @property
    def spec(self) -> MarkedText:
        return MarkedText(tuple(self.is_list))

    def can_write(self, row: Labelled) -> bool:
        """Marks cannot overlap."""
        places = self._places(row)
        return len(_apart(places)) == len(places)

    def write(self, row: Labelled, shown: DisplayedText) -> str:
        marks = [shown.mark_at(place, name) for place, name in _apart(self._places(row))]
        return write_marks(shown.text, marks)

    def read(
        self,
        marks: Sequence[Mark],
        confidence: Mapping[str, float],
        shown: DisplayedText,
        text: str,
    ) -> Finding:
        """A list or a null is right only if no mark is missing, or has another field's label. So
        it has the confidence of the whole."""
        found: defaultdict[str, list[Finding]] = defaultdict(list)
        for index, mark in enumerate(marks):
            place, chance = shown.source_of(mark), confidence[f"/{index}"]
            value = text[place.start : place.end]
            found[mark.label].append(Finding(value, dict(COPIED), (), False, chance, place))
        empty: dict[str, Any] = {k: [] if is_list else None for k, is_list in self.is_list.items()}
        record = read_findings(self.document, empty, {})
        for name, field in record.children.items():
            field.confidence = confidence[""]
            if self.is_list[name]:
                field.content = found[name]
            elif found[name]:
                record.content[name] = replace(merge(found[name]), rules=field.rules | COPIED)
        return record

    def _places(self, row: Labelled) -> list[tuple[Source, str]]:
        record = read_findings(self.document, json.loads(row.answer), {})
        record.find_places(Passage(row.text))
        fields = ((name, field) for name, field in record.children.items() if name in self.is_list)
        return [(place, name) for name, field in fields for place in field.places]


def _apart(places: Sequence[tuple[Source, str]]) -> list[tuple[Source, str]]:
    """Of those that overlap, the first."""
    kept: list[tuple[Source, str]] = []
    for place, name in sorted(places):
        if not kept or kept[-1][0].end <= place.start:
            kept.append((place, name))
    return kept
