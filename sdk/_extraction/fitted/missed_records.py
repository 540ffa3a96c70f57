"""Puts the taggers' finds together as records that the model has missed."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from typedraft._documents.source import Source
from typedraft._extraction.findings import Finding, overlap
from typedraft._extraction.fitted.candidates import Candidate, Decision, log_odds, value_at
from typedraft._extraction.places import Places

LEAST_CHANCE = 0.05
FAR = 1.5
"""What the log of the lines between two members of a record takes off the log odds."""


def missed_records(
    name: str, listed: Finding, tags: Mapping[str, Mapping[Source, float]], places: Places
) -> Iterator[Decision]:
    """`tags` has each member's chances, the best first. A record grows from a place of its first
    member that needs a value, and is shaped like the model's first."""
    shape = listed.content[0].content
    needed = [key for key, x in shape.items() if x.is_required and not x.admits(None)]
    if not needed or not all(key in tags and shape[key].is_scalar for key in needed):
        return
    first = needed[0]
    taken = [x.place for record in listed.content if (x := record.children.get(first)) and x.place]
    starts = [*taken, *(place for place, chance in tags[first].items() if chance > 0.5)]

    def lines(one: Source, other: Source) -> int:
        return places.text.count("\n", *sorted((one.start, other.start)))

    def member(key: str, place: Source, chance: float) -> Finding:
        content = value_at(place, shape[key], places)
        return _member(shape[key], content, place, chance)

    def beside(key: str, anchor: Source, used: list[Source]) -> Finding:
        """The best free place that no other record is nearer to, or null if that is likelier."""
        best, least = _member(shape[key], None, None, 0.5), -math.inf if key in needed else -1.0
        for place, chance in tags.get(key, {}).items():
            distance = lines(anchor, place)
            score = log_odds(chance) - FAR * math.log1p(distance) ** 2
            is_free = not any(overlap(place, other) for other in used)
            if score > least and is_free and all(distance <= lines(x, place) for x in starts):
                found = member(key, place, 1 / (1 + math.exp(-score)))
                best, least = (best, least) if found.content is None else (found, score)
        return best

    for anchor, chance in tags[first].items():
        if chance < LEAST_CHANCE or any(overlap(anchor, other) for other in taken):
            continue
        members, used = {first: member(first, anchor, chance)}, [*taken, anchor]
        for key in sorted(shape.keys() - {first}, key=lambda key: (key not in needed, key)):
            members[key] = beside(key, anchor, used)
            used += members[key].places
        content = {key: members[key] for key in shape}
        record = replace(listed.content[0], content=content, origin="tagger", span=None)
        if listed.admits([*listed.value, record.value]):
            taken = used
            features = {"tagger": 1.0, "first tag": log_odds(chance)}
            yield Decision(name, listed, [Candidate(record, features)])


def _member(like: Finding, content: object, place: Source | None, chance: float) -> Finding:
    return replace(
        like, content=content, place=place, confidence=chance, origin="tagger", span=None
    )
