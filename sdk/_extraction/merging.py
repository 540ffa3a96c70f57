"""Joins what the parts of one text have found into one value."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from typedraft._extraction.findings import Finding
from typedraft.grammars.schema.validation import identity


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
    if isinstance(surest.content, list) and "prefixItems" not in surest.rules:
        lists = [each.content for each in alike if isinstance(each.content, list)]
        return _holding(surest, _within_rules(_joined(lists), surest.rules))
    # Where parts disagree, somebody should look.
    rival = max((x.confidence for x in answers if x.value != surest.value), default=0.0)
    return replace(surest, confidence=surest.confidence * (1 - rival / 2))


def _holding(container: Finding, content: Any) -> Finding:
    merged = replace(container, content=content)
    chances = (child.confidence for child in merged.children.values())
    return replace(merged, confidence=min(chances, default=container.confidence))


def _joined(lists: Sequence[list[Finding]]) -> list[Finding]:
    """In the order of the text. An item with no place there counts once, and keeps its turn."""
    kept: dict[Finding, int] = {}
    placeless: set[Any] = set()
    recent: list[Finding] = []
    position = 0
    for items in lists:
        earlier, recent = recent, []
        for item in items:
            if not (places := item.places):
                if (key := identity(item.value)) not in placeless:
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
    shared = sum(any(a.start < b.end and b.start < a.end for b in more) for a in fewer)
    return 2 * shared > len(fewer)


def _fullness(item: Finding) -> tuple[int, float]:
    """The edge of a part may have cut the other."""
    return sum(place.end - place.start for place in item.places), item.confidence


def _within_rules(items: list[Finding], rules: dict[str, Any]) -> list[Finding]:
    if rules.get("uniqueItems"):
        firsts: dict[Any, Finding] = {}
        for item in items:
            firsts.setdefault(identity(item.value), item)
        items = [*firsts.values()]
    room = int(rules.get("maxItems", len(items)))
    surest = set(sorted(items, key=lambda item: -item.confidence)[:room])
    return [item for item in items if item in surest]
