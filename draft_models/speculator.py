"""Spends each step's draft budget where it saves the most time.

A token that is kept has to be computed sooner or later, so only the rest of a step's time is
overhead: reading the weights, and computing tokens that are rejected. `worth` is that overhead per
sampled token, which is what a right guess saves. A guess is drafted if its expected saving is more
than the time that it adds. When the machine is compute-bound `worth` is small, and so are drafts.
The host's own time for a guess is part of what it adds, and beside a fast card, most of it.
"""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from typedraft.decoding.errors import SchemaError
from typedraft.decoding.spans import Verdict
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.draft_models.config import SpeculativeConfig
from typedraft.draft_models.cost import StepCost
from typedraft.draft_models.host_time import HostTime
from typedraft.draft_models.odds import Odds
from typedraft.draft_models.proposers.custom import CustomDrafter
from typedraft.draft_models.proposers.hints import GrammarLookup, RecycledLookup
from typedraft.draft_models.proposers.model import DraftRunner, ModelDrafter
from typedraft.draft_models.proposers.ngram import NgramLookup
from typedraft.draft_models.proposers.suffix import SuffixLookup
from typedraft.draft_models.walk import Advance, Drafter, Lookup, Walk

MAX_ADAPTIVE_GUESSES, MAX_FIXED_GUESSES = 48, 8
"""For a request in a step, where `num_speculative_tokens` is not given."""
PROBE_SHARE = 0.015
"""Of all time, what may go to asking a drafter that does not seem to pay."""
MAX_PROBE_CREDIT_SECONDS = 1.0
HORIZON_GUESSES = 32
"""A drafter's reading of the prompt is spread over so many guesses, or fewer near a limit."""
PRIOR_ACCURACY = 0.7
ACCURACY_RATE, PROBE_ACCURACY_RATE = 0.04, 0.3
"""How far one guess moves a drafter's estimated accuracy. Probes are rare, so they weigh more."""
WORTH_RATE = 0.1
"""How far one step moves the averages behind `worth`."""
MAX_OVERHEAD_FLOORS = 4
"""A step's overhead counts as at most this many readings of the weights, or twice the usual, so a
stall is ignored."""


@dataclass
class _Account:
    """A drafter's record."""

    drafter: Drafter
    cost: StepCost
    accuracy: float = PRIOR_ACCURACY
    credit_seconds: float = 0.0
    """What it may spend on probes."""


