"""Where a value stands in a text: as it is, in other typography, or spelled in another way."""

import json
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import Any

from typedraft._calls.sources import choose_places
from typedraft._documents.source import Source
from typedraft._extraction.findings import ExactNumber, Finding
from typedraft._extraction.parts import BREAKS
from typedraft.grammars.schema.decimals import is_decimal_text
from typedraft.grammars.schema.validation import identity
from typedraft.grammars.spellings import table
from typedraft.grammars.spellings.found import KINDS, Kind
from typedraft.grammars.spellings.scan import InContext, scan
from typedraft.grammars.verbatim import Passage

WRAPPED_CHARS = 60
SOFT_HYPHEN = "\xad"
PLAIN_SIGNS = str.maketrans("\u2018\u2019\u02bc\u201c\u201d\u2010\u2013\u2014\u2212", "'''\"\"----")
_PIECE = re.compile(r"(?P<broken>(?<=\w)-[ \t]*\r?\n\s*(?=\w))|(?P<blank>\s+)|.[\u0300-\u036f]*")


class Places:
    def __init__(self, text: str, locale: str | None = None) -> None:
        self.text, self.passage, self.locale = text, Passage(text), locale
        self._of = cache(self._search)

    def of(self, node: Finding) -> Sequence[Source]:
        """A choice need be no word of the text, so it has none."""
        if node.content is None or node.is_choice or not node.is_scalar:
            return ()
        if is_decimal_text(node.rules):
            return self._spelling(node.content)
        return self.of_value(node.content, literally=node.is_verbatim)

    def of_value(self, value: Any, *, literally: bool = False) -> Sequence[Source]:
        return self._of(value, literally) if isinstance(value, str) else self._spelling(value)

    def widened(self, place: Source) -> Source:
        """To whole words, as from 2 to 2x."""
        edges = self._word_edges
        return Source(
            edges[bisect_right(edges, place.start) - 1], edges[bisect_left(edges, place.end)]
        )

    @cached_property
    def _word_edges(self) -> list[int]:
        return [*accumulate(map(len, self.passage.words), initial=0)]

    def values_at(self, place: Source) -> Iterator[Any]:
        """The stretch itself, and then what it may mean."""
        yield self.text[place.start : place.end]
        for each in self.spellings.get(place, ()):
            for form in (x for reading in each.readings for x in reading.forms + reading.completed):
                yield form  # a Decimal takes the string
                if each.spelling.kind == "number":
                    yield json.loads(form, parse_float=ExactNumber)

    @cached_property
    def spellings(self) -> dict[Source, list[InContext]]:
        found = defaultdict(list)
        for each in scan(self.text, KINDS, self.locale):
            if not (each.is_fragment or each.spelling.is_for_integers):
                found[Source(each.spelling.start, each.spelling.end)].append(each)
        return found

    @cached_property
    def sentences(self) -> list[Source]:
        """A line break that only wraps a sentence does not end it."""
        breaks = (x.end() for x in BREAKS[1].finditer(self.text) if not self._wraps(x.start()))
        pieces = ((a, self.text[a:b]) for a, b in pairwise([0, *breaks, len(self.text)]))
        return [
            Source(start + len(piece) - len(piece.lstrip()), start + len(piece.rstrip()))
            for start, piece in pieces
            if piece.strip()
        ]

    def _wraps(self, at: int) -> bool:
        line = self.text[self.text.rfind("\n", 0, at) + 1 : at]
        return self.text[at] == "\n" and len(line) > WRAPPED_CHARS and line[-1] not in ".!?:"

    def _search(self, value: str, literally: bool) -> list[Source]:
        exact = [Source(at, at + len(value)) for at in self.passage.starts_of(value)]
        spelled = () if literally or not value[-1:].isalnum() else self._spelling(value)
        return sorted({*exact, *spelled}) or self._alike(value)

    def _spelling(self, value: Any) -> Sequence[Source]:
        form = (value if isinstance(value, str) else json.dumps(value)).removeprefix("-")
        if not re.match(r"P?T?\d", form):
            return ()
        keys = ((kind, table.identity(kind, form)) for kind in KINDS)
        return sorted({place for key in keys for place in self._by_meaning.get(key, ())})

    @cached_property
    def _by_meaning(self) -> dict[tuple[Kind, object], list[Source]]:
        found = defaultdict(list)
        for place, spellings in self.spellings.items():
            for each in (x.spelling for x in spellings):
                for form in ((x.forms + x.completed)[0] for x in each.readings):
                    found[each.kind, table.identity(each.kind, form.removeprefix("-"))].append(
                        place
                    )
        return found

    def _alike(self, value: str) -> list[Source]:
        """The stretches that differ only in case, blanks, quotes, ligatures and broken words."""
        folded, edges = self._folded
        wanted = _fold(value.strip())[0].replace(SOFT_HYPHEN, "")
        signs = (f"[-{SOFT_HYPHEN}]" if char == "-" else re.escape(char) for char in wanted)
        matches = re.finditer(f"{SOFT_HYPHEN}?".join(signs), folded) if wanted else ()
        places = (Source(edges[found.start()][0], edges[found.end() - 1][1]) for found in matches)
        return [place for place in places if self.passage.is_stretch(place.start, place.end)]

    @cached_property
    def _folded(self) -> tuple[str, list[tuple[int, int]]]:
        return _fold(self.text)


