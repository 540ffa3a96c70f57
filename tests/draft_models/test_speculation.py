"""Drafts of every quality leave the output alone, and are made only where they pay."""

import asyncio
import json
import random
import shutil

import pytest
import safetensors.torch

from typedraft import Regex, SamplingParams, SpeculativeConfig
from typedraft.decoding.sampler import Sampler, TokenLogprob
from typedraft.decoding.spans import Verdict
from typedraft.draft_models import speculator
from typedraft.draft_models.cost import StepCost
from typedraft.draft_models.host_time import HostTime
from typedraft.draft_models.odds import Odds
from typedraft.draft_models.proposers import model as model_drafter
from typedraft.draft_models.proposers.suffix import SuffixLookup
from typedraft.draft_models.walk import Walk
from typedraft.engine.core.step import EngineCore
from typedraft.grammars.cursor import Cursor

import tiny
from scripts import Replay, assert_idle, drafting, says

NONE = {"method": "none"}
SENTENCE = "The quick brown fox jumps over the lazy dog."


@pytest.mark.parametrize("schema", [None, Regex("[0-9]+")])
def test_an_end_token_in_the_middle_of_a_draft(scripted, vocabulary, schema):
    draft = [*vocabulary.encode(b"58"), tiny.TURN_END, *vocabulary.encode(b"79")]
    llm = scripted(says("58"), speculative_config=drafting(Replay(draft)))
    result = llm.complete("hi", schema=schema)
    assert (result.value, result.token_ids, result.usage.steps) == ("58", draft[:3], 1)


def test_a_mixed_batch_equals_its_solo_runs(open_llm, vocabulary):
    digits = Regex("[0-9]{9,12}")
    requests = {"a": digits, "b": None, "c": digits}
    options = {"raw": True, "max_tokens": 12}
    plain = open_llm(speculative_config=NONE)
    solo = {p: plain.complete(p, schema=s, **options).token_ids for p, s in requests.items()}
    drafts = {
        "a": [],
        "b": solo["b"][:2],
        "c": [solo["c"][0], vocabulary.ids[b"x"], *solo["c"][2:4]],
    }
    proposer = Replay(lambda prompt: drafts[vocabulary.decode(prompt).decode()])
    llm = open_llm(speculative_config=drafting(proposer))

    async def run():
        calls = (llm.acomplete(p, schema=s, **options) for p, s in requests.items())
        return await asyncio.gather(*calls)

    results = asyncio.run(run())
    assert [result.token_ids for result in results] == list(solo.values())
    # The illegal guess never reaches the model; the two after it do, a step later.
    assert [(r.usage.drafted_tokens, r.usage.accepted_tokens) for r in results] == [
        (0, 0),
        (2, 2),
        (3, 3),
    ]


def test_a_draft_walks_from_a_copied_value_through_the_next_key(scripted):
    answer = '{"working": "over the lazy dog", "answer": "Ada lives in London"}'
    fields = {"working": {"type": "string"}, "answer": {"type": "string"}}
    schema = {"properties": fields, "required": [*fields], "type": "object"}
    config = {"method": "ngram", "adaptive": False, "num_speculative_tokens": 30}
    result = scripted(says(answer), speculative_config=config).complete(answer, schema=schema)
    assert result.text == answer
    assert result.usage.steps <= 3 < result.usage.accepted_tokens


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_draft_model_shares_the_targets_noise_and_masks(open_llm, model, temperature):
    config = {"method": "draft_model", "model": model, "adaptive": False}
    llm = open_llm(speculative_config=config, dtype="float32")  # or the draft would be rounded
    for schema in (None, Regex("([a-z]{3} in London, ){9}")):
        usage = llm.complete(
            "hi", schema=schema, temperature=temperature, seed=1, max_tokens=60
        ).usage
        assert usage.accepted_tokens == usage.drafted_tokens > 8
    stats = llm.stats()
    assert stats.acceptance_by_proposer["draft_model"].accepted == stats.accepted_tokens
    assert (
        sum(position.drafted for position in stats.acceptance_by_position) == stats.drafted_tokens
    )


@pytest.mark.parametrize(
    "shape", [{"max_position_embeddings": 30}, {"padding": 0}, {"padding": 90}]
)
def test_a_draft_model_with_a_shorter_context_or_other_padding(open_llm, tmp_path, shape):
    config = {
        "method": "draft_model",
        "model": tiny.save_model(tmp_path, **shape),
        "adaptive": False,
    }
    options = {"max_tokens": 50, "ignore_eos": True, "temperature": 1, "seed": 0}
    llm = open_llm(speculative_config=config, max_num_batched_tokens=12)
    result = llm.complete("hi there", **options)
    assert result.token_ids == open_llm().complete("hi there", **options).token_ids
    assert result.usage.drafted_tokens > 0
    assert_idle(llm)


