"""Lowers the confidence of values that the text makes doubtful. It changes none of them."""

from itertools import pairwise
from statistics import fmean

from typedraft._extraction.findings import Finding, overlap

SHARED = 0.5
"""Of two fields that rest on one place in the text, as a rule only one is right."""
UNPLACED = 0.75
"""A value that stands nowhere in the text may have been worked out, or made up."""


def weigh_doubts(root: Finding) -> None:
    placed = [(x.place, x) for _, x in _scalars(root) if x.place and not x.is_choice]
    placed.sort(key=lambda each: each[0])
    shared = {x for (a, one), (b, other) in pairwise(placed) if overlap(a, b) for x in (one, other)}
    for node in shared:
        node.confidence *= SHARED
    for _, node in _scalars(root):
        if not (node.place or node.is_choice or isinstance(node.content, bool | None)):
            node.confidence *= UNPLACED
    _spread(root, 1.0)


def _scalars(root: Finding) -> list[tuple[str, Finding]]:
    return [(pointer, node) for pointer, node in root.walk() if node.is_scalar]


def _spread(node: Finding, outer: float) -> None:
    """A value in a listed record is right only if the record is one. A list or a record is as sure
    as its parts are on average."""
    going_on = 1.0
    for child in node.children.values():
        members = [x.confidence for _, x in _scalars(child) if x.content is not None]
        if node.is_list and not child.is_scalar and members:
            # Once a model has run past a list's end, it does not come back.
            going_on = min(going_on, fmean(members))
        _spread(child, outer * going_on)
    parts = [child.confidence for child in node.children.values()]
    node.confidence = fmean(parts) if parts else outer * node.confidence
