"""Spends each step's draft budget where it saves the most time.

A token that is kept has to be computed sooner or later, so only the rest of a step's time is
overhead: reading the weights, and computing tokens that are rejected. `worth` is that overhead per
sampled token, which is what a right guess saves. A guess is drafted if its expected saving is more
than the time that it adds. When the machine is compute-bound `worth` is small, and so are drafts.
"""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from typedraft.decoding.errors import SchemaError
from typedraft.decoding.spans import Verdict
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.draft_models.config import SpeculativeConfig
from typedraft.draft_models.cost import StepCost
from typedraft.draft_models.odds import Odds
from typedraft.draft_models.proposers.custom import CustomDrafter
from typedraft.draft_models.proposers.hints import GrammarLookup, RecycledLookup
from typedraft.draft_models.proposers.model import DraftRunner, ModelDrafter
from typedraft.draft_models.proposers.ngram import NgramLookup
from typedraft.draft_models.proposers.suffix import SuffixLookup
from typedraft.draft_models.walk import Drafter, Lookup, Walk

MAX_GUESSES = {True: 48, False: 8}
"""By `adaptive`, where `num_speculative_tokens` is not given."""
PROBE_SHARE = 0.015
"""Of all time, what may go to asking a drafter that does not seem to pay."""
HORIZON = 48
"""Guesses over which a drafter's reading of the prompt is spread."""


@dataclass
class _Account:
    """A drafter's record."""

    drafter: Drafter
    cost: StepCost = field(default_factory=StepCost)
    accuracy: float = 0.7
    credit: float = 0.0
    """Seconds that it may spend on probes."""


