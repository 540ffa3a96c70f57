"""LoRA adapters, against PEFT."""

import contextlib
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from families import FAMILIES
from oracle import assert_logprobs_match, save_adapter

from typedraft import LLM, ModelError
from typedraft.engine.kernels.stored import LowRank
from typedraft.engine.models.weights.gguf.file import GgufFile
from typedraft.engine.models.weights.lora import Adapter

import tiny


@pytest.mark.parametrize(
    ("family", "shape", "options"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"use_rslora": True, "target_modules": ["q_proj", "down_proj"]}),
        ("llama", {}, {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 30}}),
        *(("llama", {}, {"init_lora_weights": x}) for x in ("orthogonal", "mica", "nora")),
        ("llama", {}, {"target_modules": ["q_proj", "lm_head"]}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["q_proj", "lm_head"]}),
        ("phi3", {}, {}),
        ("gpt2", {"num_key_value_heads": 6}, {"fan_in_fan_out": True}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_merged_adapter_has_pefts_logits(tmp_path, open_llm, family, shape, options):
    base = tiny.save_model(tmp_path / "base", family, **shape)
    adapted = save_adapter(base, tmp_path / "lora", **options)
    llm = open_llm(base, adapter=tmp_path / "lora", dtype="float32")
    assert_logprobs_match(llm, base, 2e-4, adapted)


def test_it_is_merged_before_quantizing_and_is_part_of_the_models_identity(
    model, tmp_path, open_llm
):
    def logprobs(llm):
        return [entry.logprob for entry in llm.complete("hi", max_tokens=5, logprobs=0).logprobs]

    identities = {open_llm(quantization="int4")._engine.info}
    for alpha in (6, 30):  # the second is saved over the first, whose packed weights are cached
        merged = shutil.copytree(model, tmp_path / f"merged{alpha}")
        adapted = save_adapter(model, tmp_path / "lora", lora_alpha=alpha)
        adapted.merge_and_unload().save_pretrained(merged)
        llm = open_llm(adapter=tmp_path / "lora", quantization="int4")
        assert logprobs(llm) == pytest.approx(logprobs(open_llm(merged, quantization="int4")), 0.1)
        identities.add(llm._engine.info)
    assert len(identities) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora, which is not applied"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save, which is not applied"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.* is no LoRA"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_part_that_is_not_applied_is_refused(model, tmp_path, options, message):
    save_adapter(model, tmp_path, **options)
    with pytest.raises(ModelError, match=message):
        LLM(model, adapter=tmp_path)


@pytest.mark.parametrize("shape", [{"initializer_range": 0.1}, {"intermediate_size": 64}])
def test_an_adapter_of_another_base_is_refused(model, tmp_path, shape):
    save_adapter(tiny.save_model(tmp_path / "other", **shape), tmp_path / "lora")
    if "intermediate_size" in shape:  # then its shapes tell, even where its base is not named
        path = tmp_path / "lora/adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": ""}))
    with pytest.raises(ModelError, match="another base"):
        LLM(model, adapter=tmp_path / "lora")


def test_a_folder_that_is_no_adapter_is_refused(model):
    with pytest.raises(ModelError, match=r"no adapter_config\.json"):
        LLM(model, adapter=model)


def configured(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    "change",
    [{"init_lora_weights": "astra"}, {"init_lora_weights": "new"}, {"new_config": {"a": 1}}],
)
def test_a_variant_that_is_not_known_is_refused_by_name(model, tmp_path, change):
    save_adapter(model, tmp_path)
    with pytest.raises(ModelError, match=r"astra|new"):
        LLM(model, adapter=configured(tmp_path, **change))


@pytest.mark.parametrize(
    ("own", "base", "is_same"),
    [
        ("unsloth/Meta-Llama-3.1-8B-bnb-4bit", "meta-llama/Llama-3.1-8B", True),
        ("Qwen/Qwen3-4B", "bartowski/Qwen_Qwen3-4B-GGUF:Q4_K_M", True),
        ("Qwen/Qwen3-4B", "Qwen/Qwen3-4B-Base", False),
        ("meta-llama/Llama-3.1-8B", "NousResearch/Hermes-3-Llama-3.1-8B", False),
    ],
)
def test_a_base_is_known_by_any_publishers_name(model, tmp_path, own, base, is_same):
    save_adapter(model, tmp_path)
    adapter = Adapter(configured(tmp_path, base_model_name_or_path=own))
    with contextlib.nullcontext() if is_same else pytest.raises(ModelError, match="another base"):
        adapter.check_base(SimpleNamespace(name=base))


def test_an_adapter_of_a_multimodal_model_changes_its_text_model(tmp_path, open_llm):
    base, kind = tiny.save_model(tmp_path / "base"), transformers.AutoModelForImageTextToText
    size = json.loads((base / "config.json").read_text())["vocab_size"]
    text = {**tiny.SHAPE, **FAMILIES["gemma3_text"], "vocab_size": size}
    sight = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "image_size": 224}
    config = transformers.Gemma3Config(text_config=text, vision_config=sight)
    tiny.random_model(config, kind).save_pretrained(base)
    alphas = {"model.language_model.layers.0.self_attn.v_proj": 40}
    options = {"target_modules": ["q_proj", "v_proj"], "alpha_pattern": alphas}
    adapted = save_adapter(base, tmp_path / "lora", kind, **options)
    assert_logprobs_match(open_llm(base, adapter=tmp_path / "lora"), base, 2e-4, adapted)


def test_an_adapters_own_chat_template_is_used_and_its_base_is_the_default(model, tmp_path):
    save_adapter(model, tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}!"
    )
    with LLM(adapter=tmp_path) as llm:
        chat, raw = llm.complete("hi", max_tokens=3), llm.complete("hi!", max_tokens=3, raw=True)
    assert (chat.usage.prompt_tokens, chat.token_ids) == (raw.usage.prompt_tokens, raw.token_ids)


def test_a_change_follows_a_gguf_files_order_of_value_heads():
    """With two key heads, transformers' value heads 0 1 | 2 3 stand as 0 2 | 1 3."""
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 2}
    file = SimpleNamespace(config=sizes | {"tiled_value_heads": True})

    def order(name, count):
        change = LowRank(np.diag(range(count)), np.eye(count))
        change = GgufFile.in_own_order(file, f"linear_attn.{name}.weight", change)
        return change.up @ change.down

    heads = [0, 1, 4, 5, 2, 3, 6, 7]
    assert order("in_proj_b", 4).sum(1).tolist() == [0, 2, 1, 3]
    assert order("in_proj_z", 8).sum(1).tolist() == order("out_proj", 8).sum(0).tolist() == heads
    assert order("in_proj_qkv", 11).sum(1).tolist() == [0, 1, 2, *(3 + row for row in heads)]
