"""Loading a model, and refusing one."""

import itertools
import json
import shutil
import string
import sys

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from huggingface_hub import errors as hub_errors
from oracle import assert_logprobs_match

from typedraft import LLM, ConfigError, ModelError, Regex
from typedraft.engine import limits
from typedraft.engine.kernels import choose
from typedraft.engine.kernels.cpu import abi
from typedraft.engine.models.weights import hub
from typedraft.engine.runtime import build, device

import tiny
from scripts import says


@pytest.mark.parametrize("name", [*abi.usable_instruction_sets(), "torch"])
def test_each_kernel_set_runs_the_whole_engine(model, open_llm, monkeypatch, name):
    monkeypatch.setenv("TYPEDRAFT_KERNELS", name)
    llm = open_llm(max_num_batched_tokens=7)
    assert llm.stats().kernels == name
    assert_logprobs_match(llm, model, 5e-3)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"quantization": "int8"}, 0.4),
        ({"kv_cache_dtype": "float16"}, 0.02),
        ({"kv_cache_dtype": "bfloat16"}, 0.2),
    ],
)
def test_fewer_bits_stay_close(model, open_llm, options, tolerance):
    assert_logprobs_match(open_llm(**options), model, tolerance)


def test_without_a_compiler_it_warns_once_and_runs(open_llm, monkeypatch, recwarn):
    monkeypatch.setattr(abi, "_path", lambda name: None)
    choose._warn.cache_clear()
    for _ in range(2):
        assert isinstance(open_llm().generate("hi", schema=bool), bool)
    assert sum("native kernels" in str(warning.message) for warning in recwarn) == 1


@pytest.mark.parametrize("backend", ["llguidance", "xgrammar", "outlines"])
def test_a_sentencepiece_style_tokenizer(tmp_path, scripted, backend):
    folder = tiny.save_model(tmp_path, tokenizer=tiny.sentencepiece_style())
    llm = scripted(says(" Ada 山 lives"), path=folder, grammar_backend=backend)
    assert llm.generate("hi") == "Ada 山 lives"
    assert llm.generate("hi", raw=True) == " Ada 山 lives"
    result = llm.complete("hi", schema=Regex("Ada 山 in London[.!]"))
    assert result.value[:-1] == "Ada 山 in London"
    assert result.usage.forced_tokens >= 4


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_config(f, model_type="novel"), "knows no model_type 'novel'"),
        (lambda f: edit_config(f, quantization_config={"bits": 4}), "quantized"),
        (lambda f: edit_config(f, intermediate_size=64), "config implies"),
        (lambda f: edit_config(f, num_hidden_layers=3), "lack model.layers.2"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "model.safetensors").unlink(), "no model.safetensors"),
        (lambda f: (f / "tokenizer.json").unlink(), "tokenizer"),
        (lambda f: cut(f / "config.json"), "Cannot read"),
        (lambda f: cut(f / "model.safetensors"), "damaged"),
    ],
)
def test_an_unusable_model_says_why(model, tmp_path, damage, message):
    folder = shutil.copytree(model, tmp_path / "copy")
    damage(folder)
    with pytest.raises(ModelError, match=message):
        LLM(folder)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("mamba", "no attention heads|layers are not supported"),
        ("jamba", "state-space|layers are not supported"),
        ("t5", "encoder-decoder"),
        ("bloom", "ALiBi"),
        ("bert", "not causal|attention interface"),
    ],
)
def test_a_model_that_cannot_work_is_refused_before_its_weights(tmp_path, family, message):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path)


def test_a_model_whose_logits_change_on_the_paged_cache_is_refused(tmp_path, monkeypatch):
    """This one mixes neighbouring tokens outside attention."""
    folder = tiny.save_model(tmp_path, "gemma", head_dim=16)
    mlp = transformers.models.gemma.modeling_gemma.GemmaMLP
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x).cumsum(1))
    with pytest.raises(ModelError, match="differ from transformers' own"):
        LLM(folder)


def test_remote_code_runs_only_when_trusted(model, tmp_path, monkeypatch, open_llm):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", f"{tmp_path}/code")
    monkeypatch.setattr(sys, "path", [*sys.path])
    folder, proof = shutil.copytree(model, tmp_path / "copy"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import transformers as t\nopen({str(proof)!r}, 'w').close()\n"
        "class Config(t.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(t.LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(folder, model_type="own", auto_map=classes)
    with pytest.raises(ModelError, match="trust_remote_code=True"):
        LLM(folder)
    assert not proof.exists()
    trusted, plain = open_llm(folder, trust_remote_code=True), open_llm(dtype="float32")
    assert trusted.generate("hi", max_tokens=9) == plain.generate("hi", max_tokens=9)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (hub_errors.GatedRepoError, "it is gated"),
        (hub_errors.RepositoryNotFoundError, "Check the spelling"),
        (hub_errors.LocalEntryNotFoundError, "is not cached, and the hub did not serve it"),
    ],
)
def test_what_the_hub_refuses_is_one_clear_message(monkeypatch, error, message):
    def refuse(*arguments, **options):
        raise error.__new__(error, "no")

    monkeypatch.setattr(hub, "hf_hub_download", refuse)
    with pytest.raises(ModelError, match=message):
        LLM("someone/some-model")


