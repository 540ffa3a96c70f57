"""Ranks, replicas and split prefill, with real processes."""

import json
import os
import time
from dataclasses import replace

import psutil
import pytest
import torch
from pydantic import BaseModel, Field

from typedraft import LLM, ConfigError, EngineClosedError, ray_data
from typedraft.engine.config import EngineConfig
from typedraft.engine.models.layers import Residual
from typedraft.engine.models.shard import Shard

import tiny
from scripts import assert_idle
from serving import alive, eventually
from tiny import load

pytestmark = pytest.mark.slow

PROMPTS = [f"The quick brown fox {number} jumps over the lazy dog. " * 4 for number in range(6)]
EXACT = {"dtype": "float32", "speculative_config": {"adaptive": False}}


class Record(BaseModel):
    name: str = Field(pattern="^.{0,12}$")
    tags: list[bool] = Field(max_length=3)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Three KV heads and three layers, so that every split is uneven."""
    shape = {"num_key_value_heads": 3, "num_hidden_layers": 3, "max_position_embeddings": 8192}
    return tiny.save_model(tmp_path_factory.mktemp("model"), attention_bias=True, **shape)


def answers(llm):
    results = llm.complete(PROMPTS, schema=Record, logprobs=0)
    results += llm.complete(PROMPTS, max_tokens=20, logprobs=0)
    return [r.token_ids for r in results], [e.logprob for r in results for e in r.logprobs]


@pytest.fixture(scope="module")
def wanted(model):
    with LLM(model, **EXACT) as llm:
        return answers(llm)


def descendants():
    return alive(psutil.Process().children(recursive=True))


@pytest.fixture(autouse=True)
def no_process_outlives_close():
    yield
    eventually(lambda: not descendants(), 15)


def assert_on_loopback():
    sockets = [s for p in [psutil.Process(), *descendants()] for s in p.net_connections()]
    addresses = {end.ip for s in sockets if s.status == psutil.CONN_LISTEN for end in [s.laddr]}
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def busy_stream(llm, **options):
    stream = llm.stream(
        PROMPTS[0], max_tokens=3000, ignore_eos=True, temperature=1, seed=1, **options
    )
    return next(stream), stream


@pytest.mark.parametrize(("ranks", "stages"), [(2, 1), (1, 2), (2, 2)])
def test_a_split_model_gives_the_same_output_and_a_lost_rank_is_an_error(
    model, wanted, ranks, stages
):
    with LLM(model, tensor_parallel_size=ranks, pipeline_parallel_size=stages, **EXACT) as llm:
        tokens, logprobs = answers(llm)
        assert tokens == wanted[0] and logprobs == pytest.approx(wanted[1], abs=1e-3 * (ranks - 1))
        assert llm.stats().accepted_tokens and len(descendants()) == ranks * stages
        assert_on_loopback()
        _, stream = busy_stream(llm)
        descendants()[-1].kill()
        started = time.monotonic()
        with pytest.raises(EngineClosedError, match="rank"):
            list(stream)
        with pytest.raises(EngineClosedError, match="rank"):
            llm.generate("hi")
        assert time.monotonic() - started < 30


def test_a_rank_holds_only_its_shard(model):
    part = load(EngineConfig(model=model), Shard(1, 2, 1, 2))
    assert [(layer.index, layer.mixer.kv_heads) for layer in part.spec.layers] == [(1, 2), (2, 2)]
    assert (part.embedding, [type(each) for each in part.parts]) == (None, [Residual] * 4)


def test_replicas_route_by_prefix_and_a_dead_one_loses_no_request(model, wanted, monkeypatch):
    with LLM(model, data_parallel_size=2, **EXACT) as replicas:
        assert answers(replicas) == wanted
        members = replicas._engine.loop._replicas
        assert all(member.worker.call("stats").result().output_tokens for member in members)
        for prompt in PROMPTS:
            usage = replicas.complete(prompt, max_tokens=1).usage
            assert usage.prompt_tokens - usage.cached_tokens <= 16
        assert_idle(replicas)
        with monkeypatch.context() as forked:
            forked.setattr(os, "getpid", lambda: 0)
            with pytest.raises(EngineClosedError, match="after the fork"):
                replicas.generate("hi")

        first, stream = busy_stream(replicas, logprobs=0)
        [victim] = [member for member in members if member.flights]
        victim.worker._process.kill()
        assert answers(replicas) == wanted
        pieces = [first, *stream]
        with LLM(model, **EXACT) as single:
            whole = [*busy_stream(single)[1]][-1].text
        assert "".join(piece.delta for piece in pieces) == whole
        eventually(lambda: len(members) == 2 and victim not in members)
        assert answers(replicas) == wanted
        for process in descendants():
            process.kill()
        with pytest.raises(EngineClosedError, match="stopped"):
            replicas.generate("hi")


def test_a_workers_error_reaches_the_caller(model):
    with pytest.raises(ConfigError, match="One block takes"):
        LLM(model, data_parallel_size=2, kv_cache_memory_bytes=1)


def test_split_prefill_and_its_fallbacks(model, wanted, monkeypatch, caplog):
    with LLM(model, disaggregated_prefill=True, **EXACT) as llm:
        assert answers(llm) == wanted
        stats = llm.stats()
        assert stats.prompt_tokens - stats.cached_tokens <= 16 * 12
        assert stats.transferred_tokens > 500 and not stats.failed_transfers
        assert_on_loopback()

        connector = llm._engine.loop.connector
        take = connector.take
        faults = [
            {"layout": "another model"},
            {"last_hash": b"x"},
            {"data": torch.zeros(64, dtype=torch.uint8)},
        ]
        for failures, fault in enumerate([*faults, None], 1):
            if fault is None:
                descendants()[0].kill()
            monkeypatch.setattr(connector, "take", lambda t, f=fault: replace(take(t), **f))
            result = llm.complete(PROMPTS[0], max_tokens=20, cache_salt=str(failures))
            assert (result.token_ids, result.usage.cached_tokens) == (wanted[0][6], 0)
            assert llm.stats().failed_transfers == failures
        assert "blocks are for another model" in caplog.text
        assert_idle(llm)


def test_on_ray(model, wanted, llm):
    import ray

    from typedraft.engine.process.on_ray import using_ray

    on_ray = {"distributed_executor_backend": "ray", **EXACT}
    with using_ray():
        with LLM(model, tensor_parallel_size=2, **on_ray) as split:
            assert answers(split)[0] == wanted[0]
            assert_on_loopback()
        with LLM(model, disaggregated_prefill=True, **on_ray) as split:
            assert answers(split) == wanted and split.stats().transferred_tokens
        with LLM(model, data_parallel_size=2, **on_ray) as replicas:
            first, stream = busy_stream(replicas)
            [victim] = [member for member in replicas._engine.loop._replicas if member.flights]
            ray.kill(victim.worker._actor)
            assert answers(replicas) == wanted
            assert [first, *stream][-1].result.usage.output_tokens == 3000
        dataset = ray.data.from_items([{"text": text} for text in ("a", None, "b")])
        rows = ray_data.extract(
            dataset, "text", schema=list[bool], model=str(model), max_tokens=9, on_limit="close"
        ).take_all()
    by_text = {row["text"]: row for row in rows}
    assert by_text[None]["value"] is None and "ConfigError" in by_text[None]["error"]
    expected = llm.extract("a", schema=list[bool], max_tokens=9, on_limit="close").value
    assert json.loads(by_text["a"]["value"]) == expected and not ray.is_initialized()
