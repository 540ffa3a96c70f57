"""A second opinion on verbatim values, from where such values stand in the labelled texts.

A model knows what words mean, but a small one slips at a value's edges, and among numbers that look
alike. A tagger knows only looks and labels, and slips elsewhere. Their odds are multiplied.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from typedraft._extraction.findings import Finding, read_findings
from typedraft._extraction.grounding import CORRECTED
from typedraft._extraction.labelled import Labelled
from typedraft._extraction.schemas import COPIED, NOTES
from typedraft._extraction.stretches import Stretches
from typedraft._extraction.tagger import Tagged, Tagger
from typedraft._requests.result import Source
from typedraft.grammars.json_text import pointer_step
from typedraft.grammars.schema.document import Document
from typedraft.grammars.verbatim import Passage

FITTED_CHARS = 100_000
"""Taggers learn from the first examples, up to so much text."""
VALUE_ODDS, NULL_ODDS, ITEM_ODDS = 7, 0.4, 150
"""How much likelier it makes a value, a null or a list's item that the model wrote it. It
writes null too readily, and any one stretch is unlikely to be an item."""
CONFIDENCE_POWER, SUREST = 0.25, 0.99
LARGE_MODEL_ODDS = 7
"""A large model's word counts so many times as much."""
UNLIKE_ALL = 0.2
"""Over the number of values that a tagger has learnt from: the least chance that it gives one."""
LISTED_ODDS = 0.5
HALF_EXPERIENCED = 100
"""With so many values to learn from, an item that only a tagger finds has half its odds."""
PLAIN_KEYWORDS = {*NOTES, "type", "format", "anyOf", "items", "$ref"}
"""A field with any other has rules that a tagger's value might break."""


@functools.lru_cache(maxsize=4)
def fit_taggers(schema: str, examples: tuple[Labelled, ...]) -> dict[str, Tagger]:
    """By JSON pointer, for the verbatim strings and the lists of them that are in no list."""
    sizes, document = accumulate(len(x.text) for x in examples), Document(schema)
    examples = tuple(x for x, size in zip(examples, sizes, strict=True) if size <= FITTED_CHARS)
    labels = [dict(_fields(read_findings(document, json.loads(x.answer), {}))) for x in examples]
    stretches_of, taggers = functools.cache(Stretches), {}
    for pointer in dict.fromkeys(pointer for label in labels for pointer in label):
        fields = [label[pointer] for label in labels if pointer in label]
        kinds = {field.is_scalar for field in fields if field.content is not None}
        if len(kinds) != 1 or not all(map(_is_taggable, fields)):
            continue
        rows = []
        for example, label in zip(examples, labels, strict=True):
            values = {x.content for x in _values_of(label[pointer])} if pointer in label else set()
            passage = Passage(example.text)
            places = [place for value in values for place in _places(passage, value)]
            rows.append(Tagged(stretches_of(example.text), places, len(values)))
        if tagger := Tagger.fit(rows, is_list=not kinds.pop()):
            taggers[pointer] = tagger
    return taggers


class _Item(NamedTuple):
    odds: float
    field: Finding
    finding: Finding
    is_written: bool

    def may_overlap(self, other: "_Item") -> bool:
        return self.field is not other.field and self.is_written and other.is_written


