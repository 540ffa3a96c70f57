"""A request that scores given tokens, and samples none.

The continuations form a tree. Its trunk is the prompt and what they all begin with, and is computed
first. Then its branches are scheduled in waves, and find the trunk in the prefix cache:

    prompt ── "New" ─┬─ " York" ── " City"      a branch stops before its last token,
                     └─ " Delhi"                which is only read from a row of logits
"""

import time
from dataclasses import dataclass, field, replace
from itertools import pairwise

from typedraft.decoding.bitmask import Bitmask
from typedraft.decoding.errors import TypedraftError
from typedraft.decoding.prompt import shared_length
from typedraft.decoding.sampler import Sampler, TokenScore
from typedraft.decoding.spans import Given, Row, Span, Verdict
from typedraft.engine.core.block_pool import BlockTable
from typedraft.engine.core.scheduler import Scheduled
from typedraft.engine.request import FinishReason, Output, Request, Update, Usage

WAVE = 32
"""So many branches are scheduled at once, since each has a copy of the prompt."""


@dataclass(eq=False)
class _Node:
    """A position, and the tokens that are scored there."""

    children: dict[int, "_Node"] = field(default_factory=dict)
    scores: dict[int, TokenScore] = field(default_factory=dict)
    has_branch: bool = False


class Scoring:
    def __init__(self, request: Request, whole_mask: Bitmask) -> None:
        assert request.continuations is not None
        self.request, self.whole_mask, self.rank = request, whole_mask, (0, 0)
        self.sampler = Sampler(request.params, b"", len(request.prompt))
        self.usage = Usage(prompt_tokens=len(request.prompt))
        self.finished = False
        self.scheduled: list[Branch] = []
        self._continuations, self._root = request.continuations, _Node()
        self._output, self._arrival = Output(usage=self.usage), time.monotonic()
        for continuation in self._continuations:
            node = self._root
            for token in continuation:
                node = node.children.setdefault(token, _Node())
        paths = sorted({tuple(each[:-1]) for each in self._continuations if each})
        paths = [a for a, b in pairwise(paths) if b[: len(a)] != a] + paths[-1:]
        self._trunk = paths[0][: shared_length(paths)] if paths else ()
        self._waves = [[self._trunk]] * (len(paths) > 1)
        self._waves += [paths[first : first + WAVE] for first in range(0, len(paths), WAVE)]
        self._trunk_table = BlockTable.of(request.prompt)

    @property
    def age_seconds(self) -> float:
        return time.monotonic() - self._arrival

    @property
    def trunk_length(self) -> int:
        return len(self.request.prompt) + len(self._trunk)

    def next_branches(self, ended: "Branch | None" = None) -> list["Branch"]:
        """To schedule, at the start and as each one ends. After the last, the request ends."""
        if ended:
            self.scheduled.remove(ended)
            if len(ended.tokens) == self.trunk_length:
                self._trunk_table.hashes = ended.table.hashes
                self.usage.cached_tokens = min(ended.cached_tokens or 0, self.usage.prompt_tokens)
        if self.scheduled:
            return []
        if self._waves:
            self.scheduled = [self._branch(path) for path in self._waves.pop(0)]
        else:
            self._output.scores = [*map(self._scores_of, self._continuations)]
            self.finish("stop")
        return self.scheduled.copy()

    def finish(self, reason: FinishReason, *, error: TypedraftError | None = None) -> None:
        self.finished = True
        self._output.finish_reason, self._output.error = reason, error
        self.usage.total_seconds = self.age_seconds

    def take_update(self) -> Update | None:
        return Update(self.request.id, "", self._output) if self.finished else None

    def _branch(self, path: tuple[int, ...]) -> "Branch":
        """It reads the rows on its path that no earlier one does."""
        nodes = [self._root]
        for token in path:
            nodes.append(nodes[-1].children[token])
        start = len(self.request.prompt)
        own = {start + depth: node for depth, node in enumerate(nodes) if not node.has_branch}
        for node in nodes:
            node.has_branch = True
        like = self._trunk_table
        table = replace(like, blocks=[], hashes=like.hashes.copy(), reusable=min(own) - 1)
        return Branch([*self.request.prompt.tokens, *path], self.rank, table, owner=self, nodes=own)

    def _scores_of(self, continuation: list[int]) -> list[TokenScore]:
        node, scores = self._root, []
        for token in continuation:
            scores.append(node.scores[token])
            node = node.children[token]
        return scores


@dataclass(eq=False, kw_only=True)
class Branch(Scheduled):
    owner: Scoring
    nodes: dict[int, _Node]
    """Those that it has yet to score, by position."""

    def span(self, start: int, end: int) -> Span:
        owner, top = self.owner, self.owner.request.top_logprobs or 0
        rows = [
            Row(position, owner.whole_mask, given=Given([*node.children], top))
            for position in range(start + 1, end + 1)
            if (node := self.nodes.get(position))
        ]
        return Span(
            self.tokens,
            start,
            end,
            self.table.blocks,
            owner.sampler,
            rows,
            owner.request.id,
            owner.trunk_length,
            self.table.copy_from,
            owner.request.prompt.namespace.adapter,
            pictures=self.table.pictures,
        )

    def record(self, verdict: Verdict) -> None:
        for position, scores in verdict.scores.items():
            self.nodes.pop(position).scores = {score.token_id: score for score in scores}
        self.table.reusable = min(self.nodes, default=len(self.tokens)) - 1  # if it is preempted
