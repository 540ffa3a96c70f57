"""GGUF files, against transformers on the same weights."""

import shutil

import pytest
from oracle import assert_logprobs_match
from tiny_gguf import convert

from typedraft import LLM, ModelError
from typedraft.engine.models.weights import hub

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
    draft = {"method": "draft_model", "model": path, "adaptive": False}
    drafted = open_llm(folder, speculative_config=draft).complete(text, max_tokens=20)
    assert drafted.token_ids == wanted.token_ids and drafted.usage.steps < wanted.usage.steps / 3


def test_another_type_is_widened_with_one_warning(folder, open_llm):
    with pytest.warns(RuntimeWarning, match="Q4_1. They are widened") as caught:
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


def test_a_name_on_the_hub_picks_the_file_of_that_type(folder, open_llm, monkeypatch):
    names = ["m-IQ4_0.gguf", "mmproj-Q4_0.gguf", "m.Q4_0.gguf", "m-Q4_0_4_4.gguf"]

    def download(repository, allow_patterns=(), **options):
        for name in allow_patterns:
            convert(folder, folder.with_name(name), "Q4_0")
        return folder.parent

    monkeypatch.setattr(hub, "list_repo_files", lambda *_, **__: names)
    monkeypatch.setattr(hub, "snapshot_download", download)
    assert_logprobs_match(open_llm("owner/repo:q4_0"), folder, 0.4)
    assert [path.name for path in folder.parent.glob("*.gguf")] == ["m.Q4_0.gguf"]
    with pytest.raises(ModelError, match=r"no Q6_K file\. It has: m-IQ4_0\.gguf"):
        LLM("owner/repo:Q6_K")
    names.clear()  # what is cached needs no hub
    assert open_llm("owner/repo:Q4_0").generate("hi", max_tokens=2)
