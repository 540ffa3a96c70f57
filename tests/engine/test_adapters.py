"""LoRA adapters, against PEFT."""

import json
import shutil

import oracle
import peft
import pytest
import torch
from oracle import assert_logprobs_match

from typedraft import LLM, ModelError

import tiny


def save_adapter(base, folder, **options):
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **options}
    torch.manual_seed(1)
    adapted = peft.get_peft_model(
        oracle.load(base), peft.LoraConfig(init_lora_weights=False, **options)
    )
    adapted.save_pretrained(folder)
    return adapted.eval()


@pytest.mark.parametrize(
    ("family", "shape", "options"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"use_rslora": True, "target_modules": ["q_proj", "down_proj"]}),
        ("llama", {}, {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 30}}),
        ("phi3", {}, {}),
        ("gpt2", {"num_key_value_heads": 6}, {"fan_in_fan_out": True}),
    ],
)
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
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight is no LoRA"),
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
