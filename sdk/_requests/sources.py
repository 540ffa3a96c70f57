"""Picks the likeliest place in the text for each verbatim value. It depends on nothing but the
text and the values, so it is the same every time."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import islice

from typedraft._requests.result import Source
from typedraft.grammars.verbatim import Passage

MAX_PLACES = 1000
"""Of one value, that are compared."""
LABEL_CHARS = 40
"""How far before a value its field's name may stand, as in "Total due (EUR): 12.50"."""


def locate(passage: Passage, values: Mapping[str, str]) -> dict[str, Source]:
    """`values` are by JSON pointer, in the order of the output."""
    places = {
        value: [Source(at, at + len(value)) for at in islice(passage.starts_of(value), MAX_PLACES)]
        for value in set(values.values())
    }
    sources = {pointer: places[v][0] for pointer, v in values.items() if len(places[v]) == 1}
    taken = {offset for source in sources.values() for offset in range(source.start, source.end)}
    settled: defaultdict[str, list[Source]] = defaultdict(list)  # by the object or list
    for pointer, source in sources.items():
        settled[_parent(pointer)].append(source)
    previous = 0
    for pointer, value in values.items():
        if pointer not in sources:
            siblings = settled[_parent(pointer)]
            chosen = _likeliest(passage.text, pointer, places[value], siblings, previous, taken)
            sources[pointer] = chosen
            siblings.append(chosen)
            taken.update(range(chosen.start, chosen.end))
        previous = sources[pointer].end
    return {pointer: sources[pointer] for pointer in values}


def _likeliest(
    text: str,
    pointer: str,
    places: list[Source],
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
            places,
            key=lambda place: (is_taken(place), after_its_name(place), in_reading_order(place)),
        )
    if siblings and not steps[-1].isdecimal():
        return min(places, key=beside_its_siblings)
    return min(places, key=in_reading_order)


def _parent(pointer: str) -> str:
    return pointer.rpartition("/")[0]
