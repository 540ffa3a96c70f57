"""A GGUF file's prompts have the tokens that llama.cpp gives them."""

import os
from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest
from tokenizers import pre_tokenizers

from typedraft.engine.chat.tokenizer import Tokenizer
from typedraft.engine.models.weights.gguf.tokenizer import CONTROL, NORMAL, read_tokenizer

BYTE = 6
TAGS = ["<s>", "</s>", "<start_of_turn>", "<end_of_turn>"]
TURNS = "{% for m in messages %}<start_of_turn>\n{{ m.content }}<end_of_turn>\n{% endfor %}"


def opened(metadata):
    files = SimpleNamespace(name="m", tokenizer_files=lambda: read_tokenizer("m", metadata))
    return Tokenizer(files, len(metadata["tokenizer.ggml.tokens"]))


def tokenizer_of(model, template=TURNS, name="", tag_type=CONTROL, **fields):
    if model == "gpt2":
        pieces, kind = sorted(pre_tokenizers.ByteLevel.alphabet()), NORMAL
    else:
        pieces, kind = [f"<0x{byte:02X}>" for byte in range(256)], BYTE
    kinds = [CONTROL, CONTROL, tag_type, tag_type, *[kind] * 256, NORMAL]
    fields |= {"model": model, "tokens": [*TAGS, *pieces, "\u2581"], "token_type": kinds}
    fields |= {"scores": [0.0] * len(kinds), "bos_token_id": 0, "eos_token_id": 1}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    return opened(metadata | {"tokenizer.chat_template": template, "general.name": name})


def chat(tokenizer, text="A"):
    return tokenizer.names(tokenizer.encode_chat([{"role": "user", "content": text}], 99, {}))


@pytest.mark.parametrize(
    ("model", "fields", "count"),
    [
        *(("gpt2", {"pre": pre}, 1) for pre in ("llama-bpe", "tekken", "lfm2")),
        ("gpt2", {"pre": "qwen2"}, 0),
        ("gpt2", {"pre": "qwen2", "add_bos_token": True}, 1),
        ("gpt2", {"pre": "llama-bpe", "add_bos_token": False}, 0),
        ("llama", {}, 1),
        ("gemma4", {"add_bos_token": False}, 1),
    ],
)
def test_a_prompt_begins_with_one_bos_where_the_file_wants_it(model, fields, count):
    tokenizer = tokenizer_of(model, **fields)
    assert chat(tokenizer).count("<s>") == tokenizer.encode_raw("A", 99).count(0) == count
    assert chat(tokenizer_of(model, "{{ bos_token }}" + TURNS, **fields)).count("<s>") == 1


@pytest.mark.parametrize("text", ["A", "<end_of_turn>"])
def test_phi3s_tags_take_in_the_blanks_after_them(text):
    phi3, other = (tokenizer_of("llama", name=name) for name in ("Phi-3.5-mini", "Other"))
    assert "<0x0A>" not in chat(phi3, text) and "<0x0A>" in chat(other, text)


def test_sentencepiece_puts_a_space_even_before_a_space():
    assert tokenizer_of("llama").encode_raw(" ", 99, add_special_tokens=False) == [260, 260]


def test_turn_tokens_that_are_typed_as_text_are_tags_and_end_a_reply():
    tokenizer = tokenizer_of("llama", tag_type=NORMAL)
    assert {*TAGS[2:]} <= {*chat(tokenizer)} and 3 in tokenizer.vocabulary.end_ids


VECTORS = os.environ.get("LLAMA_CPP_MODELS", "")


@pytest.mark.slow
@pytest.mark.skipif(not VECTORS, reason="LLAMA_CPP_MODELS does not name llama.cpp's models folder")
@pytest.mark.parametrize(
    "name",
    [
        "gemma-4",
        "gpt-2",
        "llama-bpe",
        "llama-spm",
        "phi-3",
        "qwen2",
        "qwen35",
        "refact",
        "starcoder",
    ],
)
def test_llama_cpps_own_test_vectors(name):
    path = Path(VECTORS, f"ggml-vocab-{name}.gguf")
    tokenizer = opened({k: field.contents() for k, field in gguf.GGUFReader(path).fields.items()})
    mark = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(mark).split(mark)
    wanted = [[*map(int, line.split())] for line in Path(f"{path}.out").read_text().splitlines()]
    assert [tokenizer.encode_raw(text, 9999, add_special_tokens=False) for text in texts] == wanted
