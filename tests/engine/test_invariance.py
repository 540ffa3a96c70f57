"""Speed never changes the answer: the same tokens and log probabilities, however they are run."""

import asyncio

import pytest
import torch

from typedraft import LLM, Regex
from typedraft.draft_models.speculator import Speculator
from typedraft.engine.kernels.cpu import abi

from scripts import assert_idle

RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^.{0,12}$"},
        "colour": {"enum": ["red", "green", "greenish", None]},
        "ok": {"type": "boolean"},
        "tags": {"type": "array", "items": {"enum": ["red", "Ada", 12]}, "maxItems": 4},
    },
    "required": ["name", "colour", "ok", "tags"],
    "additionalProperties": False,
}
STEM = "The quick brown fox jumps over the lazy dog. " * 3
PENALISED = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2}
REQUESTS = [
    {
        "prompt": STEM + "Ada lives in London. " * index,
        "schema": schema,
        "describe_schema": False,
        "max_tokens": 48,
        "seed": index,
        "logprobs": 2,
        **sampling,
    }
    for index, schema in enumerate([None, RECORD, Regex(r"(Ada|Bob) [a-z]{3,30} in London\.")])
    for sampling in (
        {},
        PENALISED,
        {"temperature": 0.8},
        {"temperature": 0.8, "top_p": 0.9, "top_k": 50, **PENALISED},
    )
]
NONE = {"method": "none"}
BLOCK_BYTES = 16 * 2 * 2 * 2 * 12 * 4


def outputs(results):
    return [(result.token_ids, result.logprobs, result.text) for result in results]


def one_by_one(llm):
    return outputs(llm.complete(**request) for request in REQUESTS)


def together(llm):
    async def run():
        return await asyncio.gather(*(llm.acomplete(**request) for request in REQUESTS))

    return outputs(asyncio.run(run()))


@pytest.fixture(scope="module")
def plain(model):
    with LLM(model, speculative_config=NONE, enable_prefix_caching=False) as llm:
        reference = one_by_one(llm)
    assert len({text for *_, text in reference}) >= 10
    return reference


def test_cold_warm_and_batched(open_llm, plain):
    llm = open_llm(speculative_config=NONE)
    assert together(llm) == plain
    assert one_by_one(llm) == plain
    assert llm.stats().cached_tokens > 0


@pytest.mark.parametrize(("chunk", "block_size"), [(1, 16), (5, 4), (16, 16), (33, 32)])
def test_any_chunk_size(open_llm, plain, chunk, block_size):
    assert together(open_llm(max_num_batched_tokens=chunk, block_size=block_size)) == plain


@pytest.mark.parametrize("threads", [1, 2])
def test_any_thread_count(open_llm, plain, monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert together(open_llm()) == plain


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("method", ["ngram", "suffix", "draft_model", "auto"])
def test_any_speculation(open_llm, draft_model, plain, monkeypatch, method, adaptive):
    # A tiny model's steps are too quick for drafts to pay, so the controller is told of slow ones.
    observe = Speculator.observe_step
    slow = {"forward_seconds": 0.5, "total_seconds": 0.5}
    monkeypatch.setattr(Speculator, "observe_step", lambda self, **s: observe(self, **s | slow))
    config = {"method": method, "adaptive": adaptive}
    if method in ("draft_model", "auto"):
        config |= {"model": draft_model, "quantization": "int8" if adaptive else None}
    llm = open_llm(speculative_config=config)
    assert one_by_one(llm) == plain
    assert together(llm) == plain
    stats = llm.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert_idle(llm)


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("speculating", [False, True])
def test_under_preemption(open_llm, draft_model, plain, caching, speculating):
    llm = open_llm(
        kv_cache_memory_bytes=9 * BLOCK_BYTES,
        enable_prefix_caching=caching,
        speculative_config={"model": draft_model, "adaptive": False} if speculating else NONE,
    )
    batches = [
        llm.complete(**{**request, "prompt": [request["prompt"]] * 4}) for request in REQUESTS
    ]
    assert [outputs(batch) for batch in batches] == [[solo] * 4 for solo in plain]
    assert together(llm) == plain
    assert llm.stats().preemptions > 0
    assert_idle(llm)


@pytest.mark.parametrize("isa", abi.usable_instruction_sets())
@pytest.mark.parametrize(
    "options", [{"quantization": "int8"}, {"quantization": "int4"}, {"kv_cache_dtype": "bfloat16"}]
)
def test_in_each_format_on_each_instruction_set(open_llm, monkeypatch, isa, options):
    monkeypatch.setenv("TYPEDRAFT_KERNELS", isa)
    alone = one_by_one(open_llm(**options, speculative_config=NONE))
    assert together(open_llm(**options, speculative_config={"adaptive": False})) == alone


@pytest.mark.parametrize("backend", ["llguidance", "xgrammar", "outlines"])
def test_under_each_backend(open_llm, backend):
    alone = one_by_one(open_llm(grammar_backend=backend, speculative_config=NONE))
    llm = open_llm(grammar_backend=backend, speculative_config={"adaptive": False})
    assert together(llm) == together(llm) == alone
