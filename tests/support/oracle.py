"""transformers as the oracle of an engine's log probabilities."""

import pytest
import torch
import transformers

PROMPT = "The quick brown fox jumps over the lazy dog. Ada lives in London, and so on and on."


def load(folder, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def assert_logprobs_match(llm, folder, tolerance, oracle=None, count=24):
    result = llm.complete(PROMPT, raw=True, max_tokens=count, logprobs=5, ignore_eos=True, seed=1)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json")
    prompt, oracle = tokenizer.encode(PROMPT), oracle or load(folder)
    logits = oracle(torch.tensor([prompt + result.token_ids])).logits[0, len(prompt) - 1 : -1]
    wanted = logits[:, : len(tokenizer)].log_softmax(-1).tolist()
    assert len(result.logprobs) == count
    for entry, row in zip(result.logprobs, wanted, strict=True):
        assert entry.logprob == pytest.approx(max(row), abs=tolerance)
        assert [p for _, p in entry.top] == pytest.approx(
            [row[t] for t, _ in entry.top], abs=tolerance
        )
