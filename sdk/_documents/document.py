"""A document's text, and where each word of it stands on its pages."""

import json
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

from typedraft._documents.source import Box, Source


class Word(NamedTuple):
    start: int
    end: int
    page: int
    box: Box
    confidence: float
    """The OCR's, or 1."""


class Page(NamedTuple):
    """How to draw it again."""

    part: int
    """Counted over the PDFs and pictures in the file, which may be a mail with several."""
    number: int
    """In that part, from 0."""
    turns: int
    """Quarter turns to the left that make it upright."""


@dataclass(frozen=True)
class Document:
    """What `read` has found in a file. `extract` takes it in place of a text."""

    text: str
    unread: list[str] = field(default_factory=list)
    """A sentence for each part that was not read."""
    name: str = ""
    words: list[Word] = field(default_factory=list, repr=False)
    pages: list[Page] = field(default_factory=list, repr=False)

    def located(self, source: Source) -> Source:
        """With its page, and its boxes there."""
        if not (words := self._words_at(source)):
            return source
        own = [word for word in words if word.page == words[0].page]
        boxes = []
        for _, line in groupby(own, lambda x: self.text.count("\n", own[0].start, x.start)):
            lefts, tops, rights, bottoms = zip(*(_part_of(x, source) for x in line), strict=True)
            left, top, right, bottom = (
                round(each, 4) for each in (min(lefts), min(tops), max(rights), max(bottoms))
            )
            boxes.append((left, top, right, bottom))
        return replace(source, page=words[0].page, boxes=tuple(boxes))

    def legibility(self, source: Source) -> float:
        """The OCR's confidence in the least sure of its words."""
        return min((word.confidence for word in self._words_at(source)), default=1.0)

    def _words_at(self, source: Source) -> list[Word]:
        first = bisect_right(self.words, source.start, key=lambda word: word.end)
        return self.words[first : bisect_left(self.words, source.end, key=lambda word: word.start)]


def dumps(document: Document) -> str:
    return json.dumps(vars(document))


def loads(stored: str) -> Document:
    fields = json.loads(stored)
    words = [Word(a, b, page, tuple(box), sure) for a, b, page, box, sure in fields["words"]]
    return Document(**fields | {"words": words, "pages": [Page(*x) for x in fields["pages"]]})


def text_in(stored: str) -> str:
    """It is stored first, and the words after it take far longer to parse."""
    return str(json.JSONDecoder().raw_decode(stored, len('{"text": '))[0])


def _part_of(word: Word, source: Source) -> Box:
    left, top, right, bottom = word.box
    step = (right - left) / (word.end - word.start)
    before, after = max(source.start - word.start, 0), max(word.end - source.end, 0)
    return left + step * before, top, right - step * after, bottom