def _fold(text: str) -> tuple[str, list[tuple[int, int]]]:
    """With the start and end in `text` of each of its characters."""
    pieces, edges = [], []
    for found in _PIECE.finditer(text):
        plain = unicodedata.normalize("NFKC", found[0]).casefold().translate(PLAIN_SIGNS)
        pieces.append(SOFT_HYPHEN if found["broken"] else " " if found["blank"] else plain)
        edges += [found.span()] * len(pieces[-1])
    return "".join(pieces), edges


def ground(finding: Finding, places: Places) -> None:
    """Leaves out what the model has made up or said too often, and gives the rest places."""
    _stands(finding, places)
    nodes = {pointer: node for pointer, node in finding.walk() if places.of(node)}
    options = {p: [node.place] if node.place else places.of(node) for p, node in nodes.items()}
    for pointer, place in choose_places(places.text, options).items():
        nodes[pointer].place = place
        if nodes[pointer].is_verbatim:
            nodes[pointer].content = places.text[place.start : place.end]


def _stands(node: Finding, places: Places) -> bool:
    if node.is_verbatim and not places.of(node):
        node.content, node.confidence, node.origin = None, min(1 - node.confidence, 0.5), "null"
        return False
    standing = [child for child in node.children.values() if _stands(child, places)]
    if node.is_list:
        repeats = are_repeats([_copied(item) for item in standing], places)
        kept = [item for item, is_repeat in zip(standing, repeats, strict=True) if not is_repeat]
        node.content = kept if len(kept) >= node.rules.get("minItems", 0) else standing
    return True


def _copied(item: Finding) -> tuple[Any, list[Any]]:
    scalars = (x for _, x in item.walk() if x.is_scalar and not x.is_choice)
    return item.value, [each.content for each in scalars if each.content is not None]


def are_repeats(items: Sequence[tuple[Any, list[Any]]], places: Places) -> list[bool]:
    """For each item, with the values that it copies: whether the text has run out of room for it.

    Two items may share a place, such as a bill's date, but not all of them. So the room is that of
    the item's commonest string, or of all its numbers together. One that stands nowhere has any.
    """
    seen: Counter[Any] = Counter()
    counts, repeats = Counter(identity(item) for item, _ in items), []
    for item, values in items:
        seen[key := identity(item)] += 1
        words = [len(places.of_value(x)) for x in values if isinstance(x, str)]
        numbers = [len(places.of_value(x)) for x in values if not isinstance(x, str)]
        room = max([*words, min(numbers, default=0)])
        is_spare = any(words) and seen[key] > room
        repeats.append(is_spare and not _is_counted(counts[key], values, places))
    return repeats


def _is_counted(count: int, values: list[Any], places: Places) -> bool:
    """Whether the text says how many there are, as in "2 x Latte", and no field of theirs does."""
    starts = (x.start for value in values if isinstance(value, str) for x in places.of_value(value))
    lines = {places.text.count("\n", 0, start) for start in starts}
    counted = (places.text.count("\n", 0, place.start) for place in places.of_value(count))
    return str(count) not in map(str, values) and not lines.isdisjoint(counted)
