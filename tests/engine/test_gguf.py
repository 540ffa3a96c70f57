"""GGUF files, against transformers on the same weights."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from families import FAMILIES
from oracle import assert_logprobs_match
from tiny_gguf import convert, random_blocks

from typedraft import LLM, ModelError
from typedraft.engine.kernels.choose import choose_kernels
from typedraft.engine.kernels.cpu.abi import Format
from typedraft.engine.models.weights.find import find_model

import tiny


@pytest.fixture
def folder(tmp_path):
    return tiny.save_model(tmp_path / "model", hidden_size=96, intermediate_size=160)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0"])
def test_a_file_has_the_checkpoints_logits(folder, open_llm, kind):
    path = convert(folder, folder.with_name("m.gguf"), kind)
    assert_logprobs_match(open_llm(path, dtype="float32"), folder, 2e-4)
    assert_logprobs_match(open_llm(path), folder, 0.4)


def test_a_file_has_the_checkpoints_tokenizer_and_template_and_serves_as_a_draft(folder, open_llm):
    path, text = convert(folder, folder.with_name("m.gguf")), "It's 12 <|im_end|>  é山\n\nok"
    wanted = open_llm(folder, speculative_config={"method": "none"}).complete(text, max_tokens=20)
    assert open_llm(path).complete(text, max_tokens=20).token_ids == wanted.token_ids
    # Random weights have no clear favourite, so at 4 bits the draft would often pick another.
    draft = {"method": "draft_model", "model": path, "quantization": "int8", "adaptive": False}
    drafted = open_llm(folder, speculative_config=draft).complete(text, max_tokens=20)
    assert drafted.token_ids == wanted.token_ids and drafted.usage.steps < wanted.usage.steps / 3


def test_another_type_is_widened_with_one_warning(folder, open_llm):
    with pytest.warns(RuntimeWarning, match="Q4_1, are widened") as caught:
        llm = open_llm(convert(folder, folder.with_name("m.gguf"), "Q4_1"))
    assert len(caught) == 1
    assert_logprobs_match(llm, folder, 0.6)


def test_a_split_file_loads_by_any_part_and_needs_them_all(folder, open_llm):
    convert(folder, folder.with_name("m.gguf"), split_max_tensors=8)
    first, second, last = sorted(folder.parent.glob("m-*.gguf"))
    assert_logprobs_match(open_llm(second), folder, 2e-4)
    with pytest.raises(ModelError, match="one part of a split model"):
        LLM(shutil.copy(first, folder.with_name("renamed.gguf")))
    last.unlink()
    with pytest.raises(ModelError, match=f"no file .*{last.name}"):
        LLM(first)


@pytest.mark.parametrize("kept", [0, 3, 30, 2000, 20_000, -1])
def test_a_cut_file_says_so(folder, kept):
    path = convert(folder, folder.with_name("m.gguf"), "Q8_0")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ModelError, match=r"cut short|not a GGUF file"):
        LLM(path)


def test_a_foreign_file_says_so(folder):
    with pytest.raises(ModelError, match="not a GGUF file"):
        LLM(folder / "model.safetensors")
    with pytest.raises(ModelError, match="architecture, mamba, is not among"):
        LLM(convert(folder, folder.with_name("m.gguf"), architecture="mamba"))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda writer: writer.add_uint32("prism.hadamard.version", 1), "Hadamard"),
        (lambda writer: writer.add_tensor("blk.0.ffn_up.scale", np.ones(1, "f")), "ffn_up.scale"),
    ],
)
def test_weights_that_need_more_than_multiplying_are_refused(folder, edit, message):
    with pytest.raises(ModelError, match=message):
        LLM(convert(folder, folder.with_name("m.gguf"), edit=edit))


def test_a_delta_nets_stacked_matrices_are_told_apart(folder):
    blocks = random_blocks("Q4_0", 64 + 24, 96)

    def edit(writer):
        sizes = {"group_count": 2, "time_step_rank": 4, "state_size": 10, "inner_size": 24}
        for name, size in (sizes | {"conv_kernel": 4}).items():
            writer.add_uint32(f"qwen35.ssm.{name}", size)
        kind = gguf.GGMLQuantizationType.Q4_0
        writer.add_tensor("blk.0.attn_qkv_gate.weight", blocks.reshape(88, -1), raw_dtype=kind)

    file = find_model(convert(folder, folder.with_name("m.gguf"), architecture="qwen35", edit=edit))
    for part, rows in (("qkv", blocks[:64]), ("z", blocks[64:])):
        found = file.tensor(f"model.layers.0.linear_attn.in_proj_{part}.weight", len(rows), 96)
        assert np.array_equal(found.blocks, rows)


def test_gate_and_up_matrices_of_two_types_take_eight_bits_and_say_so(folder, open_llm):
    path = convert(folder, folder.with_name("m.gguf"), "Q4_0", kinds={"gate_proj": "Q8_0"})
    with pytest.warns(RuntimeWarning, match="Q4_0, Q8_0, are widened"):
        assert_logprobs_match(open_llm(path), folder, 0.4)
    files = find_model(path)
    gate, up = (
        files.tensor(f"model.layers.0.mlp.{x}_proj.weight", 160, 96) for x in ("gate", "up")
    )
    kernels = choose_kernels("cpu", "bfloat16", None, native=True, siblings=1)
    [panels] = kernels.pack_gated(gate, up, "fast").parts
    assert panels.format in (Format.FIXED8, Format.ROTATED8) and files.kept_bytes > files.size_bytes


def test_granites_experts_load_under_the_converters_names(tmp_path, open_llm):
    fields = FAMILIES["granitemoe"]
    folder = tiny.save_model(tmp_path / "model", "granitemoe", **fields)

    def describe(writer):
        writer.add_expert_count(fields["num_local_experts"])
        writer.add_expert_used_count(fields["num_experts_per_tok"])
        writer.add_attention_scale(fields["attention_multiplier"])
        writer.add_embedding_scale(fields["embedding_multiplier"])
        writer.add_residual_scale(fields["residual_multiplier"])
        writer.add_logit_scale(fields["logits_scaling"])

    path = convert(folder, folder.with_name("m.gguf"), architecture="granitemoe", edit=describe)
    assert_logprobs_match(open_llm(path, dtype="float32"), folder, 2e-4)


CONVERTED = Path(__file__).with_name("converted")
"""Tiny random models, as llama.cpp's converter has written them, with transformers' answers."""


@pytest.mark.parametrize("path", sorted(CONVERTED.glob("*.gguf")), ids=lambda path: path.stem)
def test_a_file_of_llama_cpps_converter_has_the_checkpoints_logits(open_llm, path):
    wanted = json.loads((CONVERTED / "logprobs.json").read_text())
    found = open_llm(path, dtype="float32").score(wanted["prompt"], wanted["texts"], raw=True)
    assert found == pytest.approx(wanted[path.stem], abs=1e-3)
