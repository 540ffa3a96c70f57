"""Holds what the model wrote against its text: what is made up or repeated is left out."""

import math
import re
from collections import Counter
from itertools import islice
from typing import Any

from typedraft._extraction.findings import Finding
from typedraft.grammars.json_text import leaves
from typedraft.grammars.schema.render import dumps
from typedraft.grammars.schema.validation import identity
from typedraft.grammars.verbatim import Passage

CORRECTED = 0.5
"""The most confidence that a value has which the model did not write."""
JOINED_DIGITS = re.compile(r"\d+(?P<sign>[-/.,:])\d+(?:(?P=sign)\d+)*")


def ground(finding: Finding, passage: Passage) -> bool:
    """Says whether the finding stands. One that does not has become null."""
    if finding.is_verbatim:
        finding.content = spelling_in(passage, finding.content)
        if finding.content is None:
            finding.confidence = min(1 - finding.confidence, CORRECTED)
        return finding.content is not None
    if isinstance(finding.content, dict):
        finding.content = {
            key: member
            for key, member in finding.content.items()
            if ground(member, passage) or member.is_required
        }
    elif isinstance(finding.content, list):
        standing = [item for item in finding.content if ground(item, passage)]
        if "prefixItems" not in finding.rules:
            repeats = are_repeats([*map(_copied_part, standing)], passage, unplaced=math.inf)
            kept = [
                item for item, is_repeat in zip(standing, repeats, strict=True) if not is_repeat
            ]
            finding.content = kept if len(kept) >= finding.rules.get("minItems", 0) else standing
    return True


def uncut_numbers(finding: Finding, passage: Passage) -> None:
    """A model that wants the month first copies 04/2018 out of 22/04/2018, and gets the whole.
    Where the signs differ, as in 10:30-11:00, it has copied one of two numbers."""
    for _, node in finding.walk():
        is_free = node.is_verbatim and node.rules.keys().isdisjoint({"maxLength", "pattern"})
        if is_free and (cut := JOINED_DIGITS.fullmatch(node.content)):
            numbers = [found[0] for found in JOINED_DIGITS.finditer(passage.text)]
            wholes = [x for x in numbers if x.endswith(cut["sign"] + cut[0]) and passage.has(x)]
            if wholes and cut[0] not in numbers:
                node.content, node.confidence = wholes[0], min(node.confidence, CORRECTED)


def spelling_in(passage: Passage, value: str) -> str | None:
    """The stretch that differs from `value` at most in case and in blanks."""
    if passage.has(value):
        return value
    if not (words := value.split()):
        return None
    alike = re.finditer(r"\s+".join(map(re.escape, words)), passage.text, re.IGNORECASE)
    return next((found[0] for found in alike if passage.has(found[0])), None)


def are_repeats(items: list[Any], passage: Passage, *, unplaced: float) -> list[bool]:
    """For each item, whether it has now been listed more often than the text has room for.

    Two items may share a place, such as a bill's date, but not all of them. So the room is that of
    the item's commonest string, or of all its numbers together. An item with none of its strings in
    the text may be listed `unplaced` times, and one with no strings as often as it likes.
    """
    seen: Counter[Any] = Counter()
    repeats = []
    for item in items:
        seen[key := identity(item)] += 1
        values = [leaf for _, leaf in leaves(item)]
        words = [value for value in values if isinstance(value, str)]
        if not words or seen[key] == 1:
            repeats.append(False)
            continue
        room = max(len([*islice(passage.starts_of(word), seen[key])]) for word in words)
        numbers = [v for v in values if isinstance(v, int | float) and not isinstance(v, bool)]
        by_numbers = min((_count_of(number, passage.text) for number in numbers), default=0)
        repeats.append(seen[key] > max(room or unplaced, by_numbers))
    return repeats


def _count_of(number: float, text: str) -> int:
    """With any separators, and any zeros at the end of its fraction."""
    whole, _, fraction = str(abs(number)).partition(".")
    fraction = f"[.,]{re.escape(fraction)}0*" if fraction.strip("0") else "(?:[.,]0+)?"
    digits = "[.,' ]?".join(map(re.escape, whole))
    return len(re.findall(rf"(?<!\d)(?<!\d[.,]){digits}{fraction}(?![.,]?\d)", text))


def _copied_part(finding: Finding) -> Any:
    """The value, with a stand-in for each choice, since that need be no word of the text."""
    if not finding.is_scalar:
        return {str(key): _copied_part(child) for key, child in finding.children.items()}
    is_choice = "enum" in finding.rules or "const" in finding.rules
    return {dumps(finding.content): None} if is_choice else finding.content
