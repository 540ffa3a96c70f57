"""Searches the likeliest combinations of the fields' values for one that the validators accept."""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence

from typedraft._extraction.findings import Finding

MOST_TRIES = 200
"""Each runs the caller's validators once."""
LEAST_CHANCE = 0.005
"""A sum that holds is no proof: among enough unlikely numbers, some always add up."""


def search(options: Mapping[Finding, Sequence[Finding]], passes: Callable[[], bool]) -> bool:
    """`options` has each node's candidates, the likeliest first. If some pass, the nodes are left
    as those, and otherwise as they were. A null is none, since most checks let one through."""
    before = {node: dict(vars(node)) for node in options}
    choices = [
        [
            dict(vars(x))
            for x in own
            if x.content == node.content or (x.content is not None and x.confidence >= LEAST_CHANCE)
        ]
        for node, own in options.items()
    ]

    def surprise(picks: tuple[int, ...]) -> float:
        chances = (own[pick]["confidence"] for own, pick in zip(choices, picks, strict=True))
        return -sum(math.log(max(chance, LEAST_CHANCE)) for chance in chances)

    first = (0,) * len(choices)
    queue, seen = [(0.0, first)], {first}
    for _ in range(MOST_TRIES):
        if not queue:
            break
        picks = heapq.heappop(queue)[1]
        for node, own, pick in zip(options, choices, picks, strict=True):
            is_new = own[pick]["content"] != before[node]["content"]
            vars(node).update(own[pick] | {"origin": "validator"} if is_new else before[node])
        if passes():
            return True
        for at, pick in enumerate(picks):
            following = (*picks[:at], pick + 1, *picks[at + 1 :])
            if pick + 1 < len(choices[at]) and following not in seen:
                seen.add(following)
                heapq.heappush(queue, (surprise(following), following))
    for node, state in before.items():
        vars(node).update(state)
    return False