def renumbered(model, folder):
    """The same model, with the ids of its ordinary tokens in reverse."""
    shutil.copytree(model, folder)
    description = json.loads((folder / "tokenizer.json").read_text())
    vocab, first = description["model"]["vocab"], len(tiny.SPECIAL)
    ids = [*range(first), *reversed(range(first, len(vocab)))]
    vocab |= {text: ids[token] for text, token in vocab.items()}
    (folder / "tokenizer.json").write_text(json.dumps(description))
    weights = safetensors.torch.load_file(model / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name][: len(ids)] = weights[name][ids]
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return folder


def test_a_draft_model_with_another_tokenizer_guesses_through_bytes(model, tmp_path, open_llm):
    def complete(**config):
        llm = open_llm(speculative_config={"adaptive": False, **config})
        result = llm.complete("Ada 山 lives", schema=Regex("[a-z ]{90}"))
        assert_idle(llm)
        return result.token_ids, result.usage.steps

    wanted, steps = complete(method="none")
    tokens, few_steps = complete(method="draft_model", model=renumbered(model, tmp_path / "same"))
    assert tokens == wanted and few_steps < steps / 2
    other = tiny.save_model(tmp_path, tokenizer=tiny.byte_level(["zebra zoo zigzag"] * 3))
    assert complete(method="draft_model", model=other)[0] == wanted


def test_earlier_outputs_feed_drafts_within_one_tenant(scripted):
    llm = scripted(says(SENTENCE), speculative_config={"method": "suffix", "adaptive": False})
    first, again, other = (llm.complete("~" * 40, cache_salt=salt).usage for salt in "aab")
    assert again.steps <= 3 < first.steps == other.steps
    assert again.cached_tokens > 0 == other.cached_tokens


@pytest.mark.parametrize("draft", [[10**9, -1], ["x"], None])
@pytest.mark.filterwarnings("ignore:Replay.propose failed")
def test_a_broken_proposer_fails_no_request(scripted, draft):
    assert (
        scripted(says("fine"), speculative_config=drafting(Replay(draft))).generate("hi") == "fine"
    )


def walk_of(vocabulary, tokens, request=0):
    params = SamplingParams()
    cursor, sampler = Cursor(vocabulary, None, params), Sampler(params, b"", 1)
    return Walk(request, list(tokens), cursor, sampler, 10**6, lambda _: True)


def test_the_suffix_store_is_bounded(vocabulary):
    lookup, chance, tokens = SuffixLookup(capacity=500), random.Random(0), [5]
    for _ in range(2000):
        tokens.append(chance.randrange(3, 300))
        lookup.observe(walk_of(vocabulary, tokens[:-1]), Verdict([TokenLogprob(tokens[-1], 0)]))
        assert len(lookup) <= 1020
    assert next(lookup.guess(walk_of(vocabulary, tokens[:-9]))).token == tokens[-9]


@pytest.mark.parametrize("temperature", [0, 1])
def test_several_guesses_at_a_position_change_no_token(open_llm, model, monkeypatch, temperature):
    def counted(core, sequence, verdict):
        right_leaves.append(bool(verdict.after_leaf))
        commit(core, sequence, verdict)

    def second_first(source, walk, logits):
        guesses = sample(source, walk, logits)
        if len(walk.tokens) % 3 == 0:
            guesses.reverse()
        return [guess._replace(kind=n, prior=0.9 / 9**n) for n, guess in enumerate(guesses)]

    async def tokens(llm):
        options = {"temperature": temperature, "seed": 3, "max_tokens": 50, "logprobs": 2}
        schemas = [None, Regex("([a-z]{3,9} in London, ){9}"), list[int], None]
        calls = (llm.acomplete("hi " * n, schema=x, **options) for n, x in enumerate(schemas, 1))
        return [(result.token_ids, result.logprobs) for result in await asyncio.gather(*calls)]

    wanted = asyncio.run(tokens(open_llm(speculative_config=NONE)))
    right_leaves, commit, sample = [], EngineCore._commit_after_leaf, model_drafter._sample
    monkeypatch.setattr(EngineCore, "_commit_after_leaf", counted)
    monkeypatch.setattr(model_drafter, "_sample", second_first)
    monkeypatch.setattr(Odds, "learn", lambda *_: None)
    monkeypatch.setattr(HostTime, "end_step", lambda *_: 0)
    monkeypatch.setattr(
        speculator.Speculator,
        "_gain",
        lambda _, walk, chance, tokens=1, others=0: chance * (len(walk.rows) < 5),
    )
    monkeypatch.setattr(speculator.Speculator, "_leaf_pays", lambda *_: True)
    config = {"method": "draft_model", "model": model}
    llm = open_llm(speculative_config=config)
    assert asyncio.run(tokens(llm)) == wanted and sum(right_leaves) > 8
    assert_idle(llm)


