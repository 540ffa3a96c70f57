"""Draft heads on tiny random weights: their logits, and that they change no token."""

import asyncio
import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from families import FAMILIES
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from typedraft import LLM, ConfigError, ModelError, Regex
from typedraft._learning.draft_head.head import TrainableHead, layer_config
from typedraft._learning.draft_head.learn_draft import Asked, learn_draft
from typedraft._learning.draft_head.recording import StateRecorder
from typedraft.engine.executors.head_runner import HeadRunner

import tiny

TAPS = [0, 1, 3]
EAGER = {"adaptive": False, "num_speculative_tokens": 3}
PROMPT = "The quick brown fox jumps over the lazy dog. " * 2


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny.save_model(
        tmp_path_factory.mktemp("target"), num_hidden_layers=4, dtype=torch.float32
    )


def save_head(folder, target, *, authors=False, **changes):
    """With every other token of the target's."""
    own = json.loads((target / "config.json").read_text())
    layer, size = layer_config(own["hidden_size"], own["vocab_size"], 1024), own["vocab_size"] // 2
    torch.manual_seed(1)
    head, table = TrainableHead(layer, 3), torch.randn(size, own["hidden_size"])
    for name, weight in head.state_dict().items():
        weight += 0.2 * torch.randn_like(weight) * ("norm" in name)
    tensors = head.state_dict() | {"lm_head.weight": table, "d2t": torch.arange(size)}
    options = {"draft_vocab_size": size, "norm_before_residual": True}
    taps = {"eagle_aux_hidden_state_layer_ids": TAPS}
    config = {"speculators_model_type": "eagle3", "transformer_layer_config": layer, **taps}
    if changes.get("norm_before_fc"):
        norm = torch.nn.RMSNorm(3 * own["hidden_size"], 1e-6)
        tensors["input_norm.weight"] = norm.weight.data.uniform_(0.2, 2)
        head.fc = torch.nn.Sequential(norm, head.fc)
    if authors:
        taps = {name: [layer - 1 for layer in ids] for name, ids in taps.items()}
        tensors = {name.replace("layers.0", "midlayer"): x for name, x in tensors.items()}
        config = {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": taps, **layer}
    folder.mkdir()
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | options | changes))
    return head, table


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    tiny.save_model(folder, "qwen3_5_text", dtype=torch.float32, **FAMILIES["qwen3_5_text"])
    config = transformers.AutoConfig.from_pretrained(folder, attn_implementation="eager")
    torch.manual_seed(2)
    names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    head = torch.nn.ModuleDict({name: qwen.Qwen3_5RMSNorm(config.hidden_size) for name in names})
    head["fc"] = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
    head["layers"] = torch.nn.ModuleList([qwen.Qwen3_5DecoderLayer(config, 1)])
    for name, weight in head.state_dict().items():
        weight += 0.2 * torch.randn_like(weight) * ("norm" in name)
    tensors = safetensors.torch.load_file(path := folder / "model.safetensors")
    own = {f"mtp.{name}": weight for name, weight in head.state_dict().items()}
    safetensors.torch.save_file(
        {k: x.clone() for k, x in (tensors | own).items()}, path, {"format": "pt"}
    )
    return folder, head


@pytest.fixture
def guesses(monkeypatch):
    """Each time that a head is asked: the tokens, how many of them the target has computed, and its
    logits."""
    seen, ask = [], HeadRunner.next_logits

    def watched(runner, walks):
        found = ask(runner, walks)
        seen.extend(
            (w.tokens[:], w.computed, x) for w, x in zip(walks, found, strict=True) if x is not None
        )
        return found

    monkeypatch.setattr(HeadRunner, "next_logits", watched)
    return seen


def assert_close(logits, wanted):
    finite = np.isfinite(logits)
    assert finite.sum() > 100
    np.testing.assert_allclose(logits[finite], wanted.detach().numpy()[finite], atol=2e-3)


