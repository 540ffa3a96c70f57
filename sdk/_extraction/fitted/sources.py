"""The sources of candidates that are fitted to labelled texts.

A model knows what words mean, but slips at a value's edges, and among numbers that look alike. A
tagger knows only looks and labels, and slips elsewhere. Among dozens of options, which examples are
worded like the text says more than a small model does.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice, takewhile
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from typedraft._documents.source import Source
from typedraft._extraction.findings import MODEL, Finding, overlap, words_of
from typedraft._extraction.fitted.candidates import Candidate, Decision, log_odds, value_at
from typedraft._extraction.fitted.missed_records import missed_records
from typedraft._extraction.fitted.span_features import Stretches
from typedraft._extraction.fitted.tagger import TaggedText, Tagger
from typedraft._extraction.places import Places
from typedraft._extraction.similarity import TextIndex

FITTED_CHARS, FITTED_ROWS = 100_000, 2000
"""The first examples are learnt from, up to so many."""
PROPOSED, LEAST_CHANCE = 3, 0.02
"""A source proposes its best few for a value, and none that is less likely than this."""
RIDGE = 0.3
USUALLY, FEW_VALUES = 0.75, 40
"""A tagger of few values knows too little to empty a list that the examples usually fill."""


@dataclass(frozen=True)
class Example:
    places: Places
    label: Finding
    """With its places."""


class Wording:
    """A ridge regression from a text's wording to one field's options. Each option's name counts as
    one more example of it."""

    def __init__(self, rows: Sequence[tuple[str, Sequence[Any]]], options: Sequence[Any]) -> None:
        rows = [*rows, *((words_of(str(option)), [option]) for option in options)]
        self._options, self._index = options, TextIndex([text for text, _ in rows])
        alike = np.array([self._likeness(text) for text, _ in rows])
        labels = np.array([[option in values for option in options] for _, values in rows], float)
        self._usual = labels.mean(0)
        inverse = np.linalg.inv(alike + RIDGE * np.eye(len(rows)))
        weights = inverse @ (centred := labels - self._usual)
        # Wording counts as far as it foretells each example from the others.
        foretold = (centred - weights / inverse.diagonal()[:, None])[: -len(options)]
        skill = (foretold * centred[: len(foretold)]).sum() / ((foretold**2).sum() + 1)
        self._weights = max(skill, 0) * weights

    def chances(self, text: str) -> dict[Any, float]:
        """Of each option, roughly, the best first."""
        fits = self._usual + self._likeness(text) @ self._weights
        return {self._options[index]: float(fits[index]) for index in np.argsort(-fits)}

    def _likeness(self, text: str) -> NDArray[np.float64]:
        """The square counts pieces of words that come together."""
        cosines = self._index.similarities(text)
        return (cosines + cosines**2) / 2


@dataclass(frozen=True)
class FittedSources:
    taggers: Mapping[str, Tagger] = field(default_factory=dict)
    wordings: Mapping[str, Wording] = field(default_factory=dict)
    """Both by the field's name."""

    @classmethod
    def fit(cls, examples: Sequence[Example]) -> Self:
        sizes = accumulate(len(each.places.text) for each in examples[:FITTED_ROWS])
        examples = examples[: len([*takewhile(lambda size: size <= FITTED_CHARS, sizes)])]
        fields: defaultdict[str, defaultdict[int, list[Finding]]]
        fields = defaultdict(lambda: defaultdict(list))
        for number, example in enumerate(examples):
            for name, node in example.label.fields():
                fields[name][number].append(node)
        stretches = [Stretches(example.places.text) for example in examples]
        taggers, wordings = {}, {}
        for name, nodes in fields.items():
            values = [_values_in(nodes[number]) for number in range(len(examples))]
            every = [value for own in values for value in own]
            if every and all(value.is_choice for value in every):
                options = [*{x.content: None for x in every}, *every[0].rules.get("enum", ())]
                labels = [[x.content for x in own] for own in values]
                rows = [(x.places.text, own) for x, own in zip(examples, labels, strict=True)]
                if len(every) >= len(
                    options := [x for x in dict.fromkeys(options) if x is not None]
                ):
                    wordings[name] = Wording(rows, options)
            elif every:
                is_list = "*" in name or any(x.is_list for own in nodes.values() for x in own)
                tagged = [*map(_tagged, [name] * len(values), examples, stretches, values)]
                if tagger := Tagger.fit(tagged, is_list=is_list):
                    taggers[name] = tagger
        return cls(taggers, wordings)

    def propose(self, root: Finding, decisions: list[Decision], places: Places) -> None:
        stretches = Stretches(places.text) if self.taggers else None
        likely: defaultdict[str, dict[str, Mapping[Source, float]]] = defaultdict(dict)
        for name, tagger in self.taggers.items():
            assert stretches
            own = [each for each in decisions if each.name == name and each.kind != "record"]
            chances = _Chances(tagger, stretches, places)
            owner, _, member = name.rpartition("/")
            likely[owner][member] = chances.likely
            for decision in own:
                chances.describe(decision, own)
            lists = [node for each, node in root.fields() if each == name and node.is_list]
            decisions += chances.missed_items(name, lists, own) if lists else []
            if tagger.values < FEW_VALUES and tagger.filled >= USUALLY:
                for node in lists:
                    node.rules = {"minItems": 1, **node.rules}
        for name, wording in self.wordings.items():
            fits = wording.chances(places.text)
            for decision in (x for x in decisions if x.name == name and x.kind != "record"):
                for option in [*fits][: PROPOSED * (decision.kind == "value")]:
                    if decision.node.admits(option):
                        decision.propose(option, "wording")
                for each in decision.candidates:
                    chance = fits.get(each.finding.content, 1 - sum(fits.values()))
                    each.features["fit"] = math.log(max(chance, 0) + LEAST_CHANCE)
        _compare_items(decisions)
        _tag_records(decisions)
        for name, node in root.fields():
            if node.is_list and node.content and isinstance(node.content[0].content, dict):
                decisions += missed_records(name, node, likely[f"{name}/*"], places)


