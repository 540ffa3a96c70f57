"""Pictures in the engine: each family against transformers, and against itself."""

import pytest
import seeing
import torch
import transformers
from PIL import Image, ImageDraw
from seeing import picture

from typedraft import LLM, ConfigError, Regex
from typedraft.decoding.prompt import Picture, Prompt
from typedraft.engine.core.block_pool import BlockPool, BlockTable
from typedraft.engine.core.scheduler import Scheduled, Scheduler
from typedraft.engine.models.registry import identify
from typedraft.engine.models.weights.checkpoint import Checkpoint

from scripts import Replay, assert_idle, drafting

OPTIONS = {"max_tokens": 12, "ignore_eos": True, "logprobs": 3}


@pytest.fixture(scope="module", params=["idefics3", "gemma3", "qwen3_vl", "qwen3_5"])
def folder(request, tmp_path_factory):
    return seeing.save_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def idefics(tmp_path_factory):
    return seeing.save_model(tmp_path_factory.mktemp("idefics"), "idefics3")


def chat(first, second):
    texts = [{"type": "text", "text": text} for text in ("Is ", " like ", "? Ada lives in London.")]
    images = [{"type": "image", "image": x} for x in (picture(first), picture(second, 20, 70))]
    return [{"role": "user", "content": [texts[0], images[0], texts[1], images[1], texts[2]]}]


def assert_matches(llm, folder):
    no_placeholder = {Checkpoint(folder).model_config.image_token_id: -99}
    result = llm.complete(chat(1, 2), logit_bias=no_placeholder, **OPTIONS)
    length, wanted = seeing.oracle_logprobs(folder, chat(1, 2), result.token_ids)
    assert result.usage.prompt_tokens == length
    for entry, row in zip(result.logprobs, wanted, strict=True):
        assert dict(entry.top) == pytest.approx({t: row[t].item() for t, _ in entry.top}, abs=5e-4)


@pytest.mark.parametrize("kernels", ["", "torch", pytest.param("triton", marks=pytest.mark.slow)])
def test_a_family_matches_transformers(folder, open_llm, monkeypatch, kernels):
    monkeypatch.setenv("TYPEDRAFT_KERNELS", kernels)
    plain = {"speculative_config": {"method": "none"}} if kernels == "triton" else {}
    assert_matches(open_llm(folder, max_num_batched_tokens=19, **plain), folder)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_split_model_sees(tmp_path, open_llm, option):
    folder = seeing.save_model(tmp_path, "qwen3_vl")
    assert_matches(open_llm(folder, **{option: 2}), folder)


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_tokens_are_the_same_with_drafts_a_warm_cache_and_preemption(
    folder, open_llm, quantization
):
    prompts = [chat(1, 2), chat(1, 3), chat(3, 2), chat(2, 1)]

    def outputs(llm):
        masked = {"schema": Regex(r"[a-z]{6} lives in [a-z]{40}"), "temperature": 0.8, "seed": 1}
        results = [*llm.complete(prompts, **OPTIONS), *llm.complete(prompts, logprobs=1, **masked)]
        return [(result.token_ids, result.logprobs) for result in results]

    def engine(**options):
        return open_llm(folder, quantization=quantization, **options)

    wanted = outputs(engine(speculative_config={"method": "none"}, enable_prefix_caching=False))
    assert len({str(logprobs) for _, logprobs in wanted}) == len(wanted)
    partly_right = Replay([*wanted[0][0][:5], 40, *wanted[0][0][6:]])
    llm = engine(speculative_config=drafting(partly_right), max_num_batched_tokens=23)
    assert outputs(llm) == outputs(llm) == wanted
    assert 0 < llm.stats().accepted_tokens < llm.stats().drafted_tokens

    length = llm.complete(prompts[0], max_tokens=1).usage.prompt_tokens
    blocks = length // 4 * 2 + 14  # room for two prompts, but not for both of their outputs
    width = identify(Checkpoint(folder))[1].cache_width
    tight = engine(
        kv_cache_memory_bytes=blocks * 4 * width * (2 if quantization else 4), block_size=4
    )
    assert outputs(tight) == wanted and tight.stats().preemptions
    assert_idle(tight)


def test_the_prefix_cache_knows_a_picture_by_its_content(idefics, open_llm, tmp_path):
    llm = open_llm(idefics)

    def usage(question, image):
        return llm.complete(question, images=[image], max_tokens=1).usage

    (path := tmp_path / "a.png").write_bytes(seeing.as_file(picture(1)))
    first, again, other = (
        usage("What?", path),
        usage("Who?", path.read_bytes()),
        usage("What?", picture(2)),
    )
    assert again.cached_tokens > first.prompt_tokens - 16 and other.cached_tokens < 8


def test_a_draft_model_that_cannot_see_still_drafts(idefics, draft_model, open_llm):
    draft = {"method": "draft_model", "model": draft_model, "adaptive": False}
    results = [
        open_llm(idefics, speculative_config=each).complete(chat(1, 2), **OPTIONS)
        for each in (draft, None)
    ]
    assert results[0].token_ids == results[1].token_ids and results[0].usage.drafted_tokens


@pytest.mark.parametrize(("whole", "ends"), [(False, [10, 17, 27]), (True, [4, 15, 26, 27])])
def test_a_step_has_one_tile(whole, ends):
    prompt = Prompt([5] * 27, pictures=(Picture(b"", (4, 17), 2, 4),))
    scheduler = Scheduler(BlockPool(9, 4), 4, 10 + whole, whole_tiles=whole)
    scheduler.add(sequence := Scheduled(prompt.tokens, (0, 0), BlockTable.of(prompt)))
    found = []
    while sequence.pending:
        [(_, count)] = scheduler.schedule()
        scheduler.advance(sequence, sequence.table.computed + count)
        found.append(sequence.table.computed)
    assert found == ends


def test_a_tile_that_must_be_whole_needs_the_budget(tmp_path, open_llm):
    llm = open_llm(seeing.save_model(tmp_path, "gemma3"), max_num_batched_tokens=9)
    with pytest.raises(ConfigError, match="max_num_batched_tokens must be at least 16"):
        llm.generate("What?", images=[picture(1)])


@pytest.mark.slow
def test_smolvlm_gives_transformers_tokens():
    name, image = "HuggingFaceTB/SmolVLM-256M-Instruct", Image.new("RGB", (900, 200), "white")
    ImageDraw.Draw(image).text((40, 50), "Total due: 42.50", "black", font_size=90)
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "What is written here?"}]
    messages = [{"role": "user", "content": parts}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with LLM(name, dtype="float32") as llm:
        cold, warm = (llm.complete(messages, max_tokens=16) for _ in range(2))
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(name), tokenizer, image_seq_len=64
    )
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = processor(text=text, images=[image], return_tensors="pt")
    model = seeing.KIND.from_pretrained(name, dtype=torch.float32)
    wanted = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0].tolist()
    assert cold.token_ids == warm.token_ids == wanted[cold.usage.prompt_tokens :]
    assert "42.50" in cold.text and warm.usage.accepted_tokens and warm.usage.cached_tokens > 256
