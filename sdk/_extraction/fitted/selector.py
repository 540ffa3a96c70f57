"""One small log-linear model picks among the candidates, and its probability is the confidence.

A decision is a softmax over its candidates and "none of them". The weights start from priors, and
move as far as labelled texts that no source has seen give reason to.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from typedraft._calls.follow_ups import shares
from typedraft._documents.source import Source
from typedraft._extraction.findings import MODEL, Finding, overlap
from typedraft._extraction.fitted.candidates import Candidate, Decision
from typedraft._extraction.pairing import is_same, paired

Weights: TypeAlias = Mapping[str, Mapping[str, float]]
"""By the kind of decision, and by feature."""
LabelledDecision: TypeAlias = list[tuple[dict[tuple[str, str], float], bool]]
"""A decision's candidates, each with its features, and whether it was right."""

KEPT = 0.35
"""An item with this chance is listed. A missed one cannot be marked as unsure."""
PRIOR_SPREAD = 0.6
"""How far a feature of the usual size is expected to move a score from where its prior puts it."""
NEWTON_STEPS = 12


@dataclass(frozen=True)
class Selector:
    weights: Weights

    def weigh(self, decisions: Sequence[Decision]) -> None:
        for decision in decisions:
            scores = [
                sum(self._weight(key) * size for key, size in _features(decision, each).items())
                for each in decision.candidates
            ]
            for each, chance in zip(decision.candidates, shares([*scores, 0.0]), strict=False):
                each.chance = chance

    def select(self, root: Finding, decisions: Sequence[Decision]) -> None:
        """Changes the tree. The likeliest go first, and what the model did not write needs a place
        that none of them has."""
        self.weigh(decisions)
        taken: list[tuple[Finding, Source]] = []
        open_ones = {each for each in decisions if each.kind == "value"}
        left_out: defaultdict[Finding, list[Candidate]] = defaultdict(list)
        pairs = [(each, decision) for decision in decisions for each in decision.candidates]
        for candidate, decision in sorted(pairs, key=lambda pair: -pair[0].chance):
            node, found = decision.node, candidate.finding
            is_missed_record = decision.kind == "record" and found.origin != MODEL
            own = found.places if is_missed_record else [found.place] if found.place else []
            may_share = found.origin == MODEL or is_missed_record
            rivals = [x for owner, x in taken if not (may_share and owner.origin == MODEL)]
            is_free = not any(overlap(place, other) for place in own for other in rivals)
            if decision.kind == "value":
                if decision not in open_ones or not (is_free or found.origin == MODEL):
                    continue
                open_ones.remove(decision)
                vars(node).update(vars(found), confidence=candidate.chance)
            elif candidate.chance >= KEPT and is_free:
                found.confidence = candidate.chance
                node.content += [found] * (found.origin != MODEL)
            else:
                found.confidence = candidate.chance
                left_out[node].append(candidate)
                continue
            taken += [(found, place) for place in own]
        _settle(root, left_out, 1.0)

    def fitted(self, lessons: Sequence[LabelledDecision]) -> "Selector":
        """The likeliest weights under a normal prior, by Newton's method."""
        keys = [*{key: None for lesson in lessons for features, _ in lesson for key in features}]
        if not keys:
            return self
        rows = [features for lesson in lessons for features, _ in [*lesson, ({}, False)]]
        x = np.array([[features.get(key, 0.0) for key in keys] for features in rows])
        labels = [[is_right for _, is_right in lesson] for lesson in lessons]
        is_right = np.array([each for own in labels for each in [*own, not any(own)]])
        sizes = [len(lesson) + 1 for lesson in lessons]
        starts = np.cumsum([0, *sizes[:-1]])

        def normalised(odds: Any) -> Any:
            return odds / np.repeat(np.add.reduceat(odds, starts), sizes)

        prior = np.array([*map(self._weight, keys)])
        stiffness = (x**2).sum(0) / np.maximum(np.count_nonzero(x, 0), 1) / PRIOR_SPREAD**2
        stiffness = np.maximum(stiffness, 1e-2)
        weights = prior.copy()
        for _ in range(NEWTON_STEPS):
            odds = np.exp(np.clip(x @ weights, -40, 40))
            chances, wanted = normalised(odds), normalised(odds * is_right)
            gradient = x.T @ (chances - wanted) + stiffness * (weights - prior)
            means = np.add.reduceat(x * chances[:, None], starts)
            curvature = x.T @ (x * chances[:, None]) - means.T @ means + np.diag(stiffness)
            step = np.linalg.solve(curvature, gradient)
            weights -= step / max(1.0, np.abs(x @ step).max() / 4)  # a far start would overshoot
        moved = {kind: dict(own) for kind, own in self.weights.items()}
        for (kind, feature), weight in zip(keys, weights.tolist(), strict=True):
            moved.setdefault(kind, {})[feature] = round(weight, 3)
        return Selector(moved)

    def _weight(self, key: tuple[str, str]) -> float:
        return self.weights.get(key[0], {}).get(key[1], 0.0)


