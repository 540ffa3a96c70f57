"""The sentence that a boolean or a choice rests on."""

import re

import numpy as np

from typedraft._documents.source import Source
from typedraft._extraction.findings import Finding, overlap, words_of
from typedraft._extraction.places import Places
from typedraft._extraction.similarity import TextIndex

LEAST_LIKENESS = 0.05


def find_evidence(root: Finding, places: Places) -> None:
    """In a listed record, it is the sentence of the record's other values. Elsewhere, it is the one
    that is worded most like the field and its value. If none is like them, there is none."""
    indexes: dict[tuple[Source, ...], TextIndex] = {}

    def sentence_for(name: str, node: Finding, sentences: list[Source]) -> Source | None:
        if len(sentences) <= 1:
            return next(iter(sentences), None)
        if (key := tuple(sentences)) not in indexes:
            indexes[key] = TextIndex([places.text[x.start : x.end] for x in sentences])
        words = [words_of(name), str(node.rules.get("description", ""))]
        words += [] if isinstance(node.content, bool) else [words_of(str(node.content))]
        likeness = indexes[key].similarities(" ".join(words))
        best, *later = sentences[int(np.argmax(likeness)) :][:2]
        is_heading = later and re.fullmatch(
            r"\S+( \S+){,3}(?<![.!?\d])", places.text[best.start : best.end]
        )
        found = Source(best.start, later[0].end) if is_heading else best
        return found if likeness.max() >= LEAST_LIKENESS else None

    def visit(name: str, node: Finding, own: list[Source]) -> None:
        if node.is_scalar and node.is_choice and node.content is not None:
            near = [x for x in places.sentences if not own or any(overlap(x, at) for at in own)]
            node.place = sentence_for(name, node, near) or (near[0] if own and near else None)
        for key, child in node.children.items():
            if node.is_list:
                visit(name, child, child.places or own)
            else:
                visit(f"{name}/{key}", child, own)

    visit("", root, [])