class Spans:
    def __init__(self, taggers: Mapping[str, Tagger], *, is_large_model: bool) -> None:
        self._taggers, self._trust = taggers, LARGE_MODEL_ODDS if is_large_model else 1

    def reconsider(self, finding: Finding, passage: Passage) -> None:
        stretches, items, rivals = Stretches(passage.text), [], {}
        for pointer, field in _fields(finding):
            tagger = self._taggers.get(pointer)
            if not tagger or tagger.is_list == field.is_scalar or not _is_taggable(field):
                continue
            if tagger.is_list:
                items += self._weigh_items(field, passage, tagger, tagger.chances(stretches))
            # A part of a long text need not have what each whole one has.
            elif field.content is not None or tagger.has_null:
                rivals[field] = self._weigh_value(field, passage, tagger, tagger.chances(stretches))
        _fill_values(rivals, passage)
        _fill_lists(items, passage)

    def _weigh_value(
        self, field: Finding, passage: Passage, tagger: Tagger, found: dict[Source | None, float]
    ) -> dict[str | None, float]:
        """The chance of each value."""
        odds: defaultdict[str | None, float] = defaultdict(float)
        for place, chance in found.items():
            if place:
                odds[passage.text[place.start : place.end]] += chance
            elif field.may_be_null or field.content is None:
                odds[None] = chance
        odds[field.content] += UNLIKE_ALL / tagger.values
        odds[field.content] *= self._odds(field, NULL_ODDS if field.content is None else VALUE_ODDS)
        total = sum(odds.values())
        return {value: each / total for value, each in odds.items()}

    def _weigh_items(
        self, field: Finding, passage: Passage, tagger: Tagger, found: dict[Source | None, float]
    ) -> list[_Item]:
        odds: defaultdict[str, float] = defaultdict(float)
        for place, chance in found.items():
            assert place
            value = passage.text[place.start : place.end]
            odds[value] = max(odds[value], chance / (1 - min(chance, SUREST)))
        items, unlike_all = [], UNLIKE_ALL / tagger.values
        for item in field.content:
            own = (odds[item.content] + unlike_all) * self._odds(item, ITEM_ODDS)
            items.append(_Item(own, field, item, is_written=True))
        written = set(field.value)
        experience = tagger.values / (tagger.values + HALF_EXPERIENCED) / self._trust
        for value in (value for value in odds if value not in written):
            item = Finding(value, dict(COPIED), (), False, CORRECTED)
            items.append(_Item(odds[value] * experience, field, item, is_written=False))
        return items

    def _odds(self, written: Finding, usual: float) -> float:
        sure = min(max(written.confidence, 1 - SUREST), SUREST)
        return self._trust * usual * float((sure / (1 - sure)) ** CONFIDENCE_POWER)


def _fill_values(rivals: Mapping[Finding, Mapping[str | None, float]], passage: Passage) -> None:
    """Each field takes its likeliest value. One that the model did not write needs a place apart
    from the other fields' values, so the fields that keep theirs go first, and then the surest."""

    def turn(field: Finding) -> tuple[bool, float]:
        best = max(rivals[field].values())
        return rivals[field][field.content] < best, -best

    taken: list[Source] = []
    for field in sorted(rivals, key=turn):
        for value, chance in sorted(rivals[field].items(), key=lambda each: -each[1]):
            is_written = value == field.content
            own = field.place if is_written else None
            place = _free_place(passage, value, taken, own) if value else None
            if place or is_written or value is None:
                most = field.confidence if is_written else CORRECTED
                field.content, field.confidence, field.place = value, min(most, chance), own
                field.rules = COPIED | field.rules
                taken += [place] if place else []
                break


def _fill_lists(items: Sequence[_Item], passage: Passage) -> None:
    """The likeliest take their places in the text first, and one with none left is left out."""
    placed: list[tuple[Source, _Item]] = []
    for item in sorted(items, key=lambda item: -item.odds):
        if item.odds < LISTED_ODDS:
            break
        taken = [at for at, other in placed if not item.may_overlap(other)]
        if place := _free_place(passage, item.finding.content, taken, item.finding.place):
            item.finding.confidence = min(item.finding.confidence, item.odds / (1 + item.odds))
            placed.append((place, item))
    placed.sort(key=lambda each: each[0])
    for field in {item.field for item in items}:
        listed = [item.finding for _, item in placed if item.field is field]
        if set(listed) != set(field.content):
            field.confidence = min(field.confidence, CORRECTED)
        field.content = listed


def _fields(finding: Finding, pointer: str = "") -> Iterator[tuple[str, Finding]]:
    if not isinstance(finding.content, dict):
        yield pointer, finding
        return
    for key, member in finding.content.items():
        yield from _fields(member, pointer + pointer_step(key))


def _values_of(field: Finding) -> Sequence[Finding]:
    return [] if field.content is None else [field] if field.is_scalar else field.content


def _is_taggable(field: Finding) -> bool:
    values = _values_of(field)
    is_plain = all(each.rules.keys() <= PLAIN_KEYWORDS for each in (field, *values))
    return is_plain and all(each.is_verbatim for each in values)


def _places(passage: Passage, value: str) -> Iterator[Source]:
    return (Source(at, at + len(value)) for at in passage.starts_of(value))


def _free_place(
    passage: Passage, value: str, taken: Sequence[Source], own: Source | None
) -> Source | None:
    """`own` is where the model marked it, if it did."""

    def is_free(place: Source) -> bool:
        return all(place.end <= at.start or at.end <= place.start for at in taken)

    return next(filter(is_free, [own] if own else _places(passage, value)), None)
