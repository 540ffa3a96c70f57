"""transformers as the oracle of an engine's log probabilities."""

import pytest
import torch
import transformers

PROMPT = "The quick brown fox jumps over the lazy dog. Ada lives in London, and so on and on."


def load(folder, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def assert_logprobs_match(llm, folder, tolerance, oracle=None, count=24, **options):
    options |= {"raw": True, "max_tokens": count, "logprobs": 5, "ignore_eos": True, "seed": 1}
    result = llm.complete(PROMPT, **options)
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


def assert_scores_match(llm, folder, tolerance, oracle=None, **options):
    texts = ["~", " Ada lives in Paris, or so they say", " Ada lives in Rome", " Ada", " 12", "^^"]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json")
    prompt, oracle, wanted = tokenizer.encode(PROMPT), oracle or load(folder), []
    for tokens in (tokenizer.encode(text, add_special_tokens=False) for text in texts):
        logits = oracle(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        wanted.append(logits.log_softmax(-1)[range(len(tokens)), tokens].sum().item())
    assert llm.score(PROMPT, texts, raw=True, **options) == pytest.approx(wanted, abs=tolerance)


def save_adapter(base, folder, kind=transformers.AutoModelForCausalLM, **options):
    import peft

    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **options}
    options.setdefault("init_lora_weights", False)
    torch.manual_seed(1)
    adapted = peft.get_peft_model(load(base, kind), peft.LoraConfig(**options))
    if options["init_lora_weights"]:  # as if it had been trained
        for weight in filter(lambda each: each.requires_grad, adapted.parameters()):
            weight.data += 0.05 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted.eval()
