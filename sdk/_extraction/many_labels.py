"""Chooses among many labels when there are no examples to learn from.

Among dozens of labels, a small model favours some whatever the text, and overlooks the one that the
text all but names. So the labels that are worded most like the text are scored beside its own, each
against how likely it is with no text at all.
"""

import math
from typing import Any

import numpy as np

from typedraft._calls.dispatch import Steps
from typedraft._calls.follow_ups import chances_after, shares
from typedraft._calls.plan import Plan
from typedraft._extraction.findings import Finding, words_of
from typedraft._extraction.prompts import Prompts
from typedraft._extraction.similarity import TextIndex
from typedraft.grammars.json_text import pointer_keys
from typedraft.grammars.schema.render import dumps
from typedraft.grammars.spellings.table import GUESS

MANY = 16
"""A model keeps fewer labels than this apart by itself."""
SHORTLIST = 4
NO_TEXT = "N/A"


def described_labels(node: Finding) -> dict[str, str]:
    """Each with its words, if the node is a choice among many strings."""
    listed = node.rules.get("anyOf", node.rules.get("oneOf", ()))
    notes = {
        x["const"]: x.get("description", "")
        for x in listed
        if isinstance(x, dict) and isinstance(x.get("const"), str)
    }
    labels = [x for x in node.rules.get("enum", notes) if isinstance(x, str)]
    is_many = len(labels) >= MANY and node.content in labels
    return {x: f"{words_of(x)} {notes.get(x, '')}" for x in labels} if is_many else {}


class Labels:
    """Keeps what holds for all the texts of a call."""

    def __init__(self, plan: Plan, prompts: Prompts, *, is_json: bool) -> None:
        self._plan, self._prompts, self._is_json = plan, prompts, is_json
        self._indexes: dict[str, TextIndex] = {}
        self._biases: dict[tuple[str, str], float] = {}

    def reconsider(self, name: str, node: Finding, text: str) -> Steps[None]:
        """Changes the node."""
        described = described_labels(node)
        if name not in self._indexes:
            self._indexes[name] = TextIndex([*described.values()])
        likeness = self._indexes[name].similarities(text)
        standard = (likeness - likeness.mean()) / (likeness.std() or 1)
        evidence = dict(zip(described, standard.tolist(), strict=True))
        nearest = [[*described][at] for at in np.argsort(-likeness, kind="stable")[:SHORTLIST]]
        if node.content == nearest[0] or not likeness.any():
            return
        labels = [*dict.fromkeys([node.content, *nearest])]
        scores = yield from self._scores(name, text, labels)
        if new := [label for label in labels if (name, label) not in self._biases]:
            biases = yield from self._scores(name, NO_TEXT, new)
            self._biases |= {(name, x): bias for x, bias in zip(new, biases, strict=False)}
        if not scores or any((name, label) not in self._biases for label in labels):
            return
        even = -math.log(len(described))  # so that a label gains little by being unheard of
        chances = shares(
            [
                score - np.logaddexp(self._biases[name, label], even) + evidence[label]
                for label, score in zip(labels, scores, strict=True)
            ]
        )
        best = labels[chances.index(max(chances))]
        node.confidence = min(max(chances), GUESS)
        if best != node.content:
            node.content, node.origin = best, "wording"

    def _scores(self, name: str, text: str, labels: list[Any]) -> Steps[list[float]]:
        opening = f"{{{dumps(pointer_keys(name)[-1])}:" if name else ""
        written = [
            " " * bool(name) + (dumps(x) if self._is_json else x) + "}" * bool(name) for x in labels
        ]
        return (
            yield from chances_after(self._plan, self._prompts.prompt(text), opening, written)
        ) or []
