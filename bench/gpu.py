"""Decode speed beside transformers and the device's bandwidth, on random weights and no network."""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from typedraft import LLM
from typedraft.engine.kernels.choose import choose_device

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}


def measure_gpu(
    device_name: str = "cuda",
    shape: dict[str, Any] = LLAMA_1B,
    batches: tuple[int, ...] = (1, 64),
    length: int = 128,
) -> dict[str, Any]:
    """Each request has a prompt of `length` tokens and writes as many, with no speculation."""
    device = torch.device(choose_device(device_name))
    with device:
        config = transformers.LlamaConfig(**shape, eos_token_id=0, bos_token_id=0, pad_token_id=0)
        peer = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    weights = sum(parameter.nbytes for parameter in peer.parameters())
    memory = torch.ones(weights // 4, device=device)
    bandwidth = memory.nbytes / min(_seconds(lambda: memory.sum().item()) for _ in range(5))
    report: dict[str, Any] = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "memory_gb_per_second": round(bandwidth / 1e9),
        "bandwidth_limit_steps_per_second": round(bandwidth / weights),
    }

    def note(name: str, batch: int, work: Callable[[], object]) -> None:
        work()  # compiles and warms up
        report[f"{name}_batch_{batch}_tokens_per_second"] = round(batch * length / _seconds(work))

    for batch in batches:
        ids = torch.randint(1, 256, (batch, length), device=device)
        limits = {"min_new_tokens": length, "max_new_tokens": length, "do_sample": False}
        note("transformers", batch, lambda: peer.generate(ids, **limits).tolist())  # noqa: B023
    with tempfile.TemporaryDirectory() as folder:
        peer.save_pretrained(folder)
        _byte_tokenizer().save_pretrained(folder)
        options: Any = {"speculative_config": {"method": "none"}, "enable_prefix_caching": False}
        for name, eager in (("typedraft", False), ("typedraft_eager", True)):
            with LLM(folder, device=device_name, enforce_eager=eager, **options) as llm:
                asked: Any = {
                    "raw": True,
                    "max_tokens": length,
                    "ignore_eos": True,
                    "progress": False,
                }
                for batch in batches:
                    note(name, batch, lambda: llm.generate(["x" * length] * batch, **asked))  # noqa: B023
    return report


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _byte_tokenizer() -> Any:
    names = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
