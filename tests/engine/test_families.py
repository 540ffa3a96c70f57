"""Every family against transformers, and against itself however it is run."""

import json
import shutil

import oracle
import pytest
import safetensors.torch
import torch
import transformers
from families import DENSE_GRANITE4, EXPERTS, FAMILIES, GEMMA4, ORIGINAL, YARN
from oracle import assert_logprobs_match

from typedraft import ModelError, Regex
from typedraft._engine_options import engine_config
from typedraft.decoding.spans import Span
from typedraft.engine.executors import states
from typedraft.engine.kernels import choose
from typedraft.engine.models import registry
from typedraft.engine.models.decoder import DecoderLoader
from typedraft.engine.models.packer import WeightPacker
from typedraft.engine.models.weights.checkpoint import Checkpoint
from typedraft.engine.runtime import loading
from typedraft.engine.runtime.device import open_executor

import tiny
from scripts import Replay, assert_idle, drafting

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    ORIGINAL: 64,
}
VARIANTS = [
    ("llama", {"shard": "40KB", "attention_bias": True, "dtype": torch.float32}),
    ("llama", {"rope_parameters": LLAMA3_ROPE, "dtype": torch.float16}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 99.0}}),
    ("qwen2", {"rope_parameters": YARN}),
    ("smollm3", {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 9}),
    ("granitemoehybrid", DENSE_GRANITE4),
    ("nemotron_h", {**FAMILIES["nemotron_h"], "hybrid_override_pattern": "*-EM"}),
    ("llama4_text", {**FAMILIES["llama4_text"], "use_qk_norm": False, "num_experts_per_tok": 2}),
    ("qwen3_moe", {**EXPERTS, "norm_topk_prob": True}),
    (
        "gemma4_text",
        {
            **GEMMA4,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 24,
        },
    ),
]
ON_TRANSFORMERS_CODE = [
    ("llama", {"hidden_act": "gelu", "mlp_bias": True}),
    ("gemma", {"head_dim": 16}),
    ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
    ("gpt2", {"num_key_value_heads": 6, "scale_attn_by_inverse_layer_idx": True}),
]


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    family = request.param
    return tiny.save_model(tmp_path_factory.mktemp(family), family, **FAMILIES[family])


def test_every_family_is_tested():
    assert registry.FAMILIES.keys() - FAMILIES.keys() == {"qwen3_vl_text"}  # only multimodal


@pytest.mark.parametrize("kernels", ["", "torch"])
def test_a_family_matches_transformers(folder, open_llm, monkeypatch, kernels):
    monkeypatch.setenv("TYPEDRAFT_KERNELS", kernels)
    llm = open_llm(folder, dtype="float32", max_num_batched_tokens=7)
    assert (llm.stats().kernels == "torch") == bool(kernels)
    assert_logprobs_match(llm, folder, 2e-4)


@pytest.mark.parametrize(("family", "options"), VARIANTS + ON_TRANSFORMERS_CODE)
def test_a_variant_matches_transformers(tmp_path, open_llm, family, options):
    folder = tiny.save_model(tmp_path, family, **options)
    dtype = "auto" if "dtype" in options else "float32"
    llm = open_llm(folder, dtype=dtype, max_num_batched_tokens=7)
    assert (llm.stats().kernels != "torch") == ((family, options) in VARIANTS)
    assert_logprobs_match(llm, folder, 2e-4)


@pytest.mark.parametrize(("original", "max_model_len"), [(128, None), (8, 200)])
def test_longrope_has_the_frequencies_of_the_context_that_is_asked_for(
    tmp_path, open_llm, original, max_model_len
):
    factors = {"short_factor": [1, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1, 2, 3, 4, 5, 6]}
    rope = {"rope_type": "longrope", "rope_theta": 99.0, **factors}
    folder = tiny.save_model(tmp_path, "phi3", rope_parameters=rope, **{ORIGINAL: original})
    llm = open_llm(folder, dtype="float32", max_model_len=max_model_len)
    assert_logprobs_match(llm, folder, 2e-4)


