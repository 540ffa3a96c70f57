"""A second opinion on a choice among many options, from the wording of the text.

A small model picks among dozens of labels hardly better than by chance, and is sure of it. Which
labels, and which labelled examples, are worded like the text is evidence of another kind.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from typedraft._extraction.findings import Finding
from typedraft._extraction.grounding import CORRECTED, spelling_in
from typedraft._extraction.similarity import TextIndex
from typedraft.grammars.verbatim import Passage

MANY_OPTIONS = 12
NEIGHBOURS = 3
"""An option is as near to a text as so many of its nearest examples are on average."""
MODEL_WEIGHT = 0.025
"""The nearness that one unit of the model's log odds is worth."""
SUREST = 0.98
TRUSTED_ACCURACY, TRIALS = 0.35, 100
"""Wording counts only if it gets this share of so many examples right from the others."""


class Choices:
    def __init__(self, examples: Sequence[tuple[str, Finding]]) -> None:
        self._texts: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        for text, finding in examples:
            for pointer, choice in _choices_in(finding):
                self._texts[pointer].append((text, choice.content))
        self._wordings: dict[tuple[str, tuple[str, ...]], _Wording | None] = {}

    def reconsider(self, finding: Finding, passage: Passage) -> None:
        for pointer, choice in _choices_in(finding):
            options = tuple(each for each in choice.rules["enum"] if isinstance(each, str))
            if (pointer, options) not in self._wordings:
                self._wordings[pointer, options] = self._wording(options, self._texts[pointer])
            wording = self._wordings[pointer, options]
            if wording is None or spelling_in(passage, _as_words(choice.content)):
                continue
            scores, sure = wording.nearness(passage.text), min(choice.confidence, SUREST)
            odds = max(sure / (1 - sure) * (len(options) - 1), 1)
            scores[options.index(choice.content)] += MODEL_WEIGHT * math.log(odds)
            if scores.max() > scores[options.index(choice.content)]:
                choice.content = options[scores.argmax()]
                choice.confidence = min(1 - sure, CORRECTED)

    def _wording(self, options: tuple[str, ...], texts: list[tuple[str, str]]) -> "_Wording | None":
        if len(texts) < len(options):  # too few to show that wording tells the options apart
            return None
        wording = _Wording(options, [each for each in texts if each[1] in options])
        return wording if wording.accuracy() >= TRUSTED_ACCURACY else None


class _Wording:
    """Each option's name counts as one more example of it."""

    def __init__(self, options: Sequence[str], texts: Sequence[tuple[str, str]]) -> None:
        self._options, self._texts = options, texts
        every = [*texts, *((_as_words(option), option) for option in options)]
        self._index = TextIndex([text for text, _ in every])
        self._members: dict[str, list[int]] = {option: [] for option in options}
        for number, (_, option) in enumerate(every):
            self._members[option].append(number)

    def nearness(self, text: str, without: int | None = None) -> NDArray[np.float64]:
        each = self._index.similarities(text)
        if without is not None:
            each[without] = 0
        return np.array(
            [np.sort(each[self._members[o]])[-NEIGHBOURS:].mean() for o in self._options]
        )

    def accuracy(self) -> float:
        trials = [*enumerate(self._texts)][:: max(len(self._texts) // TRIALS, 1)]
        picks = [
            self._options[int(self.nearness(text, n).argmax())] == own for n, (text, own) in trials
        ]
        return sum(picks) / max(len(picks), 1)


def _choices_in(finding: Finding, pointer: str = "") -> list[tuple[str, Finding]]:
    """Those that are made once for a text, and so in no list."""
    if isinstance(finding.content, dict):
        members = finding.content.items()
        return [each for key, member in members for each in _choices_in(member, f"{pointer}/{key}")]
    is_choice = (
        isinstance(finding.content, str) and len(finding.rules.get("enum", ())) >= MANY_OPTIONS
    )
    return [(pointer, finding)] if is_choice else []


def _as_words(option: str) -> str:
    return re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", option)