class Speculator:
    def __init__(
        self,
        config: SpeculativeConfig,
        vocabulary: Vocabulary,
        attention_parity: int,
        runner: DraftRunner | None = None,
        reads: Callable[[float], float] | None = None,
        *,
        on_card: bool = False,
        leaves: bool = False,
    ) -> None:
        self._leaves = leaves and config.adaptive
        self._lookups: list[Lookup] = []  # the quickest first
        if config.method in ("suffix", "auto"):
            self._lookups.append(SuffixLookup())
        if config.method == "auto":
            self._lookups.append(RecycledLookup())
        if config.method in ("ngram", "suffix", "auto"):
            ngram = NgramLookup(vocabulary, config.prompt_lookup_min, config.prompt_lookup_max)
            self._lookups += [GrammarLookup(), ngram]
        drafters: list[Drafter] = [CustomDrafter(config.proposer)] if config.proposer else []
        drafters += [ModelDrafter(runner)] if runner else []
        self._accounts = [_Account(drafter, StepCost(on_card=on_card)) for drafter in drafters]
        self._learners = [*self._lookups, *drafters]
        self._late = [lookup for lookup in self._lookups if lookup.learns_late]
        self._prompt = [learner for learner in self._learners if learner not in self._late]
        self._unlearnt: list[tuple[Walk, Verdict]] = []
        self._runner, self._host = runner, HostTime()
        self._adaptive = config.adaptive
        limit = config.num_speculative_tokens
        if limit is None:
            limit = MAX_ADAPTIVE_GUESSES if config.adaptive else MAX_FIXED_GUESSES
        self._max_guesses = limit
        self._attention_parity = attention_parity
        self._odds = Odds()
        self._cost = StepCost(reads, on_card=on_card)
        self._overhead = self._samples = self._worth = 0.0
        self._consulting_seconds = self._host_seconds = 0.0
        self._load = 0.0  # of the step being drafted, in tokens at an empty context
        self._room = 0
        self.drafted: Counter[tuple[str, int]] = Counter()
        self.accepted: Counter[tuple[str, int]] = Counter()
        """Both by proposer and position in the draft."""
        self.spent: defaultdict[str, float] = defaultdict(float)
        self.saved: defaultdict[str, float] = defaultdict(float)
        """Both in seconds, by proposer."""
        self.idle: Counter[str] = Counter()
        """By drafter, the steps in which asking it would not have paid."""
        self._paying: set[str] = set()
        self._row_seconds = 0.0

    def load_of(self, start: int, end: int) -> float:
        """The work of computing tokens `start` to `end`, attention included."""
        # Attention runs in float32 and in small tiles, at about half the linear layers' pace.
        return (end - start) * (1 + (start + end) / self._attention_parity)

    def capacity(self, sequences: int) -> int:
        """How many of a step's sequences are worth the host's time for a walk."""
        if not (self._learners and self._max_guesses):
            return 0
        return (
            self._host.affordable(sequences) if self._adaptive and not self._accounts else sequences
        )

    def draft(self, walks: Sequence[Walk], load: float, room: int) -> None:
        """Extends the walks by at most `room` tokens in all, in a step that has `load` already."""
        self._load, self._room, self._consulting_seconds = load, room, 0.0
        self._worth = self._worth_among(len(walks))
        self._paying.clear()
        live, started = list(walks), time.thread_time()
        while live := [walk for walk in live if not walk.cursor.time.is_slow]:
            chances = {walk: self._look_up(walk) for walk in live}
            consulting = time.thread_time()
            for account in self._accounts:
                self._consult(account, chances)
            started += time.thread_time() - consulting  # a drafter has an account of its own
            live.sort(key=lambda walk: -walk.reach * chances[walk])
            live = [walk for walk in live if self._extend(walk, chances[walk])]
            live = [walk for walk in live if len(walk.rows) <= self._max_guesses]
        if walks:
            self.idle.update({account.drafter.name for account in self._accounts} - self._paying)
        if self._leaves:
            self._add_leaves(walks)
        self._host.charge(time.thread_time() - started)

    def observe(self, walk: Walk, verdict: Verdict) -> None:
        if not walk.is_watched:
            return
        last = len(verdict.samples) - 1
        drafted = [(own[0], index, index < last) for index, own in enumerate(walk.guesses[:-1])]
        for (index, token), (_, guess) in walk.leaves.items():
            drafted.append((guess, index, (index, token) == (last, verdict.samples[-1].token_id)))
        for (_, source, *_), position, is_right in drafted:
            self.drafted[source, position] += 1
            self.accepted[source, position] += is_right
            self.saved[source] += self._worth * is_right
            self.spent[source] += self._host.row_seconds + self._row_seconds * (not is_right)
        for learner in self._prompt:
            learner.observe(walk, verdict)
        self._unlearnt.append((walk, verdict))

    def catch_up(self) -> None:
        """The learning from the last step that could wait until a device is busy with the next."""
        unlearnt, self._unlearnt = self._unlearnt, []
        for walk, verdict in unlearnt:
            for guesses, sample in zip(walk.guesses, verdict.samples, strict=False):
                self._odds.learn(guesses, sample.token_id)
            for lookup in self._late:
                lookup.observe(walk, verdict)

    def close(self) -> None:
        if self._runner:
            self._runner.close()

    def observe_step(
        self, load: float, kept: float, samples: int, forward_seconds: float, total_seconds: float
    ) -> None:
        """Learns from a step's times. `kept` is the part of its load that was not rejected.
        The total leaves out the commit, which takes as long for a token however that was found."""
        cost = self._cost
        cost.observe(load, forward_seconds)
        self._row_seconds = cost.seconds(load + 1) - cost.seconds(load)
        drafting_seconds = self._host.end_step(PROBE_SHARE * total_seconds)
        for account in self._accounts:
            earned = account.credit_seconds + PROBE_SHARE * total_seconds
            account.credit_seconds = min(earned, MAX_PROBE_CREDIT_SECONDS)
        if samples:
            # From the model and not the clock, since the difference of two large times is noise.
            overhead = cost.seconds(load) - cost.token_seconds * kept
            overhead += (beside := max(total_seconds - forward_seconds - drafting_seconds, 0))
            host_seconds = max(beside - self._consulting_seconds, 0)
            self._host_seconds += (host_seconds - self._host_seconds) * WORTH_RATE
            usual = max(cost.floor_seconds, self._overhead / 2)
            overhead = min(overhead, MAX_OVERHEAD_FLOORS * usual)
            self._overhead += (overhead - self._overhead) * WORTH_RATE
            self._samples += (samples - self._samples) * WORTH_RATE

    def forget(self, request: int) -> None:
        for learner in self._learners:
            learner.forget(request)

    def _worth_among(self, walks: int) -> float:
        """The averages lag behind a batch that grows, but a guess never saves more than a token's
        overhead in a step with no drafts."""
        if not (self._samples and walks):
            return 0.0
        plain = self._cost.seconds(walks) - self._cost.token_seconds * walks + self._host_seconds
        return min(self._overhead / self._samples, plain / walks)

    def _look_up(self, walk: Walk) -> float:
        """Asks no further once a better guess could not repay the asking."""
        guesses, chance, walk.is_watched = walk.guesses[-1], 0.0, True
        for lookup in self._lookups:
            at_stake = walk.reach * (1 - chance) * self._worth
            is_optional = self._adaptive and lookup is not self._lookups[0]
            if is_optional and 0 < at_stake < lookup.rows_of_work * self._host.row_seconds:
                break
            if found := [guess for guess in lookup.guess(walk) if walk.allows(guess.token)]:
                guesses += found
                chance = self._odds.rank(guesses)
        return chance

    def _gain(self, walk: Walk, chance: float, tokens: int = 1, others: float = 0) -> float:
        """Expected seconds saved by drafting a guess that is `tokens` long with what it forces,
        once the step has taken on `others` more load."""
        load, before = (
            self.load_of(len(walk.tokens), len(walk.tokens) + tokens),
            self._load + others,
        )
        added = self._cost.seconds(before + load) - self._cost.seconds(before)
        kept = walk.reach * chance
        return (
            kept * (self._worth + load * self._cost.token_seconds)
            + self._host.spared_seconds(kept)
            - added
        )

    def _consult(self, account: _Account, chances: dict[Walk, float]) -> None:
        # The walks share the step's idle rows, so each counts on half of the others going first.
        drafter, others = account.drafter, (len(chances) - 1) / 2
        gains = {
            walk: max(self._gain(walk, account.accuracy, others=others), 0)
            - max(self._gain(walk, chance, others=others), 0)
            for walk, chance in chances.items()
        }
        if self._adaptive:
            walks = [walk for walk, gain in gains.items() if gain > 0]
        else:
            walks = [walk for walk, chance in chances.items() if chance < account.accuracy]
        asked = {walk: backlog for walk in walks if (backlog := drafter.backlog(walk)) is not None}
        shares = {walk: _share_of(backlog, walk) for walk, backlog in asked.items()}
        walks = [
            walk
            for walk, share in shares.items()
            if not self._adaptive or gains[walk] > (share - 1) * account.cost.token_seconds
        ]
        backlogs, spread = [asked[walk] for walk in walks], sum(shares[walk] for walk in walks)
        expected = account.cost.seconds(spread) if spread else 0
        probing = self._adaptive and sum(gains[walk] for walk in walks) <= expected
        if probing:
            walks = [min(chances, key=chances.__getitem__)]
            backlog = drafter.backlog(walks[0])
            if backlog is None or account.credit_seconds < account.cost.seconds(backlog):
                return
            backlogs = [backlog]
        if not walks:
            return
        started = time.perf_counter()
        guesses = drafter.guess(walks)
        seconds = time.perf_counter() - started
        self.spent[drafter.name] += seconds
        self._consulting_seconds += seconds
        if probing:
            account.credit_seconds -= seconds
        else:
            self._paying.add(drafter.name)
        if any(backlogs):
            account.cost.observe(sum(backlogs), seconds)
        for walk, own in zip(walks, guesses, strict=True):
            chance = 0.0
            if legal := [guess for guess in own if walk.allows(guess.token)]:
                walk.guesses[-1] += legal
                chance = chances[walk] = self._odds.rank(walk.guesses[-1])
            if self._adaptive:
                rate = PROBE_ACCURACY_RATE if probing else ACCURACY_RATE
                account.accuracy += (chance - account.accuracy) * rate

    def _extend(self, walk: Walk, chance: float) -> bool:
        """A guess opens another row, which costs the host its time."""

        def pays(tokens: int) -> bool:
            fits = tokens <= self._room and len(walk.tokens) + tokens < walk.max_length
            return fits and (not self._adaptive or self._gain(walk, chance, tokens) > cost)

        cost = self._host.row_seconds
        self._host.count_row(self._gain(walk, chance) if chance and self._room else 0)
        if not chance or not pays(1) or walk.cursor.is_end(token := walk.guesses[-1][0].token):
            return False
        try:
            cursor = walk.cursor.fork()
            tokens = [token, *(forced := cursor.advance(token))]
            length = len(walk.tokens) + len(tokens)
            cursor.mask()
            walk.advances.append(Advance(token, forced, cursor))
            # Nothing is sampled after the last token, so it needs no computing.
            if cursor.is_done() or not pays(len(tokens)) or not walk.reserve(length):
                return False
            self._load += self.load_of(len(walk.tokens), length)
            self._room -= len(tokens)
            walk.extend(tokens, cursor, chance)
        except SchemaError:  # a dead end that the model itself may never enter
            return False
        return True

    def _add_leaves(self, walks: Sequence[Walk]) -> None:
        """Fills the step with other guesses at the drafts' positions, the likeliest first."""
        least = self._host.row_seconds / self._worth if self._worth else 1
        candidates = [
            (fork.reach * chance, walk, index, guess)
            for walk in walks
            for index, fork in enumerate(walk.forks)
            if fork.reach > least and len(walk.guesses[index]) > 1
            for chance, guess in self._odds.runners_up(walk.guesses[index])
        ]
        for chance, walk, index, guess in sorted(candidates, key=lambda each: -each[0]):
            load = self.load_of(len(walk.tokens), len(walk.tokens) + 1)
            if not self._room or not self._leaf_pays(chance, load):
                return
            if len(walk.forks) + len(walk.leaves) >= self._max_guesses or walk.cursor.time.is_slow:
                continue
            with contextlib.suppress(SchemaError):  # a dead end, as in `_extend`
                if walk.add_leaf(index, guess):
                    self._host.count_row(chance * self._worth)
                    self._load, self._room = self._load + load, self._room - 1

    def _leaf_pays(self, chance: float, load: float) -> bool:
        """A leaf's keys are not kept, so even a right one's computing is overhead."""
        added = self._cost.seconds(self._load + load) - self._cost.seconds(self._load)
        return chance * self._worth > added + self._host.row_seconds


def _share_of(backlog: int, walk: Walk) -> float:
    """The tokens of a drafter's backlog that one guess has to pay for."""
    horizon = min(HORIZON_GUESSES, (walk.max_length - len(walk.tokens)) / 2)
    return min(backlog, 1) + backlog / max(horizon, 1)