SIGHT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIGHT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
QWEN_SIGHT = {**SIGHT, "depth": 1, "num_heads": 2, "out_hidden_size": 72}
THREE_AXES = {"rope_type": "default", "rope_theta": 99.0, "mrope_section": [4, 2, 2]}


@pytest.mark.parametrize(
    ("whole", "family", "vision"),
    [
        ("gemma3", "gemma3_text", {**SIGHT, "image_size": 224}),
        ("gemma4", "gemma4_text", SIGHT),
        ("gemma4_unified", "gemma4_unified_text", None),
        ("mistral3", "ministral3", SIGHT),
        ("qwen3_5", "qwen3_5_text", QWEN_SIGHT),
        ("qwen3_vl", "qwen3_vl_text", {**QWEN_SIGHT, "deepstack_visual_indexes": []}),
    ],
)
def test_a_multimodal_checkpoint_loads_its_text_model(tmp_path, open_llm, whole, family, vision):
    size = Checkpoint(tiny.save_model(tmp_path)).config["vocab_size"]
    own = FAMILIES.get(family, {"head_dim": 16, "rope_parameters": THREE_AXES})
    text = {**tiny.SHAPE, **own, "model_type": family, "vocab_size": size}
    text["vocab_size_per_layer_input"] = size
    config = transformers.AutoConfig.for_model(whole, text_config=text, vision_config=vision)
    kind = transformers.AutoModelForImageTextToText
    tiny.random_model(config, kind).save_pretrained(tmp_path)
    llm = open_llm(tmp_path, max_num_batched_tokens=7)
    assert llm.stats().kernels != "torch"
    assert_logprobs_match(llm, tmp_path, 2e-4, oracle.load(tmp_path, kind))


def test_a_field_that_a_config_leaves_out_has_transformers_default(folder, tmp_path):
    """The whole config is transformers' own, with each default written out."""
    saved = json.loads((folder / "config.json").read_text())

    def spec(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return registry.identify(Checkpoint(tmp_path))[1], Checkpoint(tmp_path).model_config

    names, refused = saved.keys() - {"model_type", *tiny.SHAPE}, set()
    for name in names:
        lacking = {key: value for key, value in saved.items() if key != name}
        try:
            found, completed = spec(lacking)
        except ModelError:  # the default does not go with the other fields
            refused.add(name)
            continue
        assert found == spec(json.loads(completed.to_json_string(use_diff=False)))[0], name
    assert len(refused) < len(names) / 4, refused


def test_a_checkpoint_that_mlx_has_saved(tmp_path, open_llm):
    family = "qwen3_5_text"
    folder = tiny.save_model(tmp_path / "own", family, dtype=torch.float32, **FAMILIES[family])
    path = shutil.copytree(folder, tmp_path / "mlx") / "model.safetensors"
    weights = safetensors.torch.load_file(path)
    for name, values in weights.items():
        is_offset = name.endswith("norm.weight") and "linear_attn" not in name
        weights[name] = values.mT.contiguous() if "conv1d" in name else values + is_offset
    safetensors.torch.save_file(weights, path, {"format": "mlx"})
    assert_logprobs_match(open_llm(path.parent), folder, 2e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("auto", 0.2)])
