"""Picks the likeliest place in the text for each verbatim value. It depends on nothing but the
text and the values, so it is the same every time."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence

from typedraft._documents.source import Source
from typedraft.grammars.verbatim import Passage

MAX_PLACES, NEAREST = 1000, 8
"""Of a single field's places, so many are compared, and of an item's, so many on either side."""
LABEL_CHARS = 40
"""How far before a value its field's name may stand, as in "Total due (EUR): 12.50"."""


def locate(passage: Passage, values: Mapping[str, str]) -> dict[str, Source]:
    """`values` are by JSON pointer, in the order of the output."""
    places = {
        value: [Source(at, at + len(value)) for at in passage.starts_of(value)]
        for value in set(values.values())
    }
    return choose_places(passage.text, {pointer: places[v] for pointer, v in values.items()})


def choose_places(text: str, places: Mapping[str, Sequence[Source]]) -> dict[str, Source]:
    """Each value's own come in the order of the text."""
    sources = {pointer: own[0] for pointer, own in places.items() if len(own) == 1}
    taken = {offset for source in sources.values() for offset in range(source.start, source.end)}
    settled: defaultdict[str, list[Source]] = defaultdict(list)  # by the object or list
    for pointer, source in sources.items():
        settled[_parent(pointer)].append(source)
    members: defaultdict[str, list[Sequence[Source]]] = defaultdict(list)
    for pointer, own in places.items():
        members[_parent(pointer)].append(own)
    ends: defaultdict[str, int] = defaultdict(int)  # of what each outermost list has had so far
    for pointer, own in places.items():
        outermost, *within = re.split(r"/\d+(?=/|$)", pointer)
        outermost = outermost if within else ""
        if pointer not in sources:
            siblings = settled[_parent(pointer)]
            if within and within[-1] and not siblings:
                own = _beside_most(
                    text, _near(own, ends[outermost]), members[_parent(pointer)], ends[outermost]
                )
            sources[pointer] = _likeliest(text, pointer, own, siblings, ends[outermost], taken)
            siblings.append(sources[pointer])
            taken.update(range(sources[pointer].start, sources[pointer].end))
        ends[outermost] = sources[pointer].end
    return {pointer: sources[pointer] for pointer in places}


def _near(places: Sequence[Source], offset: int) -> list[Source]:
    at = bisect_left(places, Source(offset, 0))
    return [
        *places[: min(NEAREST, max(0, at - NEAREST))],
        *places[max(0, at - NEAREST) : at + NEAREST],
    ]


def _beside_most(
    text: str, places: list[Source], members: list[Sequence[Source]], previous: int
) -> list[Source]:
    """Of the places of a record's first member, those with its other members nearest."""

    def spread(place: Source) -> tuple[bool, int]:
        def lines_to(other: Source) -> int:
            return text.count("\n", *sorted((other.start, place.start)))

        at = [bisect_left(own, place) for own in members]
        nearest = (own[max(0, n - 1) : n + 1] for own, n in zip(members, at, strict=True))
        return place.start < previous, sum(min(map(lines_to, own)) for own in nearest)

    least = min(map(spread, places))
    return [place for place in places if spread(place) == least]


def _likeliest(
    text: str,
    pointer: str,
    places: Sequence[Source],
    siblings: list[Source],
    previous: int,
    taken: set[int],
) -> Source:
    """A single field stands after its name, an item after the item before it, and a member of a
    listed record beside the record's other members. A place that is `taken` is a last resort."""
    steps = pointer.split("/")
    words = [word.lower() for word in re.findall(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+", steps[-1])]

    def is_taken(place: Source) -> bool:
        return place.start in taken or place.end - 1 in taken

    def in_reading_order(place: Source) -> tuple[bool, bool, int]:
        return is_taken(place), place.start < previous, place.start

    def after_its_name(place: Source) -> tuple[int, int]:
        before = text[max(0, place.start - LABEL_CHARS) : place.start].lower()
        gaps = [len(before) - before.rfind(word) - len(word) for word in words if word in before]
        return -len(gaps), min(gaps, default=0)

    def beside_its_siblings(place: Source) -> tuple[bool, int, bool, bool, int]:
        gaps = (text[min(s.end, place.end) : max(s.start, place.start)] for s in siblings)
        gap = min(gaps, key=lambda gap: (gap.count("\n"), len(gap)))
        is_inside = any(s.start < place.end and place.start < s.end for s in siblings)
        return is_inside, gap.count("\n"), is_taken(place), place.start < previous, len(gap)

    if not any(step.isdecimal() for step in steps):
        return min(
            places[:MAX_PLACES],
            key=lambda place: (is_taken(place), after_its_name(place), in_reading_order(place)),
        )
    is_member = siblings and not steps[-1].isdecimal()
    near = _near(places, siblings[0].start if is_member else previous)
    return min(near, key=beside_its_siblings) if is_member else min(near, key=in_reading_order)


def _parent(pointer: str) -> str:
    return pointer.rpartition("/")[0]