class _Chances:
    """What one tagger makes of one text."""

    def __init__(self, tagger: Tagger, stretches: Stretches, places: Places) -> None:
        self._tagger, self._stretches, self._places = tagger, stretches, places
        found = tagger.chances(stretches)
        self._null = found.pop(None, None)
        self._at = {x: p for x, p in sorted(found.items(), key=lambda each: -each[1]) if x}
        self.likely = {place: p for place, p in self._at.items() if p >= LEAST_CHANCE}

    def describe(self, decision: Decision, field: Sequence[Decision]) -> None:
        """`field` has all the decisions about the same field."""
        own, text = decision.candidates[0].finding, self._places.text
        if own.place and not self._sees(self._places.widened(own.place)):
            return  # it is longer than any that the tagger can see, which so knows nothing of it
        if decision.kind == "value":
            others = [x.node.place for x in field if x is not decision and x.node.place]
            free = (x for x in self.likely if not any(overlap(x, other) for other in others))
            nearest = (
                x
                for x in free
                if _lines(x, decision, text) <= min(_lines(x, y, text) for y in field)
            )
            for place in islice(nearest, PROPOSED):
                if (content := value_at(place, decision.node, self._places)) is not None:
                    decision.propose(content, "tagger", place)
        for each in decision.candidates:
            if each.finding.content is not None:
                each.features |= self._features(each.finding, decision.name)
                if "*" in decision.name and decision.kind == "value":
                    each.features["far"] = math.log1p(_lines(each.finding.place, decision, text))
            elif self._null is not None:
                each.features |= {"tag": self._log_odds(self._null)}

    def missed_items(self, name: str, lists: list[Finding], own: list[Decision]) -> list[Decision]:
        """Each is offered to the list whose items stand nearest."""
        listed, missed = [each.candidates[0].finding.content for each in own], []
        for place in self.likely:
            home = min(
                lists,
                key=lambda x: min((abs(p.start - place.start) for p in x.places), default=math.inf),
            )
            content = value_at(place, home, self._places, as_item=True)
            if content is not None and content not in listed:
                listed.append(content)
                item = Finding(content, place=place, origin="tagger")
                words = math.log(len(str(content).split()) or 1)
                features = {"tagger": 1.0, "words": words} | self._features(item, name)
                missed.append(Decision(name, home, [Candidate(item, features)]))
        return missed

    def _sees(self, place: Source) -> bool:
        stretches = self._stretches
        return bool(((stretches.starts == place.start) & (stretches.ends == place.end)).any())

    def _features(self, finding: Finding, name: str) -> dict[str, float]:
        """A record's member is judged where it stands, and any other value wherever it does."""
        places = [finding.place] if "*" in name else self._places.of_value(finding.content)
        chances = [self._at.get(self._places.widened(place), 0.0) for place in places if place] or [
            0.0
        ]
        chance = max(chances) if self._tagger.is_list else min(sum(chances), 1)
        return {"tag": self._log_odds(chance)}

    def _log_odds(self, chance: float) -> float:
        """A tagger that has learnt from few values may well meet one that is unlike them all."""
        unlike_all = 0.2 / self._tagger.values
        return log_odds(min(chance + unlike_all, 1 - unlike_all))


