"""From what a person typed into a field to its value, or to a question in plain words."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from typedraft._documents.document import Document
from typedraft._labels.cell_values import CellReader, TwoReadingsError
from typedraft._review.draft import DraftNode
from typedraft._review.section import as_shown
from typedraft._schemas.parts import branches
from typedraft._tables.cells import Cell
from typedraft.grammars.schema import document as schemas
from typedraft.grammars.schema.decimals import is_decimal_text
from typedraft.grammars.spellings.scan import evidence_in
from typedraft.grammars.verbatim import VERBATIM, Passage

ALIKE = 0.6
"""A stretch of the text that is so like a typed value is what the OCR made of it."""
WANTED = {
    "integer": "a whole number",
    "number": "a number, such as 12.50",
    "date": "a date, such as 2031-12-24",
    "time": "a time, such as 14:30",
    "date-time": "a date and a time, such as 2031-12-24 14:30",
    "duration": "a duration, such as 90 minutes",
    "email": "an email address",
    "uri": "a web address",
}
BOUNDS = {
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "above {}",
    "exclusiveMaximum": "below {}",
    "maxLength": "of at most {} characters",
}


class Question(NamedTuple):
    """It stays beside its field until it is answered."""

    typed: str
    message: str
    choices: Sequence[str] = ()


class FieldReader:
    """Of one row. It reads as a table's cell is read, so a value may be spelled as in the text."""

    def __init__(
        self, schema: schemas.SchemaDocument, document: Document, locale: str | None
    ) -> None:
        self._schema, self._document, self._locale = schema, document, locale
        self._passage = Passage(document.text)

    def read(self, node: DraftNode, typed: str) -> Any:
        """A value, or a `Question`."""
        if node.part is None:
            return typed
        text = self._document.text
        reader = CellReader(self._schema, text, evidence_in(text, self._locale))
        try:
            value = reader.value(Cell.of(typed), node.part) if typed.strip() else None
        except TwoReadingsError as error:
            return Question(typed, "This can be read in two ways. Which is meant?", error.readings)
        if value is None and not (node.is_optional or self._schema.admits(node.part, None)):
            value = ""
        return self.question_about(node._replace(tree=value), typed) or value

    def question_about(self, node: DraftNode, typed: str) -> Question | None:
        if node.part is None or (node.tree is None and node.is_optional):
            return None
        if not self._schema.admits(node.part, node.tree):
            options = self.options(node)
            message = "Choose one of these." if options else self._what_it_takes(node)
            return Question(typed, message if typed.strip() else "This needs a value.", options)
        may_differ = self._document.pages or self._document.unread
        if self._is_absent(node) and not may_differ:
            return Question(typed, "This is not in the text. Copy it exactly, or select it there.")
        return None

    def options(self, node: DraftNode) -> list[str]:
        lists = (
            x.get("enum", [True, False] * (x.get("type") == "boolean")) for x in self._rules(node)
        )
        return [as_shown(option) for each in lists for option in each if option is not None]

    def mended_text(self, nodes: Sequence[DraftNode]) -> str:
        """With the values that a person has read from the page, in place of the OCR's. A model can
        only copy what stands in its text."""
        text, kept = self._document.text, [x.tree for x in nodes if isinstance(x.tree, str)]
        for value in dict.fromkeys(node.tree for node in nodes if self._is_absent(node)):
            mended = _with_nearest_replaced(text, value)
            before, after = Passage(text), Passage(mended)
            spoils = any(before.has(each) and not after.has(each) for each in kept)
            text = mended if after.has(value) and not spoils else f"{text}\n{value}"
        return text

    def _is_absent(self, node: DraftNode) -> bool:
        is_copied = any(rules.get("format") == VERBATIM for rules in self._rules(node))
        return is_copied and isinstance(node.tree, str) and not self._passage.has(node.tree)

    def _what_it_takes(self, node: DraftNode) -> str:
        for rules in self._rules(node):
            kind = "number" if is_decimal_text(rules) else rules.get("format", rules.get("type"))
            bounds = [words.format(rules[key]) for key, words in BOUNDS.items() if key in rules]
            if (wanted := WANTED.get(str(rules.get("$comment", kind)))) or bounds:
                return f"Type {', '.join([wanted or 'a text', *bounds])}."
        return "This does not have the form that the field needs."

    def _rules(self, node: DraftNode) -> Iterator[dict[str, Any]]:
        return (each.schema for each in (branches(self._schema, node.part) if node.part else ()))


def _with_nearest_replaced(text: str, value: str) -> str:
    words, size = Passage(text).words, len(Passage(value).words)
    matcher, best, place = SequenceMatcher(b=value), ALIKE, None
    for start in range(len(words)):
        for end in range(start + max(size - 2, 1), start + size + 3):
            matcher.set_seq1(stretch := "".join(words[start:end]))
            is_trimmed = stretch == stretch.strip()
            if is_trimmed and matcher.quick_ratio() > best and (ratio := matcher.ratio()) > best:
                best, place = ratio, (start, end)
    return "".join([*words[: place[0]], value, *words[place[1] :]]) if place else text
