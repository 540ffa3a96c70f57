"""Joins what the parts of one text have found into one value."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from typedraft._documents.source import Source
from typedraft._extraction.findings import Finding, overlap, single_values
from typedraft.grammars.schema.validation import identity

FORCED = 0.25
"""What is left of the confidence in a value that no part had offered."""


def merge(findings: Sequence[Finding]) -> Finding:
    """`findings` are in the order of their parts. A null says only that a part has no answer."""
    answers = [each for each in findings if each.content is not None]
    if not answers:
        return min(findings, key=lambda each: each.confidence)
    surest = max(answers, key=lambda each: each.confidence)
    alike = [each for each in answers if each.kind == surest.kind]
    if isinstance(surest.content, dict) and all(isinstance(x.content, dict) for x in alike):
        keys = dict.fromkeys(key for each in (surest, *alike) for key in each.content)
        members = {key: merge([x.content[key] for x in alike if key in x.content]) for key in keys}
        return _holding(surest, members)
    if surest.is_list:
        lists = [each.content for each in alike if isinstance(each.content, list)]
        return _holding(surest, _unique(_joined(lists), surest.rules))
    # Where parts disagree, somebody should look.
    rivals = (x for x in answers if x.value != surest.value)
    rival = max((each.confidence for each in rivals), default=0.0)
    return replace(surest, confidence=surest.confidence * (1 - rival / 2))


def disputed_booleans(
    merged: Finding, parts: Mapping[Source, Finding]
) -> Iterator[tuple[str, Finding, tuple[Source, ...]]]:
    """Each with its pointer, and with the surest part that says yes and that says no."""
    answers = {part: dict(single_values(finding)) for part, finding in parts.items()}
    for name, node in single_values(merged):
        ranked = sorted(
            (own[name].confidence, part, own[name].content)
            for part, own in answers.items()
            if name in own and isinstance(own[name].content, bool)
        )
        if len(sides := {said: part for _, part, said in ranked}) > 1:
            yield name, node, tuple(sorted(sides.values()))


def _holding(container: Finding, content: Any) -> Finding:
    merged = replace(container, content=content)
    chances = [child.confidence for child in merged.children.values()]
    return replace(merged, confidence=fmean(chances) if chances else container.confidence)


def _joined(lists: Sequence[list[Finding]]) -> list[Finding]:
    """In the order of the text. An item with no place there keeps its turn. It counts once, unless
    a part lists one twice, and so shows that they are a series and no set."""
    kept: dict[Finding, int] = {}
    placeless: set[Any] = set()
    recent: list[Finding] = []
    position = 0
    is_series = any(len({identity(x.value) for x in items}) < len(items) for items in lists)
    for items in lists:
        earlier, recent = recent, []
        for item in items:
            if not (places := item.places):
                if (key := identity(item.value)) not in placeless or is_series:
                    placeless.add(key)
                    kept[item] = position
                continue
            position = min(places).start
            if twin := next((other for other in earlier if _is_same(item, other)), None):
                earlier.remove(twin)
                del kept[twin]
                item = max(twin, item, key=_fullness)
            kept[item] = min(item.places).start
            recent.append(item)
    return sorted(kept, key=kept.__getitem__)


def _is_same(item: Finding, other: Finding) -> bool:
    """Whether most of the places of the one with fewer are the other's too."""
    fewer, more = sorted((item.places, other.places), key=len)
    shared = sum(any(overlap(a, b) for b in more) for a in fewer)
    return 2 * shared > len(fewer)


def _fullness(item: Finding) -> tuple[int, float]:
    """The edge of a part may have cut the other."""
    return sum(place.end - place.start for place in item.places), item.confidence


def _unique(items: list[Finding], rules: dict[str, Any]) -> list[Finding]:
    firsts = {identity(item.value): item for item in reversed(items)}
    return (
        [x for x in items if firsts[identity(x.value)] is x] if rules.get("uniqueItems") else items
    )


def fill_gaps(merged: Finding, forced: Finding) -> None:
    """With what the model wrote when it had to, for the fields that need a value."""
    if isinstance(merged.content, dict) and isinstance(forced.content, dict):
        for key in merged.content.keys() & forced.content.keys():
            fill_gaps(merged.content[key], forced.content[key])
    elif merged.content is None and not forced.admits(None):
        vars(merged).update(vars(forced), confidence=forced.confidence * FORCED)
