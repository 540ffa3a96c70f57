"""One text beside its values, as HTML. The static page and the one for correcting both use it."""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from html import escape
from itertools import pairwise
from types import MappingProxyType
from typing import Any, NamedTuple

from typedraft._calls.result import SURE
from typedraft._documents.source import Source
from typedraft.grammars.json_text import leaves, pointer_step


class Review(NamedTuple):
    title: str
    text: str
    value: Any
    """As JSON."""
    confidence: Mapping[str, float]
    sources: Mapping[str, Source]
    error: str | None = None
    mistakes: Sequence[str] = ()
    wrong: Collection[str] = ()
    """The pointers of the values that the label does not have."""
    wanted: Mapping[str, Source] = MappingProxyType({})
    """Where the label's values stand that were not given, by their pointers in it."""


class Field(NamedTuple):
    pointer: str
    name: str
    value: Any


def fields_of(value: Any, pointer: str = "", name: str = "") -> Iterator[Field]:
    """Every node, each before its children. Items are counted from 1."""
    yield Field(pointer, name or "value", value)
    if isinstance(value, dict):
        for key, member in value.items():
            yield from fields_of(
                member, pointer + pointer_step(key), f"{name} · {key}" if name else key
            )
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from fields_of(item, f"{pointer}/{index}", f"{name or 'item'} {index + 1}")


def as_shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _is_evidence(value: Any, words: str) -> bool:
    """The source of a boolean or a choice is a sentence, whose mark would hide the others."""
    is_word = isinstance(value, str) and not any(map(str.isdigit, value))
    differs = is_word and " " in words and value.casefold().split() != words.casefold().split()
    return isinstance(value, bool) or differs


class Section:
    def __init__(self, review: Review, name: str) -> None:
        values = dict(leaves(review.value))
        sources = {
            pointer: place
            for pointer, place in review.sources.items()
            if not _is_evidence(values.get(pointer), review.text[place.start : place.end])
        }
        self.review, self._name = review._replace(sources=sources), name
        self.numbers = {pointer: str(number) for number, pointer in enumerate(sources)}
        """Of the values that have a place. A mark names those that it is part of."""

    def html(self) -> str:
        review = self.review
        title = f"<h2>{escape(review.title)}</h2>" if review.title else ""
        faults = filter(None, [review.error, *review.mistakes])
        header = "<thead><tr><th>Field</th><th>Value</th><th>Confidence</th></tr></thead>"
        return (
            f'<section class="typedraft">{title}'
            + "".join(f'<p class="fault">{escape(fault)}</p>' for fault in faults)
            + f'<div class="document">{self.document()}</div><div class="values">'
            + f"<table>{header}<tbody>{''.join(self.rows())}</tbody></table></div></section>"
        )

    def document(self) -> str:
        return f'<div class="text" dir="auto">{"".join(self._marked())}</div>'

    def rows(self) -> Iterator[str]:
        review = self.review
        fields = () if review.error and review.value is None else fields_of(review.value)
        leaves = (x for x in fields if not (x.value and isinstance(x.value, dict | list)))
        for field in sorted(leaves, key=lambda x: min(review.confidence.get(x.pointer, 1), SURE)):
            text = escape(as_shown(field.value))
            if source := review.sources.get(field.pointer):
                text = f'<a href="#{self._name}-{source.start}">{text}</a>'
            yield self.row(field, text)

    def row(self, field: Field, value_html: str) -> str:
        # Rounded down, so that an unsure value never shows the threshold.
        chance = self.review.confidence.get(field.pointer)
        shown = "" if chance is None else f"{math.floor(chance * 100 + 1e-9) / 100:.2f}"
        number = self.numbers.get(field.pointer, "none")
        return (
            f'<tr data-value="{number}"{self.look([field.pointer])}>'
            f'<th scope="row">{escape(field.name)}</th><td>{value_html}</td><td>{shown}</td></tr>'
        )

    def look(self, pointers: Sequence[str], *, is_wanted: bool = False) -> str:
        if any(pointer in self.review.wrong for pointer in pointers):
            return ' class="wrong"'
        is_unsure = any(self.review.confidence.get(pointer, 1) < SURE for pointer in pointers)
        return ' class="wanted"' if is_wanted else ' class="unsure"' if is_unsure else ""

    def _marked(self) -> Iterator[str]:
        """Values may overlap, so the text is cut at every edge of one."""
        review = self.review
        places = [(p, x, False) for p, x in review.sources.items()]
        places += [(p, x, True) for p, x in review.wanted.items()]
        starting = defaultdict(list)
        for place in places:
            starting[place[1].start].append(place)
        edges = {0, len(review.text), *starting, *(source.end for _, source, _ in places)}
        inside: list[tuple[str, Source, bool]] = []
        for start, end in pairwise(sorted(edges)):
            inside = [each for each in inside + starting[start] if each[1].end > start]
            text = escape(review.text[start:end])
            if inside:
                given = [pointer for pointer, _, is_wanted in inside if not is_wanted]
                label = ", ".join(f"{'wanted: ' * is_wanted}{p}" for p, _, is_wanted in inside)
                numbers = " ".join(self.numbers[pointer] for pointer in given)
                look = self.look(given, is_wanted=len(given) < len(inside))
                text = (
                    f'<mark id="{self._name}-{start}" data-values="{numbers}" '
                    f'title="{escape(label)}"{look}>{text}</mark>'
                )
            yield text