class Machine:
    """Runs a real speculator against a made-up clock: 20 ms to read the weights, 2 ms a token."""

    def __init__(self, vocabulary, monkeypatch, accuracy, propose_seconds=0.0):
        self.vocabulary, self.accuracy, self.propose_seconds = vocabulary, accuracy, propose_seconds
        self.now, self.chance, self.requests = 0.0, random.Random(0), 0
        for clock in ("perf_counter", "thread_time"):
            monkeypatch.setattr(speculator.time, clock, lambda: self.now)
        config = SpeculativeConfig(method="none", proposer=self)
        self.speculator = speculator.Speculator(config, vocabulary, 10**9)

    def propose(self, prompt, output):
        self.now += self.propose_seconds
        return [50 if self.chance.random() < self.accuracy else 51]  # the model always says 50

    @staticmethod
    def forward(tokens):
        return max(0.02, 0.002 * tokens) + 0.0001 * tokens

    def run(self, batch, steps=300):
        """Speed relative to no speculation, and guesses for each request and step."""
        begun, made, guesses = self.now, 0, 0
        for _ in range(steps):
            started, self.requests = self.now, self.requests + batch
            walks = [walk_of(self.vocabulary, [5], self.requests + i) for i in range(batch)]
            self.speculator.draft(walks, batch, 512 - batch)
            self.speculator.catch_up()
            kept = 0
            for walk in walks:
                count = [*walk.tokens[1:], 51].index(51) + 1
                self.speculator.observe(walk, Verdict([TokenLogprob(50, 0)] * count))
                kept += count
            load = sum(len(walk.tokens) for walk in walks)
            self.now += self.forward(load)
            self.speculator.observe_step(load, kept, kept, self.forward(load), self.now - started)
            made, guesses = made + kept, guesses + load - batch
        return made / batch * self.forward(batch) / (self.now - begun), guesses / batch / steps


def test_drafts_shrink_when_compute_bound_and_grow_back(vocabulary, monkeypatch):
    machine = Machine(vocabulary, monkeypatch, accuracy=0.7)
    assert machine.run(1)[0] > 2
    speed, guesses = machine.run(48, 100)
    assert speed > 0.95 and guesses < 0.1
    assert machine.run(1)[0] > 2


@pytest.mark.parametrize("batch", [1, 8, 32])
@pytest.mark.parametrize(("accuracy", "seconds"), [(0, 0), (0, 0.004), (1, 0.05)])
def test_a_wrong_or_slow_drafter_costs_under_5_percent(
    vocabulary, monkeypatch, batch, accuracy, seconds
):
    assert Machine(vocabulary, monkeypatch, accuracy, seconds).run(batch)[0] > 0.95


@pytest.mark.parametrize("batch", [24, 48])
def test_a_batch_that_follows_a_lone_request_does_not_draft_at_its_prices(
    vocabulary, monkeypatch, batch
):
    machine = Machine(vocabulary, monkeypatch, accuracy=0.7)
    machine.run(1)
    assert machine.run(batch, 3)[0] > 0.95


def test_a_drafter_that_improves_is_used_again(vocabulary, monkeypatch):
    machine = Machine(vocabulary, monkeypatch, accuracy=0, propose_seconds=0.002)
    machine.run(1)
    assert machine.run(1)[1] < 0.3
    machine.accuracy = 0.95
    machine.run(1)
    assert machine.run(1)[0] > 2


def test_step_cost_learns_both_terms_through_stalls():
    cost, chance = StepCost(), random.Random(0)
    for step in range(400):
        tokens = chance.choice([1, 2, 100])
        cost.observe(tokens, max(0.05, 0.001 * tokens) * (30 if step % 50 == 0 else 1))
    assert (cost.floor_seconds, cost.token_seconds) == pytest.approx((0.05, 0.001), rel=0.15)
