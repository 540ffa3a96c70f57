"""What there is to decide about a reading, with examples or an adapter to go by.

A source only proposes candidates, and says what it knows of them as features. The selector decides.
"""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from typedraft._documents.source import Source
from typedraft._extraction.findings import MODEL, Finding, overlap
from typedraft._extraction.places import Places

MOST_LOG_ODDS, CERTAIN = 10.0, 0.999


@dataclass(eq=False)
class Candidate:
    finding: Finding
    features: dict[str, float] = field(default_factory=dict)
    chance: float = 0.0


@dataclass(eq=False)
class Decision:
    """Which of some candidates a value is, or whether one candidate is an item of a list."""

    name: str
    """Of the field, as `Finding.fields` has it."""
    node: Finding
    """The value, or the list."""
    candidates: list[Candidate]
    """The model's own comes first, if it has one here."""
    record_places: Sequence[Source] = ()
    """Of the listed record that it is part of."""

    @property
    def kind(self) -> str:
        if not self.node.is_list:
            return "value"
        return "item" if self.candidates[0].finding.is_scalar else "record"

    def propose(self, content: Any, origin: str, place: Source | None = None) -> Candidate:
        """For a value. If it has been proposed before, that candidate."""
        for each in self.candidates:
            if each.finding.content == content:
                return each
        finding = replace(self.node, content=content, origin=origin, place=place)
        features = {origin: 1.0, "score": log_odds(1 - self.node.confidence)}
        self.candidates.append(Candidate(finding, features))
        return self.candidates[-1]


def decisions_of(root: Finding) -> list[Decision]:
    """With the model's own as their only candidates."""

    def own(node: Finding) -> list[Candidate]:
        features = {MODEL: 1.0, "sure": log_odds(node.confidence)}
        return [Candidate(node, features | ({"says null": 1.0} if node.content is None else {}))]

    decisions = []
    for name, node in root.fields():
        if node.is_scalar:
            decisions.append(Decision(name, node, own(node)))
        elif node.is_list:
            decisions += [Decision(name, node, own(item)) for item in node.content]
    about = {decision.node: decision for decision in decisions}
    for record in (x.candidates[0].finding for x in decisions if x.kind == "record"):
        for member in filter(about.__contains__, record.children.values()):
            about[member].record_places = record.places
    return decisions


def log_odds(chance: float) -> float:
    least = math.exp(-MOST_LOG_ODDS)
    return math.log(max(chance, least) / max(1 - chance, least))


def value_at(place: Source, node: Finding, places: Places, *, as_item: bool = False) -> Any:
    """The first reading of the place that the node could take, if any."""
    fits = (x for x in places.values_at(place) if node.admits([x] if as_item else x))
    return next(fits, None)


def propose_from_text(decisions: list[Decision], places: Places, tagged: Container[str]) -> None:
    """Null, and for a tagger to judge: a number or a date that a verbatim value cuts or holds, and
    that value less another's words."""
    placed = [
        (each.name, node)
        for each in decisions
        if (node := each.candidates[0].finding).is_scalar and node.place
    ]
    wholes = [place for place, each in places.spellings.items() if any(x.is_whole for x in each)]
    for decision in decisions:
        own = decision.candidates[0]
        node, place = own.finding, own.finding.place
        is_tagged = decision.name in tagged
        may_lack = decision.kind == "value" and (node.admits(None) or not node.is_required)
        if may_lack and (is_tagged or node.is_verbatim or node.is_choice):
            decision.propose(None, "null")
        if not node.is_scalar or node.content is None:
            continue
        if place is None:
            own.features["choice" if node.is_choice else "unplaced"] = 1.0
            continue
        rivals = [x for name, x in placed if name != decision.name and overlap(place, _place(x))]
        siblings = [x for x in decision.node.children.values() if x.place not in (None, place)]
        touched = [each for each in wholes if overlap(place, each)]
        own.features |= {
            "nested": float(any(overlap(place, _place(each)) for each in siblings)),
            "shared": float(bool(rivals)),
            "outranked": float(any(x.confidence > node.confidence for x in rivals)),
            "cuts": float(any(x.start < place.start or place.end < x.end for x in touched)),
        }
        if decision.kind == "value" and is_tagged and node.is_verbatim:
            for origin, other in _nearby(place, touched, rivals, places):
                if (content := value_at(other, node, places)) is not None:
                    decision.propose(content, origin, other)
    _describe_records(decisions)


def _nearby(
    place: Source, touched: list[Source], rivals: list[Finding], places: Places
) -> Iterator[tuple[str, Source]]:
    if touched:
        yield "parser", touched[0]
    for rival in map(_place, rivals):
        for start, end in ((place.start, rival.start), (rival.end, place.end)):
            rest = places.text[start:end]
            start, end = start + len(rest) - len(rest.lstrip()), start + len(rest.rstrip())
            if places.passage.is_stretch(start, end):
                yield "neighbour", Source(start, end)


def _describe_records(decisions: list[Decision]) -> None:
    """A record that takes a single field's place, as a bill's total does if it is an item too,
    shows that the list has overrun. One item may well be all that there is to a total."""
    singles = [x.node.place for x in decisions if "*" not in x.name and x.node.place]
    features = {
        each.node: each.candidates[0].features for each in decisions if each.kind == "value"
    }
    overrun: set[Finding] = set()
    for decision in (each for each in decisions if each.kind == "record"):
        own, record = decision.candidates[0].features, decision.candidates[0].finding
        collides = any(overlap(single, place) for single in singles for place in record.places)
        if collides and record is not decision.node.content[0]:
            overrun.add(decision.node)
        own["echoes"] = float(record.confidence < CERTAIN and _echoes(record, decision.node))
        own["overrun"] = float(decision.node in overrun and record.confidence < CERTAIN)
        members = [features[each] for each in record.children.values() if each in features]
        own["outranked"] = sum(each.get("outranked", 0) for each in members) / max(len(members), 1)


def _echoes(record: Finding, listed: Finding) -> bool:
    """Whether it rests on no place but those of an earlier record."""
    earlier, own = listed.content[: listed.content.index(record)], {*record.places}
    return bool(own) and any(own <= {*each.places} for each in earlier)


def _place(node: Finding) -> Source:
    assert node.place
    return node.place
