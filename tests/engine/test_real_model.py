"""A few runs on SmolLM2-135M-Instruct, the default model and GPT-2. Each downloads once."""

from datetime import date
from decimal import Decimal
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from pydantic import BaseModel
from tiny_gguf import convert_granite

from typedraft import LLM
from typedraft._engine_options import DEFAULT_MODEL

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a list.",
    "Translate into French: the library opens at nine.",
    "List three uses of copper.",
    "What is 17 times 23? Explain.",
    "Write a short poem about a lighthouse.",
    "Summarise the plot of Hamlet.",
    "How do I boil an egg?",
    "Explain what 山 and 🦉 mean.",
    "Draft a polite note that cancels a meeting.",
]
NEAR_TIE = 0.005


class Person(BaseModel):
    name: str
    age: int
    city: str


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL) as opened:
        yield opened


def beside_transformers(llm, name, top=0):
    """Each token that `llm` writes, with transformers' log probabilities there, in float32."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    results = llm.complete(PROMPTS, max_tokens=32, ignore_eos=True, logprobs=top)
    for prompt, result in zip(PROMPTS, results, strict=True):
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert (result.usage.prompt_tokens, len(result.token_ids)) == (len(ids), 32)
        with torch.no_grad():
            logits = oracle(torch.tensor([ids + result.token_ids])).logits[0, len(ids) - 1 : -1]
        yield from zip(result.logprobs, logits.log_softmax(-1), strict=True)


def divergence(llm, name):
    """From transformers, in nats a token, over our 20 likeliest tokens and the rest."""
    total = []
    for entry, row in beside_transformers(llm, name, top=20):
        ids, logprobs = zip(*entry.top, strict=True)
        ours, theirs = (
            torch.cat([p, (1 - p.sum()).clamp(min=1e-6)[None]])
            for p in (torch.tensor(logprobs).exp(), row[[*ids]].exp())
        )
        total.append((theirs * (theirs / ours).log()).sum())
    return torch.stack(total).mean().item()


@pytest.mark.parametrize("name", [MODEL, DEFAULT_MODEL])
def test_greedy_output_equals_transformers_in_float32(name):
    with LLM(name) as llm:
        for entry, row in beside_transformers(llm, name):
            assert row.max() - row[entry.token_id] < NEAR_TIE, (entry, row.topk(2))
            assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=0.02)


@pytest.mark.parametrize(("quantization", "most"), [("int8", 0.01), ("int4", 0.25)])
def test_a_quantized_model_stays_near_transformers(quantization, most):
    with LLM(MODEL, quantization=quantization) as llm:
        assert 0 < (found := divergence(llm, MODEL)) < most, found


def test_the_default_model_as_a_gguf_file(tmp_path):
    LLM(DEFAULT_MODEL).close()  # which downloads it
    folder = Path(hf_hub_download(DEFAULT_MODEL, "config.json")).parent
    with LLM(convert_granite(folder, tmp_path / "granite.gguf", "Q8_0")) as llm:
        assert 0 < (found := divergence(llm, DEFAULT_MODEL)) < 0.02, found


def test_the_default_model_reads_dates_and_amounts_as_they_are_spelled():
    class Bill(BaseModel):
        issued: date
        units: int
        total: Decimal

    texts = [
        "Invoice of 16 Mar 2026. Units: 23,262. Total: $1,234.56",
        "Rechnung vom 16.03.2026\nStück: 23.262\nGesamt: 1.234,56 €",
    ]
    with LLM(DEFAULT_MODEL) as llm:
        bills = llm.generate(texts, schema=Bill, progress=False)
    assert bills == [Bill(issued=date(2026, 3, 16), units=23262, total=Decimal("1234.56"))] * 2


def test_scores_equal_transformers_on_the_default_model():
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    messages, wanted = [{"role": "user", "content": "Name the capital of Peru."}], []
    texts = ["Lima", "The capital of Peru is Lima.", "The capital of Peru is Quito.", "山"]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    for tokens in tokenizer(texts, add_special_tokens=False)["input_ids"]:
        rows = oracle(torch.tensor([ids + tokens])).logits[0, len(ids) - 1 : -1].log_softmax(-1)
        wanted.append(rows[range(len(tokens)), tokens].sum().item())
    with LLM(DEFAULT_MODEL) as llm:
        assert llm.score(messages, texts) == pytest.approx(wanted, abs=0.03)


def test_a_typed_record():
    examples = [("Bo, 7, lives in Oslo.", Person(name="Bo", age=7, city="Oslo"))]
    # Adaptive drafts follow the clock, and so would the number of steps.
    with LLM(MODEL, speculative_config={"adaptive": False}) as llm:
        result = llm.complete("Ada, 36, lives in London.", schema=Person, examples=examples)
    assert result.value == Person(name="Ada", age=36, city="London")
    assert result.usage.steps < result.usage.output_tokens / 2


def test_speculation_and_batching_change_no_token(llm):
    texts = ["Ada, 36, lives in London.", "Bob Marsh of Leeds turned 51.", "Ada is 37 and in Rome."]
    sampled = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 7}
    runs = [{"schema": s, "max_tokens": 32, **p} for s in (Person, None) for p in ({}, sampled)]
    with LLM(MODEL, speculative_config={"method": "none"}, enable_prefix_caching=False) as plain:
        wanted = [[plain.complete(text, **run).token_ids for text in texts] for run in runs]
    draft = {"model": MODEL, "quantization": "int8", "adaptive": False}
    with LLM(MODEL, speculative_config=draft) as drafting:
        for fast in (llm, drafting):
            assert [[r.token_ids for r in fast.complete(texts, **run)] for run in runs] == wanted
        assert drafting.stats().acceptance_by_proposer["draft_model"].accepted > 20


def test_gpt2_on_transformers_code_equals_transformers_and_gives_a_typed_value():
    name, prompts = "openai-community/gpt2", ["The capital of France is", "def add(a, b):"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(name)
    with LLM(name, max_num_batched_tokens=6) as gpt2:
        for prompt, result in zip(
            prompts, gpt2.complete(prompts, raw=True, max_tokens=20), strict=True
        ):
            inputs = tokenizer(prompt, return_tensors="pt")
            wanted = oracle.generate(**inputs, max_new_tokens=20, do_sample=False)
            assert result.token_ids == wanted[0, inputs["input_ids"].shape[1] :].tolist()
        examples = [("Bo, 7, lives in Oslo.", Person(name="Bo", age=7, city="Oslo"))]
        assert (
            gpt2.generate("Ada, 36, lives in London.", schema=Person, examples=examples).age == 36
        )