def test_gpt_oss_as_it_is_published(tmp_path, open_llm, dtype, tolerance):
    """Its experts are MXFP4 blocks, which transformers' own code turns into the oracle's floats."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    shape = FAMILIES["gpt_oss"] | {"hidden_size": 96, "intermediate_size": 64}
    plain = tiny.save_model(tmp_path / "plain", "gpt_oss", **shape)
    packed = shutil.copytree(plain, tmp_path / "packed")
    floats = safetensors.torch.load_file(plain / "model.safetensors")
    stored = dict(floats)
    for name in [name for name in floats if name.endswith("_proj")]:
        count, inputs, outputs = stored.pop(name).shape
        size = count, outputs, inputs // 32
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (*size, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(121, 124, size, dtype=torch.uint8)
        floats[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
    for folder, weights in ((plain, floats), (packed, stored)):
        safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = Checkpoint(packed).config | {"quantization_config": {"quant_method": "mxfp4"}}
    (packed / "config.json").write_text(json.dumps(config))
    assert_logprobs_match(open_llm(packed, dtype=dtype), plain, tolerance, count=8)


def test_one_file_counts_beside_the_index_of_earlier_shards(tmp_path, open_llm):
    index = tiny.save_model(tmp_path, shard="100KB") / "model.safetensors.index.json"
    stale = index.read_bytes()
    tiny.save_model(tmp_path, initializer_range=0.1, dtype=torch.float32)
    index.write_bytes(stale)
    assert_logprobs_match(open_llm(tmp_path), tmp_path, 2e-4)


@pytest.mark.parametrize(("family", "dtype"), [("gemma3_text", "float32"), ("llama", "bfloat16")])
def test_gemma_never_falls_back_on_float16(tmp_path, monkeypatch, family, dtype):
    monkeypatch.setattr(choose, "has_bfloat16", lambda device: False)
    config = engine_config(tiny.save_model(tmp_path, family, **FAMILIES.get(family, {})), {})
    assert loading.ModelLoader.of(config).runtime().dtype == dtype


STEM = "The quick brown fox jumps over the lazy dog. " * 2
PROMPTS = [STEM + "Ada lives in London. " * count for count in range(4)]
SENTENCE = Regex(r"[a-z]{6} lives in London, and [a-z]{6} in Paris\.")
RUNS = [{"ignore_eos": True}, {"schema": SENTENCE, "temperature": 0.8}]


def outputs(llm, prompts=PROMPTS):
    options = {"max_tokens": 30, "seed": 1, "logprobs": 1, "raw": True}
    results = [result for run in RUNS for result in llm.complete(prompts, **options, **run)]
    return [(result.token_ids, result.logprobs) for result in results]


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_tokens_are_the_same_with_drafts_a_warm_cache_and_preemption(
    folder, open_llm, quantization
):
    def engine(**options):
        return open_llm(folder, quantization=quantization, **options)

    plain = engine(speculative_config={"method": "none"}, enable_prefix_caching=False)
    wanted = outputs(plain)
    prompts = [tuple(plain._engine.tokenizer.encode_raw(prompt, 999)) for prompt in PROMPTS]
    answers = {prompt: tokens for prompt, (tokens, _) in zip(prompts, wanted, strict=False)}
    proposer = Replay(None)
    llm = engine(speculative_config=drafting(proposer), max_num_batched_tokens=23)
    for right_run in (99, 0, 3):
        proposer.answer = lambda prompt, run=right_run: [
            40 if index % (run + 1) == run else token
            for index, token in enumerate(answers[tuple(prompt)])
        ]
        assert outputs(llm) == wanted
    stats = llm.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens and stats.cached_tokens

    block_bytes = (
        16 * registry.identify(Checkpoint(folder))[1].cache_width * (2 if quantization else 4)
    )
    tight = engine(kv_cache_memory_bytes=8 * block_bytes)
    assert outputs(tight) == wanted and tight.stats().preemptions
    assert_idle(tight)


def test_a_delta_net_with_fewer_states_than_requests(tmp_path, open_llm, monkeypatch):
    folder = tiny.save_model(tmp_path, "qwen3_5_text", **FAMILIES["qwen3_5_text"])
    wanted = outputs(open_llm(folder))
    monkeypatch.setattr(states, "MAX_SLOTS", 2)
    assert outputs(open_llm(folder, max_num_batched_tokens=3)) == wanted


@pytest.mark.parametrize("kernels", ["", "torch"])
def test_a_forward_pass_gives_the_states_of_tapped_layers(model, monkeypatch, kernels):
    monkeypatch.setenv("TYPEDRAFT_KERNELS", kernels)
    loader, tokens = loading.ModelLoader.of(engine_config(model, {})), [*range(20, 40)]
    packer = WeightPacker(loader.files, loader.runtime().kernels, "exact")
    executor = open_executor(DecoderLoader(loader.spec, packer).load(tapped=[0, 1]), 2, 16, 32)
    executor.logits([Span(tokens, 0, 20, [0, 1], None)])
    wanted = oracle.load(model)(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    for got, layer in zip(executor.hidden_states, wanted[:2], strict=True):
        torch.testing.assert_close(torch.tensor(got), layer[0], atol=1e-4, rtol=1e-4)