def _tag_records(decisions: Sequence[Decision]) -> None:
    """By their members' best candidates, and by the model's own for the first, which as a rule
    names the record."""
    members = {each.candidates[0].finding: each.candidates for each in decisions}
    for record in (each.candidates[0] for each in decisions if each.kind == "record"):
        inside = (members.get(node, ()) for _, node in record.finding.walk())
        tags = [[x.features["tag"] for x in each if "tag" in x.features] for each in inside]
        if tags := [*filter(None, tags)]:
            record.features |= {"tag": statistics.fmean(map(max, tags)), "first tag": tags[0][0]}


def _compare_items(decisions: Sequence[Decision]) -> None:
    """Items whose places overlap are rivals, in one list or in two."""
    items = [(x.name, x.candidates[0]) for x in decisions if x.kind == "item"]
    tagged = [(name, x, x.finding.place) for name, x in items if "tag" in x.features]
    for name, item, place in tagged:
        rivals = [x for x in tagged if place and x[2] and overlap(place, x[2])]
        tags = [rival.features["tag"] for _, rival, _ in rivals]
        item.features["beaten"] = max(tags) - item.features["tag"] if tags else 0.0
        if item.finding.origin != MODEL:
            written = (at for own, x, at in rivals if own != name and x.finding.origin == MODEL)
            item.features["cuts"] = float(any(at != place for at in written))


def _lines(place: Source | None, decision: Decision, text: str) -> int:
    """Between a place and the rest of the record that the decision is about."""
    others = [x for x in decision.record_places if x != decision.node.place] if place else []
    return min(
        (text.count("\n", *sorted((x.start, place.start))) for x in others if place), default=0
    )


def _values_in(nodes: Sequence[Finding]) -> list[Finding]:
    scalars = (x for node in nodes for x in (node.content if node.is_list else [node]))
    return [each for each in scalars if each.is_scalar and each.content is not None]


def _tagged(
    name: str, example: Example, stretches: Stretches, values: Sequence[Finding]
) -> TaggedText:
    """A record's member stands beside the others. Any other value is right wherever it stands."""
    widened = example.places.widened
    if "*" in name:
        return TaggedText(stretches, [widened(x.place) for x in values if x.place], len(values))
    places = [widened(place) for value in values for place in example.places.of(value)]
    return TaggedText(stretches, places, len({value.content for value in values}))