@pytest.mark.parametrize("kernels", ["native", "torch"])
@pytest.mark.parametrize("layout", [{}, {"authors": True}, {"norm_before_fc": True}], ids=str)
def test_an_eagle3_head_has_the_logits_of_the_one_that_is_trained(
    target, tmp_path, guesses, layout, kernels, monkeypatch
):
    if kernels == "torch":
        monkeypatch.setenv("TYPEDRAFT_KERNELS", "torch")
    head, table = save_head(tmp_path / "head", target, **layout)
    speculation = {"method": "eagle3", "model": tmp_path / "head", **EAGER}
    with LLM(
        target, dtype="float32", max_num_batched_tokens=32, speculative_config=speculation
    ) as llm:
        for ending in ("Ada", "Bob"):  # the second finds a prefix, and part of a block
            llm.generate(PROMPT + ending, max_tokens=6, ignore_eos=True)
        llm.generate("x", schema=Regex("[a-z ]{2}London is [a-z ]{4}"))
    oracle = transformers.AutoModelForCausalLM.from_pretrained(target)
    for tokens, computed, logits in guesses:
        states = oracle(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        tapped = torch.cat([states[layer][0, :-1] for layer in TAPS], -1)
        outputs = head(tapped, states[0][0, 1:], len(tokens) - computed)
        assert np.isinf(logits[1::2]).all()
        own, wanted = logits[: 2 * len(table) : 2], table @ outputs[-1][computed - 1]
        finite = np.isfinite(own)
        np.testing.assert_allclose(own[finite], wanted.detach().numpy()[finite], atol=2e-3)
    assert {len(tokens) - computed for tokens, computed, _ in guesses} >= {1, 2, 3}


def test_qwens_own_head_is_found_and_has_the_logits_of_transformers_layer(with_mtp, guesses):
    folder, head = with_mtp
    with LLM(folder, dtype="float32", speculative_config=EAGER) as llm:
        llm.generate(PROMPT, max_tokens=6, ignore_eos=True)
        assert "mtp" in llm.stats().seconds_spent_by_proposer
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for tokens, computed, logits in guesses:
        features = oracle.model(torch.tensor([tokens[:computed]])).last_hidden_state
        for count in range(computed, len(tokens)):
            embedded = head.pre_fc_norm_embedding(
                oracle.model.embed_tokens(torch.tensor([tokens[1 : count + 1]]))
            )
            x = head.fc(torch.cat([embedded, head.pre_fc_norm_hidden(features)], -1))
            angles = oracle.model.rotary_emb(x, torch.arange(count)[None, None].expand(3, 1, -1))
            mask = torch.full((count, count), -torch.inf).triu(1)[None, None]
            x = head.norm(head.layers[0](x, position_embeddings=angles, attention_mask=mask))
            features = torch.cat([features, x[:, -1:]], 1)
        assert_close(logits, oracle.lm_head(features[0, -1]))
    assert len(guesses) > 5


def test_gemmas_assistant_has_the_logits_of_transformers(tmp_path, guesses, target):
    folder = tiny.save_model(
        tmp_path / "gemma", "gemma4_text", dtype=torch.float32, **FAMILIES["gemma4_text"]
    )
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder)
    own = {"hidden_size": 24, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    own |= {"num_kv_shared_layers": 0, "use_double_wide_mlp": False}
    config = transformers.Gemma4AssistantConfig(
        text_config=json.loads((folder / "config.json").read_text()) | own,
        backbone_hidden_size=oracle.config.hidden_size,
    )
    assistant = transformers.Gemma4AssistantForCausalLM(config).eval()
    for weight in assistant.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    assistant.save_pretrained(tmp_path / "assistant")
    speculation = {"method": "mtp", "model": tmp_path / "assistant", **EAGER}
    with LLM(folder, dtype="float32", speculative_config=speculation) as llm:
        written = llm.complete(PROMPT, max_tokens=6, ignore_eos=True).token_ids
    with LLM(folder, dtype="float32", speculative_config={"method": "none"}) as llm:
        assert llm.complete(PROMPT, max_tokens=6, ignore_eos=True).token_ids == written
    for tokens, computed, logits in guesses:
        read = oracle.model(torch.tensor([tokens[:computed]]), return_shared_kv_states=True)
        feature, shared = read.last_hidden_state[:, -1:], dict(read.shared_kv_states)
        window = oracle.config.sliding_window
        shared["sliding_attention"] = [x[:, :, -window:] for x in shared["sliding_attention"]]
        for token in tokens[computed:]:
            embedded = oracle.get_input_embeddings()(torch.tensor([[token]]))
            output = assistant(
                inputs_embeds=torch.cat([embedded, feature], -1),
                position_ids=torch.tensor([[computed]]),
                shared_kv_states=shared,
            )
            feature = output.last_hidden_state
        assert_close(logits, output.logits[0, 0])
    assert {len(tokens) - computed for tokens, computed, _ in guesses} >= {1, 2, 3}
    with pytest.raises(ModelError, match="assistant of another model"):
        LLM(target, speculative_config=speculation)


@pytest.mark.parametrize("method", ["eagle3", "mtp"])
def test_a_head_changes_no_token_in_a_batch_with_preemption(method, target, with_mtp, tmp_path):
    save_head(tmp_path / "head", target)
    model, own = (target, {"model": tmp_path / "head"}) if method == "eagle3" else (with_mtp[0], {})
    requests = [
        {"prompt": PROMPT + "Ada " * n, "schema": schema, "temperature": temperature, "seed": n}
        for n, schema in enumerate([None, Regex(r"(Ada|Bob) [a-z]{3,30} in London\.")] * 2)
        for temperature in (0, 1)
    ]

    async def tokens(speculation, **options):
        with LLM(model, speculative_config=speculation, **options) as llm:
            results = await asyncio.gather(
                *(llm.acomplete(**each, max_tokens=40, describe_schema=False) for each in requests)
            )
            tokens.stats = llm.stats()
        return [result.token_ids for result in results]

    wanted = asyncio.run(tokens({"method": "none"}))
    room = tokens.stats.kv_cache_bytes // 3
    assert (
        asyncio.run(tokens({"method": method, **own, **EAGER}, kv_cache_memory_bytes=room))
        == wanted
    )
    assert tokens.stats.preemptions and tokens.stats.acceptance_by_proposer[method].drafted


@pytest.mark.parametrize(
    "change",
    [
        {"target_hidden_size": 64},
        {"eagle_aux_hidden_state_layer_ids": [2, 16, 29]},
        {"speculators_config": {"verifier": {"name_or_path": "OTHER"}}},
    ],
)
def test_a_head_for_another_model_is_refused(target, model, tmp_path, change):
    save_head(
        tmp_path / "head", target, **json.loads(json.dumps(change).replace("OTHER", str(model)))
    )
    with pytest.raises(ModelError, match="for another model"):
        LLM(target, speculative_config={"model": tmp_path / "head"})


def test_configs_of_vllms_work_or_are_refused_for_their_cause(model):
    usual = {"num_speculative_tokens": 2, "draft_tensor_parallel_size": 1}
    LLM(
        model,
        speculative_config={"method": "suffix", "suffix_decoding_max_tree_depth": 24, **usual},
    ).close()
    for config, cause in (
        ({"method": "qwen3_next_mtp"}, "has no head"),
        ({"method": "eagle", "model": "x"}, "EAGLE 1"),
        ({"model": "x", "draft_tensor_parallel_size": 2}, "own process"),
    ):
        with pytest.raises(ConfigError, match=cause):
            LLM(model, speculative_config=config)


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        pytest.param("gemma4_text", marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", marks=pytest.mark.slow),
    ],
)
def test_learn_draft_goes_on_after_an_interruption_and_its_head_guesses_right(
    family, tmp_path, monkeypatch
):
    shape = FAMILIES[family] | {"num_hidden_layers": 4}
    if family == "qwen3_5_text":
        shape["layer_types"] = shape["layer_types"] * 2
    model = str(tiny.save_model(tmp_path / "model", family, **shape))
    prompts = [Asked(f"Ada {n}", {"max_tokens": 24, "ignore_eos": True}) for n in range(5)]

    def interrupted(recorder):
        if recorder.paths():
            raise KeyboardInterrupt
        save(recorder)

    save, arguments = StateRecorder.save, (prompts, tmp_path / "head", model, {})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StateRecorder, "save", interrupted)
        learn_draft(*arguments, minutes=2, progress=False)
    report = learn_draft(*arguments, minutes=2, progress=False)
    assert report["answers"] == 32 and {path.name for path in tmp_path.iterdir()} == {
        "head",
        "model",
    }
    with LLM(
        model, speculative_config={"method": "eagle3", "model": tmp_path / "head", **EAGER}
    ) as llm:
        llm.generate(["Ada 0", "Ada 1", "Ada 2"], max_tokens=24, ignore_eos=True, progress=False)
        first = llm.stats().acceptance_by_position[0]
    assert first.accepted > first.drafted / 4