class Speculator:
    def __init__(
        self,
        config: SpeculativeConfig,
        vocabulary: Vocabulary,
        attention_parity: int,
        runner: DraftRunner | None = None,
    ) -> None:
        self._lookups: list[Lookup] = []
        if config.method in ("ngram", "suffix", "auto"):
            ngram = NgramLookup(vocabulary, config.prompt_lookup_min, config.prompt_lookup_max)
            self._lookups += [ngram, GrammarLookup()]
        if config.method in ("suffix", "auto"):
            self._lookups.append(SuffixLookup())
        if config.method == "auto":
            self._lookups.append(RecycledLookup())
        drafters: list[Drafter] = [CustomDrafter(config.proposer)] if config.proposer else []
        drafters += [ModelDrafter(runner)] if runner else []
        self._accounts = [_Account(drafter) for drafter in drafters]
        self._learners = [*self._lookups, *drafters]
        self._adaptive = config.adaptive
        limit = config.num_speculative_tokens
        self._max_guesses = MAX_GUESSES[config.adaptive] if limit is None else limit
        self._attention_parity = attention_parity
        self._odds = Odds()
        self._cost = StepCost()
        self._overhead = self._samples = self._worth = 0.0
        self._load = 0.0  # of the step being drafted, in tokens at an empty context
        self._room = 0
        self.drafted: Counter[tuple[str, int]] = Counter()
        self.accepted: Counter[tuple[str, int]] = Counter()
        """Both by proposer and position in the draft."""

    def load_of(self, start: int, end: int) -> float:
        """The work of computing tokens `start` to `end`, attention included."""
        # Attention runs in float32 and in small tiles, at about half the linear layers' pace.
        return (end - start) * (1 + (start + end) / self._attention_parity)

    def draft(self, walks: Sequence[Walk], load: float, room: int) -> None:
        """Extends the walks by at most `room` tokens in all, in a step that has `load` already."""
        self._load, self._room = load, room
        live = list(walks) if self._learners and self._max_guesses else []
        while live:
            chances = {walk: self._look_up(walk) for walk in live}
            for account in self._accounts:
                self._consult(account, chances)
            live.sort(key=lambda walk: -walk.reach * chances[walk])
            live = [walk for walk in live if self._extend(walk, chances[walk])]
            live = [walk for walk in live if len(walk.rows) <= self._max_guesses]

    def observe(self, walk: Walk, verdict: Verdict) -> None:
        for guesses, sample in zip(walk.guesses, verdict.samples, strict=False):
            self._odds.learn(guesses, sample.token_id)
        for position, guesses in enumerate(walk.guesses[:-1]):
            self.drafted[guesses[0].source, position] += 1
            self.accepted[guesses[0].source, position] += position < len(verdict.samples) - 1
        for learner in self._learners:
            learner.observe(walk, verdict)

    def clock(self, load: float, kept: float, samples: int, forward: float, total: float) -> None:
        """Learns from a step's times: of the forward pass, and in all."""
        self._cost.observe(load, forward)
        for account in self._accounts:
            account.credit = min(account.credit + PROBE_SHARE * total, 1.0)
        if samples:
            # From the model and not the clock, since the difference of two large times is noise.
            predicted = self._cost.seconds(load) + total - forward
            overhead = min(predicted - self._cost.per_token * kept, 4 * self._cost.floor)
            self._overhead += (overhead - self._overhead) * 0.1
            self._samples += (samples - self._samples) * 0.1
            self._worth = self._overhead / self._samples

    def forget(self, request: int) -> None:
        for learner in self._learners:
            learner.forget(request)

    def _look_up(self, walk: Walk) -> float:
        guesses = walk.guesses[-1]
        guesses += [
            g for lookup in self._lookups for g in lookup.guess(walk) if walk.allows(g.token)
        ]
        return self._odds.rank(guesses)

    def _gain(self, walk: Walk, chance: float, tokens: int = 1) -> float:
        """Expected seconds saved by drafting a guess that is `tokens` long with what it forces."""
        load = self.load_of(len(walk.tokens), len(walk.tokens) + tokens)
        added = self._cost.seconds(self._load + load) - self._cost.seconds(self._load)
        kept = walk.reach * chance
        return kept * (self._worth + load * self._cost.per_token) - added

    def _consult(self, account: _Account, chances: dict[Walk, float]) -> None:
        drafter = account.drafter
        gains = {
            walk: max(self._gain(walk, account.accuracy), 0) - max(self._gain(walk, chance), 0)
            for walk, chance in chances.items()
        }
        if self._adaptive:
            walks = [walk for walk, gain in gains.items() if gain > 0]
        else:
            walks = [walk for walk, chance in chances.items() if chance < account.accuracy]
        backlogs = [drafter.backlog(walk) for walk in walks]
        spread = sum(min(backlog, 1) + backlog / HORIZON for backlog in backlogs)
        expected = account.cost.seconds(spread) if spread else 0
        probing = self._adaptive and sum(gains[walk] for walk in walks) <= expected
        if probing:
            walks = [min(chances, key=chances.__getitem__)]
            backlogs = [drafter.backlog(walks[0])]
            if account.credit < account.cost.seconds(backlogs[0]):
                return
        if not walks:
            return
        started = time.perf_counter()
        guesses = drafter.guess(walks)
        seconds = time.perf_counter() - started
        account.credit -= seconds * probing
        if any(backlogs):
            account.cost.observe(sum(backlogs), seconds)
        for walk, guess in zip(walks, guesses, strict=True):
            chance = 0.0
            if guess and walk.allows(guess.token):
                walk.guesses[-1].append(guess)
                chance = chances[walk] = self._odds.rank(walk.guesses[-1])
            if self._adaptive:
                account.accuracy += (chance - account.accuracy) * (0.3 if probing else 0.04)

    def _extend(self, walk: Walk, chance: float) -> bool:
        def pays(tokens: int) -> bool:
            fits = tokens <= self._room and len(walk.tokens) + tokens < walk.max_length
            return fits and (not self._adaptive or self._gain(walk, chance, tokens) > 0)

        if not chance or not pays(1) or walk.cursor.is_end(token := walk.guesses[-1][0].token):
            return False
        try:
            cursor = walk.cursor.fork()
            tokens = [token, *cursor.advance(token)]
            length = len(walk.tokens) + len(tokens)
            # Nothing is sampled after the last token, so it needs no computing.
            if cursor.is_done() or not pays(len(tokens)) or not walk.reserve(length):
                return False
            self._load += self.load_of(len(walk.tokens), length)
            self._room -= len(tokens)
            walk.extend(tokens, cursor, chance)
        except SchemaError:  # a dead end that the model itself may never enter
            return False
        return True
