"""Splits a long text at its natural breaks, into parts that overlap."""

import re
from collections.abc import Callable, Iterator

from typedraft._documents.source import Source
from typedraft.grammars.verbatim import Passage

_SENTENCE_END = r"""(?<!\b[A-Z])(?<!\b[A-Z][a-z])[.!?]["')\]]*\s+(?![a-z])|[\u3002\uff01\uff1f]"""
BREAKS = [
    re.compile(each) for each in (r"\n\s*\n", rf"\n|{_SENTENCE_END}", r"[,;:]\s|\u3001", r"\s")
]
"""The best first: between paragraphs, between lines or sentences, clauses, and words."""
WHOLE_SENTENCES = 2
"""So many of them cut no sentence."""
OVERLAP_SHARE = 0.3
"""The most of a part that the next one reads again."""
LONGEST_ATOM = 64


def split(text: str, reach: Callable[[int], int], *, overlapping: bool = True) -> Iterator[Source]:
    """`reach` says where a part may end at the latest, given its start."""
    start = _past_blanks(text, 0)
    last = len(text.rstrip())
    while (limit := max(reach(start), start + 1)) < last:
        end, cuts_a_sentence = _end(text, start, limit)
        yield Source(start, start + len(text[start:end].rstrip()))
        start = _next_start(text, start, end, cuts_a_sentence) if overlapping else end
        start = _past_blanks(text, start)
    yield Source(start, max(last, start))


def _end(text: str, start: int, limit: int) -> tuple[int, bool]:
    for rank, pattern in enumerate(BREAKS):
        earliest = start + (limit - start) // (4 if rank else 2)
        if ends := [found.end() for found in pattern.finditer(text, earliest, limit + 1)]:
            return ends[-1], rank >= WHOLE_SENTENCES
    return _atom_edge(text, start, limit), True


def _next_start(text: str, start: int, end: int, cuts_a_sentence: bool) -> int:
    """It goes back by whole sentences, and where the part ends within one, by whatever it can."""
    earliest = end - int(OVERLAP_SHARE * (end - start))
    last = start + len(text[start:end].rstrip())
    for pattern in BREAKS[1 : None if cuts_a_sentence else WHOLE_SENTENCES]:
        if (found := pattern.search(text, earliest, end)) and found.end() < last:
            return found.end()
    return _atom_edge(text, start, earliest) if cuts_a_sentence else end


def _atom_edge(text: str, start: int, limit: int) -> int:
    """The last up to `limit`, or if a word is longer than the part, `limit` itself."""
    edge = start
    for atom in Passage(text[start : limit + LONGEST_ATOM]).words:
        if edge + len(atom) > limit:
            break
        edge += len(atom)
    return edge if edge > start else limit


def _past_blanks(text: str, start: int) -> int:
    found = re.compile(r"\S").search(text, start)
    return found.start() if found else len(text)