def _features(decision: Decision, candidate: Candidate) -> dict[tuple[str, str], float]:
    """The model's word weighs otherwise beside a fitted source's, and from field to field."""
    known = {name for each in decision.candidates for name in each.features}
    is_tagged = "tag" in known or "tagger" in known
    kind = "worded" if "fit" in known else "tagged " * is_tagged + decision.kind
    features = candidate.features | {f"{candidate.finding.origin} at {decision.name}": 1.0}
    return {(kind, name): size for name, size in features.items() if size}


def _settle(node: Finding, left_out: Mapping[Finding, Sequence[Candidate]], outer: float) -> None:
    """A value in a record is right only if the record is one. A list is as sure as its items are on
    average, and no surer than that it lacks none."""
    doubt = 0.0
    if node.is_list:
        rejected = [each.finding for each in left_out.get(node, ())]
        own = [each for each in rejected if each in node.content]
        lacking = max(node.rules.get("minItems", 0) - len(node.content) + len(own), 0)
        rejected = [each for each in rejected if each not in own[:lacking]]  # the likeliest stay
        kept = [item for item in node.content if item not in rejected]
        node.origin = "selector" if len(kept) < len(node.content) else node.origin
        node.content, doubt = kept, 1 - math.prod(1 - each.confidence for each in rejected)
        if any(item.origin != MODEL for item in kept) and all(item.places for item in kept):
            node.content.sort(key=lambda item: item.places[0])
    for child in node.children.values():
        is_record = node.is_list and not child.is_scalar
        _settle(child, left_out, outer * child.confidence if is_record else outer)
    if node.is_list:
        _drop_husks(node)
    if node.is_scalar or not node.children:
        node.confidence = outer * (1 - doubt if doubt else node.confidence)
    else:
        node.confidence = min(
            statistics.fmean(x.confidence for x in node.children.values()), 1 - doubt
        )


def _drop_husks(node: Finding) -> None:
    """A record that has lost all that set it apart from another is no record."""
    for record in node.content[::-1]:
        has_lost = any(each.origin == "selector" for _, each in record.walk())
        others = (each for each in node.content if each is not record)
        is_spare = has_lost and len(node.content) > node.rules.get("minItems", 0)
        if is_spare and any({*record.places} <= {*each.places} for each in others):
            node.content.remove(record)
            node.origin = "selector"


def labelled_decisions(
    root: Finding, decisions: Sequence[Decision], label: Any
) -> Iterator[LabelledDecision]:
    """Before `select`. The members of a record that is none teach nothing."""
    wanted: dict[Finding, Any] = {}

    def match(node: Finding, value: Any) -> None:
        wanted[node] = value
        if node.is_list and isinstance(value, list):
            for given, other in paired(node.value, value).items():
                match(node.content[given], value[other])
        elif isinstance(value, dict | list):
            members = value if isinstance(value, dict) else dict(enumerate(value))
            for key, child in node.children.items():
                match(child, members.get(key))

    def is_right(decision: Decision, found: Finding) -> bool:
        value = wanted[decision.node]
        if decision.kind == "value":
            return is_same(found.content, value)
        if found.origin == MODEL and decision.kind == "record":
            return found in wanted
        others = value if isinstance(value, list) else []
        if decision.kind == "record":
            found_before = paired(decision.node.value, others).values()
            others = [each for index, each in enumerate(others) if index not in found_before]
        return bool(paired([found.value], others))

    match(root, label)
    for decision in (each for each in decisions if each.node in wanted):
        yield [(_features(decision, x), is_right(decision, x.finding)) for x in decision.candidates]
