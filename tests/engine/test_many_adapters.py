"""An adapter for each request, against PEFT."""

import asyncio
import json

import oracle
import peft
import pytest
import torch
from families import FAMILIES
from oracle import PROMPT, assert_logprobs_match, assert_scores_match, save_adapter
from tiny_gguf import convert

from typedraft import LLM, Agent, ConfigError, ModelError

import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DENSE = [name for name, shape in FAMILIES.items() if not any("expert" in key for key in shape)]
RUN = {"raw": True, "max_tokens": 12, "logprobs": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def folders(model, tmp_path_factory):
    options = {
        "all": {},
        "some": {"r": 9, "target_modules": ["v_proj", "up_proj"]},
        "head": {"r": 1, "target_modules": ["o_proj", "lm_head"]},
    }
    found = {name: tmp_path_factory.mktemp(name) for name in options}
    for name, folder in found.items():
        save_adapter(model, folder, **options[name])
    return found


@pytest.mark.parametrize("family", DENSE)
def test_each_family_has_pefts_logprobs(tmp_path, open_llm, family):
    base = tiny.save_model(tmp_path / "base", family, **FAMILIES[family], dtype=torch.float32)
    adapted = save_adapter(base, tmp_path / "lora")
    llm = open_llm(base, adapters={"a": tmp_path / "lora"}, dtype="float32")
    assert_logprobs_match(llm, base, 1e-3, adapted, 4, adapter="a")
    assert_logprobs_match(llm, base, 1e-3, count=4)


@pytest.mark.parametrize(
    ("kernels", "options", "tolerance"),
    [
        ("", {"dtype": "float32"}, 1e-3),
        ("", {}, 0.1),
        ("portable", {"dtype": "float32"}, 1e-3),
        ("torch", {}, 1e-3),
        pytest.param(
            "", {"dtype": "float32", "tensor_parallel_size": 2}, 1e-3, marks=pytest.mark.slow
        ),
        pytest.param(
            "", {"dtype": "float32", "pipeline_parallel_size": 2}, 1e-3, marks=pytest.mark.slow
        ),
        pytest.param(
            "", {"dtype": "float32", "data_parallel_size": 2}, 1e-3, marks=pytest.mark.slow
        ),
        pytest.param(
            "", {"dtype": "float32", "disaggregated_prefill": True}, 1e-3, marks=pytest.mark.slow
        ),
    ],
)
def test_adapters_of_any_rank_and_layers_score_as_peft_does(
    model, folders, open_llm, monkeypatch, kernels, options, tolerance
):
    monkeypatch.setenv("TYPEDRAFT_KERNELS", kernels)
    llm = open_llm(adapters=folders, **options)
    assert_scores_match(llm, model, tolerance)
    for name, folder in folders.items():
        adapted = peft.PeftModel.from_pretrained(oracle.load(model), folder)
        assert_scores_match(llm, model, tolerance, adapted, adapter=name)


@pytest.mark.parametrize("options", [{}, {"quantization": "int4"}, {"max_num_batched_tokens": 9}])
def test_a_shared_batch_and_cache_change_no_token(folders, open_llm, options):
    names = [*folders, None, "all", "all", None]

    async def together(llm):
        return await asyncio.gather(*(llm.acomplete(PROMPT, adapter=x, **RUN) for x in names))

    alone = open_llm(adapters=folders, enable_prefix_caching=False, **options)
    wanted = [alone.complete(PROMPT, adapter=name, **RUN).logprobs for name in names]
    assert len({tuple(each) for each in wanted}) == 4
    assert wanted[-1] == open_llm(**options).complete(PROMPT, **RUN).logprobs
    llm = open_llm(adapters=folders, **options)
    for _ in range(2):
        assert [result.logprobs for result in asyncio.run(together(llm))] == wanted


def test_no_prefix_or_draft_crosses_to_another_adapter(folders, open_llm):
    twins = {"a": folders["all"], "b": folders["all"]}
    llm = open_llm(adapters=twins, speculative_config={"method": "suffix", "adaptive": False})
    first, again, other = (llm.complete(PROMPT, adapter=x, **RUN).usage for x in "aab")
    assert again.cached_tokens > 0 == other.cached_tokens
    assert again.accepted_tokens > first.accepted_tokens == other.accepted_tokens


def test_an_unknown_name_lists_the_known_ones_in_every_verb(folders, open_llm):
    llm = open_llm(adapters=folders)
    for ask in (
        lambda **options: llm.generate("hi", **options),
        lambda **options: llm.extract("hi", schema=int, **options),
        lambda **options: next(llm.stream("hi", **options)),
        lambda **options: next(llm.map([(1, "hi")], **options)),
        lambda **options: Agent(llm, **options),
    ):
        with pytest.raises(ConfigError, match=r"no adapter 'al'.*'all', 'some', 'head'"):
            ask(adapter="al")


def test_a_checkpoint_knows_its_adapter(folders, open_llm, tmp_path):
    llm, job = open_llm(adapters=folders), {"checkpoint": tmp_path / "job", "max_tokens": 2}
    assert [*llm.map([(1, "hi")], adapter="all", **job)]
    with pytest.raises(ConfigError, match="model"):
        next(llm.map([(2, "hi")], adapter="some", **job))


def test_each_adapter_keeps_its_chat_template(model, tmp_path, folders, scripted):
    save_adapter(model, tmp_path)
    template = "{% for m in messages %}Q: {{ m.content }}{{ eos_token }}{% endfor %}A:"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    llm = scripted(lambda *_: {}, adapters={"own": tmp_path, "all": folders["all"]})
    for name in ("own", "all"):
        llm.complete("hi", adapter=name, max_tokens=1)
    own, usual = map(llm.script.vocabulary.decode, llm.script.prompts)
    assert own == b"Q: hiA:" and usual.endswith(b"assistant\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adapters": ["a"]}, "map names to folders"),
        ({"adapters": {"a": None}}, "map names to folders"),
        ({"adapters": {"a": "x"}, "adapter": "y"}, "Name it among them"),
    ],
)
def test_bad_options(model, options, message):
    with pytest.raises(ConfigError, match=message):
        LLM(model, **options)


def test_a_changed_embedding_works_only_merged(model, tmp_path):
    adapted = save_adapter(model, tmp_path, target_modules=["lm_head"])
    adapted.get_output_embeddings().base_layer.weight.data += 1
    adapted.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="works only merged"):
        LLM(model, adapters={"a": tmp_path})


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_a_gguf_base(tmp_path, open_llm, kind):
    base = tiny.save_model(tmp_path / "base", hidden_size=96, intermediate_size=160)
    path = convert(base, tmp_path / "m.gguf", kind)
    adapted = save_adapter(base, tmp_path / "lora")
    llm = open_llm(path, adapters={"a": tmp_path / "lora"})
    assert_logprobs_match(llm, base, 0.4 if kind == "Q8_0" else 0.03, adapted, adapter="a")
