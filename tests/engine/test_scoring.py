"""`score` against transformers, and against itself however it is run."""

import asyncio
import random

import pytest
import torch
from families import FAMILIES
from oracle import PROMPT, assert_scores_match

from typedraft import ConfigError, ContextLengthError, RequestTimeoutError
from typedraft.engine.core.scheduler import Scheduler
from typedraft.engine.executors.local import LocalExecutor
from typedraft.testing import ScriptedLLM

import tiny
from scripts import assert_idle, prefers


@pytest.fixture
def steps(monkeypatch):
    """Each step's spans, as (start, end)."""
    seen, prepare = [], LocalExecutor.prepare

    def watched(self, spans):
        seen.append([(span.start, span.end) for span in spans])
        return prepare(self, spans)

    monkeypatch.setattr(LocalExecutor, "prepare", watched)
    return seen


@pytest.mark.parametrize("family", [*FAMILIES, "gemma"])
def test_each_family_scores_as_transformers_does(tmp_path, open_llm, family):
    shape = FAMILIES.get(family, {"head_dim": 16})
    folder = tiny.save_model(tmp_path, family, **shape, dtype=torch.float32)
    assert_scores_match(open_llm(folder, max_num_batched_tokens=20), folder, 1e-3)


def test_plain_torch_scores_as_transformers_does(model, open_llm, monkeypatch):
    monkeypatch.setenv("TYPEDRAFT_KERNELS", "torch")
    assert_scores_match(open_llm(), model, 1e-3)


@pytest.mark.parametrize("family", ["llama", "lfm2", "qwen3_5_text"])
def test_no_score_depends_on_the_batch_the_cache_or_preemption(tmp_path, open_llm, family):
    folder, chance = tiny.save_model(tmp_path, family, **FAMILIES[family]), random.Random(0)
    texts = ["".join(chance.choices(["~", "Ada ", "^"], k=chance.randrange(14))) for _ in range(30)]
    prompts = [PROMPT + "~" * count for count in range(0, 18, 3)]
    plain = open_llm(folder, enable_prefix_caching=False)
    wanted = [[plain.score(p, [text], raw=True)[0] for text in texts] for p in prompts]
    block_bytes = plain.stats().kv_cache_bytes // 8

    async def together(llm):
        noise = llm.acomplete(prompts, raw=True, max_tokens=30, ignore_eos=True, progress=False)
        return (await asyncio.gather(noise, *(llm.ascore(p, texts, raw=True) for p in prompts)))[1:]

    tight = {"kv_cache_memory_bytes": 14 * block_bytes, "max_num_batched_tokens": 7}
    for options in ({}, tight, {"block_size": 3, "max_num_seqs": 4}):
        assert asyncio.run(together(llm := open_llm(folder, **options))) == wanted
        assert_idle(llm)


def test_the_prompt_is_computed_once_and_the_continuations_in_one_step(open_llm, steps):
    llm, texts = open_llm(), [f"{digit}~^" for digit in range(10)]
    length = llm.complete(PROMPT, raw=True, max_tokens=1, cache_salt="x").usage.prompt_tokens
    steps.clear()
    for first in (0, length - 1):
        llm.score(PROMPT, [*texts, "0", "0~", ""], raw=True)
        assert steps == [[(first, length)], [(length, length + 2)] * 10]
        steps.clear()


def test_a_score_is_of_the_start_of_the_reply(scripted):
    llm = scripted(prefers({b"7": 40.0, b"8": 40.0}))
    assert llm.score("Pick", ["7", "87", ""]) == pytest.approx([-0.6931, -1.3863, 0], abs=1e-3)
    assert llm.script.vocabulary.decode(llm.script.prompts[-1]).endswith(b"assistant\n")
    assert llm.score("Pick", []) == []
    assert len(llm.score("Pick", map(str, range(600)))) == 600


@pytest.mark.parametrize(
    ("texts", "options", "error", "message"),
    [
        ("yes", {}, ConfigError, "list of texts"),
        ([1], {}, ConfigError, "list of texts"),
        (["\ud800"], {}, ConfigError, "cannot spell"),
        (["a"], {"temperature": 1}, ConfigError, "temperature"),
        (["a"], {"adapter": "x"}, ConfigError, "no adapter 'x'"),
        (["~" * 9000], {}, ContextLengthError, "context"),
        (["a"], {"timeout": 1e-9}, RequestTimeoutError, "timeout"),
    ],
)
def test_bad_input_is_named(llm, texts, options, error, message):
    with pytest.raises(error, match=message):
        llm.score("hi", texts, **options)
    assert_idle(llm)


def test_a_script_gives_its_scores():
    assert ScriptedLLM([[-1.0, -2.0]]).score("hi", ["a", "b"]) == [-1, -2]
    with pytest.raises(ConfigError, match="a number for each"):
        ScriptedLLM(["a"]).score("hi", ["a", "b"])


def test_many_texts_are_scored_in_waves_that_hold_few_copies_of_the_prompt(llm, monkeypatch):
    waiting, add = [], Scheduler.add

    def counted(scheduler, sequence):
        add(scheduler, sequence)
        waiting.append(len(scheduler.waiting) + len(scheduler.running))

    monkeypatch.setattr(Scheduler, "add", counted)
    texts = [f"{number} x~" for number in range(200)]
    assert llm.score("Count.", texts)[-3:] == llm.score("Count.", texts[-3:])
    assert max(waiting) <= 32