@pytest.mark.parametrize("backend", ["llguidance", "xgrammar", "outlines"])
@pytest.mark.slow
def test_a_vocabulary_of_150000_tokens(large_model, scripted, backend):
    text = '{"name": "abcd 山 xyz", "ok": true}'
    llm = scripted(says(text), path=large_model, grammar_backend=backend)
    fields = {"name": {"type": "string"}, "ok": {"type": "boolean"}}
    schema = {"properties": fields, "required": [*fields], "additionalProperties": False}
    pieces = list(llm.stream("hi", schema=schema | {"type": "object"}))
    assert "".join(piece.delta for piece in pieces) == text
    assert pieces[-1].result.usage.forced_tokens and max(pieces[-1].result.token_ids) > 1000


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    description = json.loads(tiny.byte_level().to_str())
    vocab = description["model"]["vocab"]
    for letters in itertools.product(string.ascii_lowercase, repeat=4):
        if len(vocab) < 150_000:
            vocab.setdefault("".join(letters), len(vocab))
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
    return tiny.save_model(tmp_path_factory.mktemp("large"), tokenizer=tokenizer)


def test_a_missing_folder_is_a_model_error():
    with pytest.raises(ModelError, match="neither a folder nor a model"):
        LLM("./no/such/folder")


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("damage", [torch.nan, -torch.inf])
def test_damaged_weights_are_an_error_and_not_output(
    model, tmp_path, open_llm, quantization, damage
):
    folder = shutil.copytree(model, tmp_path / "copy")
    weights = safetensors.torch.load_file(model / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight"][3, 5] = damage
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"up_proj.* nan or inf"):
        open_llm(folder, quantization=quantization)


def test_a_base_model_works_without_a_chat_template(model, tmp_path, scripted):
    folder = shutil.copytree(model, tmp_path / "copy")
    (folder / "chat_template.jinja").unlink()
    llm = scripted(says(lambda prompt: prompt), path=folder)
    assert llm.generate("hi", system="Be brief.") == "System: Be brief.\n\nUser: hi\n\nAssistant:\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 5000}, "limit is 1024"),
        ({"kv_cache_memory_bytes": 10}, "One block takes"),
        ({"max_num_seq": 2}, "Did you mean 'max_num_seqs'"),
        ({"dtype": "int4"}, "dtype must be one of"),
        ({"tensor_parallel_size": 3}, "has 2 KV heads"),
        ({"device": "cuda:99"}, "needs cuda:99"),
        ({"speculative_config": {"method": "draft_model"}}, "needs `model`"),
        ({"speculative_config": {"methods": "none"}}, "Did you mean 'method'"),
    ],
)
def test_bad_engine_options(model, options, message):
    with pytest.raises(ConfigError, match=message):
        LLM(model, **options)


def test_the_pool_follows_free_memory(open_llm, monkeypatch):
    monkeypatch.setattr(device, "free_memory", lambda: 2_000_000)
    llm = open_llm()
    assert llm.stats().total_blocks == 1_000_000 // (16 * 2 * 2 * 2 * 12 * 4)
    assert llm.stats().kv_cache_bytes == 0
    monkeypatch.setattr(device, "free_memory", lambda: 1000)
    with pytest.raises(ModelError, match="are free"):
        open_llm()


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job",
            "sys/fs/cgroup/pod/job/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": "9000",
            "sys/fs/cgroup/pod/memory.current": "5000",
            "sys/fs/cgroup/pod/memory.stat": "anon 4000\ninactive_file 1000",
            "sys/fs/cgroup/pod/cpu.max": "50000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000",
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 1000",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_container_limits(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (limits.free_memory(tmp_path), limits.usable_cores(tmp_path)) == (5000, 1)


def test_a_quantized_model_keeps_few_idle_prefixes(open_llm, monkeypatch):
    monkeypatch.setattr(build, "QUANTIZED_IDLE_BYTES", 30_000)
    touched = []
    for llm in (open_llm(quantization="int4"), open_llm(kv_cache_dtype="float16")):
        for index in range(20):
            llm.generate(f"{index} " * 20, max_tokens=1)
        touched.append(llm.stats().kv_cache_bytes)
    assert touched[0] < 60_000 < touched[1]
