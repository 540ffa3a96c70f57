"""The numbers of a Word file's clauses and lists, which it does not store but computes."""

import re
from collections import defaultdict
from typing import Any

ROMAN = {1000: "m", 900: "cm", 500: "d", 400: "cd", 100: "c", 90: "xc", 50: "l", 40: "xl"}
ROMAN |= {10: "x", 9: "ix", 5: "v", 4: "iv", 1: "i"}
DEEPEST_STYLE = 20


def name_of(element: Any) -> str:
    """Without its namespace, which differs in Strict Open XML."""
    return str(element.tag).rpartition("}")[2]


def children(element: Any, name: str) -> list[Any]:
    return [] if element is None else [each for each in element if name_of(each) == name]


def child(element: Any, *path: str) -> Any:
    for name in path:
        element = next(iter(children(element, name)), None)
    return element


def attribute(element: Any, name: str = "val") -> str:
    given = {} if element is None else element.attrib
    return next((str(value) for key, value in given.items() if key.rpartition("}")[2] == name), "")


class Numbering:
    def __init__(self, numbering: Any, styles: Any) -> None:
        self._styles = {attribute(x, "styleId"): x for x in children(styles, "style")}
        self._lists = {attribute(x, "numId"): x for x in children(numbering, "num")}
        self._kinds = {attribute(x, "abstractNumId"): x for x in children(numbering, "abstractNum")}
        self._counts: defaultdict[str, dict[int, int]] = defaultdict(dict)
        self._begun: set[tuple[str, int]] = set()

    def label(self, paragraph: Any) -> str:
        """Counts the paragraph, so they must come in order."""
        key, depth = self._setting(paragraph, "numId"), int(self._setting(paragraph, "ilvl") or 0)
        kind = attribute(child(own := self._lists.get(key), "abstractNumId"))
        overrides = {int(attribute(x, "ilvl")): x for x in children(own, "lvlOverride")}
        levels = {int(attribute(x, "ilvl")): x for x in children(self._kinds.get(kind), "lvl")}
        levels |= {n: level for n, x in overrides.items() if (level := child(x, "lvl")) is not None}
        if depth not in levels:
            return ""

        def start(level: int) -> int:
            return int(attribute(child(levels.get(level), "start")) or 1)

        counts = self._counts[kind] = {n: x for n, x in self._counts[kind].items() if n <= depth}
        counts[depth] = counts.get(depth, start(depth) - 1) + 1
        restart = attribute(child(overrides.get(depth), "startOverride"))
        if restart and (key, depth) not in self._begun:
            counts[depth] = int(restart)
        self._begun.add((key, depth))
        if attribute(child(levels[depth], "numFmt")) == "bullet":
            return "• "

        def number(found: re.Match[str]) -> str:
            level, is_legal = int(found[1]) - 1, child(levels[depth], "isLgl") is not None
            style = "decimal" if is_legal else attribute(child(levels.get(level), "numFmt"))
            return _written(counts.get(level, start(level)), style)

        label = re.sub(r"%(\d)", number, attribute(child(levels[depth], "lvlText")))
        return f"{label} " if label else ""

    def _setting(self, holder: Any, name: str) -> str:
        """A paragraph's own, or that of its style, or of one that this is based on."""
        for _ in range(DEEPEST_STYLE):
            if holder is None or (value := attribute(child(holder, "pPr", "numPr", name))):
                return "" if holder is None else value
            style = attribute(child(holder, "pPr", "pStyle")) or attribute(child(holder, "basedOn"))
            holder = self._styles.get(style)
        return ""


def _written(number: int, style: str) -> str:
    text = "" if style == "none" else f"{number:02}" if style == "decimalZero" else str(number)
    if style.endswith("Letter") and 0 < number < 1000:
        text = chr(ord("a") + (number - 1) % 26) * ((number - 1) // 26 + 1)
    elif style.endswith("Roman") and 0 < number < 4000:
        text = ""
        for worth, letters in ROMAN.items():
            times, number = divmod(number, worth)
            text += letters * times
    return text.upper() if style.startswith("upper") else text
