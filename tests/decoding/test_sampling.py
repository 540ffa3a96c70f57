import numpy as np
import pytest
import torch
import transformers

from typedraft import ConfigError, SamplingParams
from typedraft.decoding import noise
from typedraft.decoding.sampler import Sampler, logprob_of

LOGITS = np.array([2.0, 1.5, -np.inf, 1.2, 0.3, 0.0, -0.7, -1.5, 1.9], np.float32)
DRAWS = 6000
CHI_SQUARE_LIMIT = 29.9  # exceeded once in 10,000 runs with 7 degrees of freedom


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"top_k": 3}, [transformers.TopKLogitsWarper(3)]),
        ({"top_p": 0.8}, [transformers.TopPLogitsWarper(0.8)]),
        ({"min_p": 0.1}, [transformers.MinPLogitsWarper(0.1)]),
        (
            {"top_k": 4, "top_p": 0.85},
            [transformers.TopKLogitsWarper(4), transformers.TopPLogitsWarper(0.85)],
        ),
    ],
)
@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_the_distribution(options, warpers, varied):
    scores = torch.tensor(LOGITS)[None] / 0.8
    expected = (
        transformers.LogitsProcessorList(warpers)(None, scores).softmax(-1)[0].numpy() * DRAWS
    )
    params = SamplingParams(temperature=0.8, **options)
    keys = [(i, 0) if varied == "seed" else (0, i) for i in range(DRAWS)]
    draws = [Sampler(params, noise.noise_key(s, 0, 0), 0).pick(LOGITS, [], p) for s, p in keys]
    counts, possible = np.bincount(draws, minlength=len(LOGITS)), expected > 0
    assert not counts[~possible].any()
    assert ((counts - expected)[possible] ** 2 / expected[possible]).sum() < CHI_SQUARE_LIMIT


def test_noise_is_gumbel_and_independent():
    tokens = np.arange(100_000)
    first = noise.gumbel(b"key", 0, tokens)
    assert (first.mean(), first.var()) == pytest.approx((np.euler_gamma, np.pi**2 / 6), rel=0.03)
    others = [noise.gumbel(b"key", 1, tokens), noise.gumbel(b"kez", 0, tokens), np.roll(first, 1)]
    assert all(abs(np.corrcoef(first, other)[0, 1]) < 0.015 for other in others)
    assert np.array_equal(noise.gumbel(b"key", 0, tokens[5::7]), first[5::7])


@pytest.mark.parametrize(
    ("options", "tokens", "winner"),
    [
        ({}, [], 0),
        ({"logit_bias": {7: 3.6, 2: 99}}, [], 7),
        ({"repetition_penalty": 1.2}, [0, 1], 8),
        ({"presence_penalty": 0.45}, [0, 1], 0),  # the prompt does not count
        ({"presence_penalty": 0.45}, [1, 0, 0, 0, 8], 0),
        ({"frequency_penalty": 0.45}, [1, 0, 0, 0, 8], 1),
    ],
)
def test_processors(options, tokens, winner):
    assert Sampler(SamplingParams(**options), b"", 1).pick(LOGITS, tokens, len(tokens)) == winner


def test_ties_go_to_the_lowest_id():
    assert Sampler(SamplingParams(), b"", 0).pick(np.array([0, 5, 5], np.float32), [], 0) == 1


def test_logprobs_are_of_the_masked_distribution():
    wanted, entry = torch.tensor(LOGITS).log_softmax(0).tolist(), logprob_of(4, LOGITS, 20)
    assert entry.logprob == pytest.approx(wanted[4], abs=1e-6)
    assert [token for token, _ in entry.top] == [0, 8, 1, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": 1.5},
        {"max_tokens": 0},
        {"min_tokens": 5, "max_tokens": 2},
        {"stop": [""]},
        {"stop": 5},
        {"stop_token_ids": 3},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {1: float("inf")}},
        {"timeout": 0},
        {"on_limit": "cut"},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        SamplingParams(**options)
