"""No request can stall the engine, or run on for ever."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from typedraft import ConfigError, Grammar, Regex, RequestTimeoutError, SchemaError, TruncatedError
from typedraft.decoding.repetition import LOOP_TOKENS
from typedraft.engine.chat.tokenizer import Tokenizer
from typedraft.engine.runtime import build
from typedraft.grammars import cursor
from typedraft.grammars.backends.xgrammar import XGrammarMatcher

import tiny
from scripts import assert_idle, prefers, says
from serving import eventually

WORDS = Grammar('root ::= ([a-z]+ " ")+')


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=4096)


@pytest.mark.parametrize(
    "source",
    [
        'root ::= "a"{100000}',
        'root ::= "(" root "a"{100000} | "x"',
        "start: /((a{1000}){1000}){1000}/",
        'start: "a"{10000000}',
    ],
)
def test_forced_text_stops_at_max_tokens(llm, source):
    result = llm.complete(
        "hi",
        schema=Grammar(source),
        describe_schema=False,
        max_tokens=600,
        logit_bias={llm._engine.tokenizer.vocabulary.ids[b"("]: 99},
    )
    assert isinstance(result.error, TruncatedError) and len(result.token_ids) == 600
    assert_idle(llm)


def test_a_slow_mask_holds_up_only_its_own_request(open_llm, monkeypatch):
    llm, options = open_llm(), {"schema": WORDS, "max_tokens": 12, "describe_schema": False}
    wanted = llm.complete("hi", **options).token_ids
    entered, release, mask = threading.Event(), threading.Event(), XGrammarMatcher.mask

    def blocking(matcher):
        if threading.current_thread().name.startswith("typedraft"):
            entered.set()
            assert release.wait(20)
        return mask(matcher)

    monkeypatch.setattr(XGrammarMatcher, "mask", blocking)
    monkeypatch.setattr(cursor, "CREDIT_SECONDS", -1)
    with ThreadPoolExecutor(2) as pool:
        slow = pool.submit(llm.complete, "hi", **options)
        timed = pool.submit(llm.complete, "hi", timeout=0.5, **options)
        assert entered.wait(20)
        monkeypatch.setattr(cursor, "CREDIT_SECONDS", 0.1)
        assert len(llm.complete("plain", max_tokens=5, ignore_eos=True).token_ids) == 5
        assert isinstance(timed.result().error, RequestTimeoutError) and not slow.done()
        release.set()
        assert slow.result().token_ids == wanted
    assert_idle(llm)


def test_slow_masks_change_no_token_under_preemption(open_llm, monkeypatch):
    prompts = [f"Text {number}. " * 3 for number in range(6)]
    options = {
        "schema": list[str],
        "describe_schema": False,
        "max_tokens": 40,
        "temperature": 1,
        "seed": 1,
    }
    wanted = [result.token_ids for result in open_llm().complete(prompts, **options)]
    monkeypatch.setattr(cursor, "CREDIT_SECONDS", -1)
    tight = open_llm(kv_cache_memory_bytes=9 * 16 * 2 * 2 * 2 * 12 * 4)
    assert [result.token_ids for result in tight.complete(prompts, **options)] == wanted
    assert tight.stats().preemptions
    assert_idle(tight)


def test_a_mask_past_the_limit_fails_its_request(llm, monkeypatch):
    monkeypatch.setattr(cursor, "MAX_MASK_SECONDS", 0)
    with pytest.raises(SchemaError, match="ambiguous"):
        llm.generate("hi", schema=WORDS)


def test_a_step_that_does_not_end_is_seen(scripted, monkeypatch):
    monkeypatch.setattr(build, "STUCK_SECONDS", 0.1)
    release = threading.Event()
    llm = scripted(lambda *_: release.wait(20) and {})
    loop = llm._engine.loop
    time.sleep(0.2)
    assert not loop.is_stuck()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(llm.complete, "hi", max_tokens=1)
        eventually(loop.is_stuck)
        release.set()
    eventually(lambda: not loop.is_stuck())


ZEROS = "[" + "0, " * 599 + "0]"


@pytest.mark.parametrize(
    ("schema", "options", "is_cut"),
    [
        (list[int], {}, True),
        (None, {}, True),
        (Regex(r"\[[0, ]*\]"), {}, True),
        (list[int], {"max_tokens": 3000}, False),
        ({"type": "array", "maxItems": 600}, {}, False),
        ({"type": "array", "maxItems": 100_000}, {}, False),
        (Regex(r"\[(0, ){0,700}0\]"), {}, False),
    ],
)
def test_a_loop_is_cut_unless_something_bounds_it(scripted, long_model, schema, options, is_cut):
    result = scripted(says(ZEROS), path=long_model).complete("hi", schema=schema, **options)
    if is_cut:
        assert result.finish_reason == "length" and 0 <= len(result.token_ids) - LOOP_TOKENS < 9
        assert schema is None or "repeated itself" in str(result.error)
    else:
        assert result.text == ZEROS and not result.error


def test_the_same_value_under_different_keys_is_no_loop(scripted, long_model):
    keys = [f"k{number}" for number in range(200)]
    schema = {
        "type": "object",
        "properties": {key: {"type": "boolean"} for key in keys},
        "required": keys,
    }
    llm = scripted(prefers({b"t": 9}), path=long_model)
    assert llm.generate("hi", schema=schema, describe_schema=False) == dict.fromkeys(keys, True)


def test_a_prompt_is_encoded_once_for_all_samples(llm, monkeypatch):
    calls, encode = [], Tokenizer.encode_chat
    monkeypatch.setattr(Tokenizer, "encode_chat", lambda *given: calls.append(1) or encode(*given))
    assert len(llm.complete("hi", n=8, max_tokens=1).samples) == 8
    assert all(sample.error for sample in llm.complete("qz" * 2000, n=8).samples)
    assert len(calls) == 2


def test_few_copies_of_large_options_are_in_flight(scripted):
    llm, batches = scripted(says("ok")), []
    submit = (loop := llm._engine.loop).submit
    loop.submit = lambda *given: (submit(*given), batches.append(len(loop._sinks)))
    llm.script.delay = 0.01
    assert len(llm.complete("hi", n=12, prediction="x" * 7_000_000).samples) == 12
    assert max(batches) <= 2


def test_a_token_past_the_embeddings_is_refused(tmp_path, open_llm):
    (tokenizer := tiny.byte_level()).add_special_tokens(["<image>"])
    llm = open_llm(tiny.save_model(tmp_path, tokenizer=tokenizer, padding=-1))
    with pytest.raises(ConfigError, match="names token"):
        llm.generate("a<image>", raw=True)
    assert len(llm.complete("a<image>", max_tokens=2, ignore_eos=True).token_ids) == 2


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
def test_an_extreme_penalty_still_gives_a_value(llm, penalty):
    assert llm.generate("true false", schema=bool, repetition_penalty=penalty) in (True, False)


@pytest.mark.slow
def test_a_forked_child_can_open_a_model(tmp_path):
    script = """
import multiprocessing, sys, torch, typedraft
torch.set_num_threads(2)
torch.ones(1 << 22).exp()
def ask(_):
    return typedraft.generate("hi", max_tokens=3)
wanted = ask(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map_async(ask, [0]).get(40) == [wanted]
"""
    wide = tiny.save_model(tmp_path, hidden_size=384, intermediate_size=1024)
    script = f"import os; os.environ['TYPEDRAFT_MODEL'] = {str(wide)!r}{script}"
    subprocess.run([sys.executable, "-c", script], check=True)
