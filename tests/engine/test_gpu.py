"""The Triton path: on a GPU under `make gpu-check`, and otherwise under Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from pydantic import BaseModel, Field

pytest.importorskip("triton")

from capture import Capture
from families import FAMILIES
from oracle import assert_logprobs_match

from typedraft.bench.gpu import measure_gpu
from typedraft.decoding import bitmask, noise
from typedraft.decoding.params import SamplingParams
from typedraft.decoding.sampler import Sampler, logprob_of
from typedraft.decoding.spans import Leaf, Row, Span
from typedraft.engine.config import EngineConfig
from typedraft.engine.executors import gpu as gpu_executor
from typedraft.engine.executors.gpu import GpuExecutor
from typedraft.engine.executors.local import flatten
from typedraft.engine.kernels import choose
from typedraft.engine.kernels.cuda import launch as gpu
from typedraft.engine.kernels.cuda.graphs import Recorder
from typedraft.engine.kernels.cuda.self_check import check_card
from typedraft.engine.kernels.cuda.step_buffers import StepBuffers
from typedraft.engine.kernels.interface import Attention, Linear, Norm, Outputs
from typedraft.engine.kernels.reference import TorchKernels

import tiny

GRAPHED = ["gemma3_text", "gemma4_text", "granite", "lfm2", "phi3", "qwen3"]
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda:0" if ON_GPU else "cpu"
# The interpreter computes with numpy, which has no bfloat16.
DTYPES = {"float32": 1e-4, "float16": 6e-3} | ({"bfloat16": 5e-2} if ON_GPU else {})
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on rows of padding


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def assert_close(got, wanted, dtype):
    torch.testing.assert_close(got.float().cpu(), wanted, atol=DTYPES[dtype], rtol=DTYPES[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_norm_and_activation(dtype, activation):
    x, weight, scale = randn(5, 72), randn(2 * 1100, 72, seed=1) / 20, 1 + randn(72, seed=2) / 9
    kernels = gpu.TritonKernels(DEVICE, dtype)
    rows, matrix = (kernels.pack([tensor.numpy()], "fast") for tensor in (x, weight))
    got = kernels.gated(rows, Linear(matrix), Norm(kernels.vector(scale.numpy()), 1e-5), activation)
    assert_close(got, TorchKernels().gated(x, Linear(weight), Norm(scale, 1e-5), activation), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "options", "block_size", "busy"),
    [
        ((6, 2, 64), {}, 16, 1),
        ((2, 2, 12), {"scale": 0.1, "softcap": 2}, 4, 32),
        ((7, 1, 80), {"window": 37}, 24, 32),
        ((2, 1, 128), {"norms": True}, 16, 16),
    ],
)
def test_attention_over_a_mixed_batch(monkeypatch, dtype, heads, options, block_size, busy):
    """`busy` decides how often the keys are split."""
    monkeypatch.setattr(gpu, "BUSY_PROGRAMS", busy)
    (count, kv_heads, dim), options = heads, dict(options)
    norms = [1 + randn(dim, seed=seed) / 9 for seed in (1, 2)] * options.pop("norms", 0)
    table, frequencies = randn(200, (count + 2 * kv_heads) * dim), 0.8 ** torch.arange(dim // 2)
    blocks = np.random.default_rng(0).permutation(120).tolist()
    tokens, tables = list(range(200)), [blocks[:40], blocks[40:80], blocks[80:]]
    steps = [[(0, 0, 133), (1, 0, 3)], [(0, 133, 134), (1, 3, 9), (2, 0, 21)]]
    # The second span's leaves reach into a tile of their own.
    leaves = {end: [Leaf(99 + at, Row(at + 1, None)) for at in range(4, end)] for end in (9, 21)}

    def outputs(kernels, load):
        cache = torch.full((120, 2, kv_heads * 2 * block_size * dim), torch.nan)
        cache = cache.to(kernels.device, kernels.dtype)[:, 1]
        named = dict(zip(("query_norm", "key_norm"), norms, strict=False))
        spec = Attention(
            *heads,
            **options,
            **{k: Norm(kernels.vector(v.numpy()), 1e-6) for k, v in named.items()},
        )
        packed, waves = kernels.pack([table.numpy()], "fast"), kernels.vector(frequencies.numpy())

        def model():
            return kernels.attention(kernels.embed(packed), kernels.rotary(waves), cache, spec)

        batches = (
            flatten(
                [Span(tokens, a, b, tables[i], None, leaves=leaves.get(b, ())) for i, a, b in s],
                block_size,
            )
            for s in steps
        )
        return torch.cat([load(model, batch) for batch in batches])

    def on_triton(model, batch):
        triton.inputs = buffers.load(batch)
        return model().cpu()

    plain, triton, buffers = (
        TorchKernels(),
        gpu.TritonKernels(DEVICE, dtype),
        StepBuffers(torch.device(DEVICE), 200, 40),
    )

    def on_torch(model, batch):
        return torch.from_numpy(plain.compile(lambda: Outputs(model()), 200)(batch).logits)

    wanted = outputs(plain, on_torch)
    assert_close(outputs(triton, on_triton), wanted, dtype)


def test_masks_and_sampling_equal_the_cpus_on_a_large_vocabulary():
    size, chance = 150_001, np.random.default_rng(0)
    logits = (3 * randn(6, size)).half()
    logits[0, [9000, 70_000]] = 40  # a tie goes to the lowest id
    counts, temperatures = [size, size, size, 3, 5000, 1], [0, 0.8, 5, 5, 1, 0.3]
    masks = np.array([bitmask.from_ids(chance.permutation(size)[:n], size) for n in counts])
    masked = gpu.apply_bitmask(logits.to(DEVICE), torch.from_numpy(masks.view(np.int32)).to(DEVICE))
    wanted = np.where(bitmask.to_flags(masks)[:, :size], logits.float().numpy(), -np.inf)
    assert np.array_equal(masked.cpu().numpy(), wanted)
    settings = [
        [*noise.position_key(b"key", row), t, -np.inf] for row, t in enumerate(temperatures)
    ]
    drawn = gpu.sample(masked, torch.from_numpy(np.array(settings, np.float64)).to(DEVICE)).tolist()
    for row, (token, logprob, likeliest) in enumerate(drawn):
        sampler = Sampler(SamplingParams(temperature=temperatures[row]), b"key", 0)
        assert (token, likeliest) == (sampler.pick(wanted[row], [], row), wanted[row].argmax())
        assert logprob == pytest.approx(logprob_of(int(token), wanted[row]).logprob, abs=1e-4)


def test_cuts_on_the_device_keep_what_the_cpus_keep():
    chance, logits = np.random.default_rng(0), 2 * randn(60, 700)
    logits[::2, 100:] = -torch.inf
    samplers = [
        Sampler(SamplingParams(temperature=t, min_p=m, top_k=int(k), top_p=p), b"key", 0)
        for t, m, k, p in zip(
            *(
                chance.choice(each, 60).tolist()
                for each in ([0.7, 3], [0, 0.1], [0, 1, 9, 300], [1, 0.3, 0.9])
            ),
            strict=True,
        )
    ]
    cuts = [[(p := s.params).temperature, p.min_p, p.top_k, p.top_p] for s in samplers]
    lowest = gpu.lowest_kept(logits.to(DEVICE), torch.tensor(cuts, device=DEVICE)).tolist()
    settings = [[*noise.position_key(b"key", row), cuts[row][0], lowest[row]] for row in range(60)]
    drawn = gpu.sample(logits.to(DEVICE), torch.from_numpy(np.array(settings)).to(DEVICE))
    assert drawn[:, 0].tolist() == [
        s.pick(logits[n].numpy(), [], n) for n, s in enumerate(samplers)
    ]


def test_the_self_check_passes_and_finds_a_wrong_kernel(monkeypatch):
    dtype, shapes = "bfloat16" if ON_GPU else "float16", ((2, 1, 16),)
    assert check_card.__wrapped__(DEVICE, dtype, shapes) == ("graphs", "")
    attend = gpu.TritonKernels._attend
    monkeypatch.setattr(gpu.TritonKernels, "_attend", lambda *each: attend(*each).flip(0))
    path, cause = check_card.__wrapped__(DEVICE, dtype, shapes)
    assert path == "torch" and "differs from the CPU's" in cause


@pytest.fixture
def on_triton(monkeypatch):
    """Returns a function, so that a test can first open its oracle on the CPU's kernels."""
    if not ON_GPU:
        monkeypatch.setattr(gpu, "BUSY_PROGRAMS", 4)  # the interpreter runs programs one by one
    return lambda: ON_GPU or monkeypatch.setenv("TYPEDRAFT_KERNELS", "triton")


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(x, marks=pytest.mark.slow) for x in GRAPHED)]
)
def test_padded_graphs_equal_eager_and_write_no_other_slot(
    tmp_path, on_triton, monkeypatch, family
):
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "hidden_size": 32}
    folder = tiny.save_model(tmp_path, family, **shape | FAMILIES[family], dtype=torch.float32)
    adapters = {name: random_adapter(folder, name) for name in "ab"}
    on_triton()
    monkeypatch.setattr(gpu_executor, "Recorder", Recorder if ON_GPU else Capture)
    monkeypatch.setattr(gpu_executor, "TOKENS_PER_TILE", (1, 8))
    monkeypatch.setattr(gpu_executor, "GRAPH_TOKENS", (2, 8, 24))
    monkeypatch.setattr(StepBuffers, "load", with_poisoned_padding(StepBuffers.load))
    loaded = tiny.load(EngineConfig(model=folder, adapters=adapters, device=DEVICE))
    tokens, mask = list(range(20, 90)), bitmask.from_ids(range(300), loaded.spec.vocab_size)
    # Each step is shorter than the last, so stale inputs would show.
    steps = [[(0, 0, 19), (1, 0, 2)], [(1, 2, 7)], [(0, 19, 21), (1, 7, 8)], [(0, 21, 22)]]

    def span(index, start, end):
        blocks, rows = [[4, 2], [1]][index], [Row(end, mask)]
        return Span(tokens, start, end, blocks, None, rows, adapter=["b", None][index])

    runs = []
    for graphs in (False, True):
        executor = GpuExecutor(loaded, 6, 16, 32, graphs=graphs)
        executor.cache.fill_(7)
        logits = [np.array(executor.logits([span(*each) for each in step])) for step in steps]
        runs.append((np.concatenate(logits), executor.cache.cpu().numpy()))
    assert loaded.fits_a_graph and {shape.tokens for shape in executor._graphs} == {2, 8, 24}
    for eager, replayed in zip(*runs, strict=True):
        np.testing.assert_allclose(replayed, eager, atol=1e-4, equal_nan=False)
    assert (runs[1][1][[0, 3, 5]] == 7).all()


def with_poisoned_padding(load):
    def poisoned(buffers, batch, padded=None):
        inputs, tokens = load(buffers, batch, padded), len(batch.token_ids)
        inputs.token_ids[tokens:], inputs.positions[tokens:], inputs.adapters[tokens:] = 99, 9999, 1
        inputs.logit_rows[len(batch.logit_rows) :] = len(inputs.token_ids) - 1
        return inputs

    return poisoned


def test_the_capture_finds_waits_and_values_that_were_baked_in():
    x, factor = torch.ones(2), [2]
    for waits in (lambda: x.sum().item(), lambda: x[x > 0], x.tolist, lambda: torch.tensor([1])):
        with pytest.raises(AssertionError, match="waits for the device"):
            Capture(None).record(waits)
    replay = Capture(None).record(lambda: x * factor[0])
    x[:], factor[0] = 5, 3
    assert replay().tolist() == [10, 10]


def random_adapter(base, name):
    """Without PEFT, which the machine with the card may lack."""
    (folder := base / name).mkdir()
    chance, factors = np.random.default_rng(ord(name)), {}
    for tensor, weight in safetensors.torch.load_file(base / "model.safetensors").items():
        if weight.ndim == 2 and ".layers." in tensor:
            for side, shape in (("A", (3, weight.shape[1])), ("B", (len(weight), 3))):
                values = torch.from_numpy(chance.normal(0, 0.2, shape)).float()
                factors[tensor.replace(".weight", f".lora_{side}.weight")] = values
    safetensors.torch.save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 3}')
    return folder


@pytest.mark.slow
def test_scores_and_adapters_are_the_cpus(tmp_path, open_llm, on_triton):
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "hidden_size": 32}
    folder = tiny.save_model(tmp_path, **shape, dtype=torch.float32)
    adapters, texts = {name: random_adapter(folder, name) for name in "ab"}, ["~^", " Ada", "12"]
    merged = {x: open_llm(folder, adapter=adapters.get(x), device="cpu") for x in ("a", "b", None)}
    on_triton()
    small = {"max_num_batched_tokens": 24, "gpu_memory_utilization": 0.5, "max_num_seqs": 4}
    llm = open_llm(folder, adapters=adapters, **small)
    for name, oracle in merged.items():
        assert llm.score("hi", texts, adapter=name) == pytest.approx(
            oracle.score("hi", texts), abs=2e-3
        )
    assert llm.stats().kernels == "triton"


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_closing_one_engine_leaves_anothers_graphs_whole(open_llm):
    first, second = (open_llm(device="cuda", gpu_memory_utilization=0.3) for _ in range(2))
    wanted = second.complete("Ada", max_tokens=9, cache_salt="a").token_ids
    first.close()
    torch.full((1 << 26,), torch.nan, device=DEVICE)  # over whatever was freed
    assert second.complete("Ada", max_tokens=9, cache_salt="b").token_ids == wanted


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_plain_torch_on_the_card(open_llm, model, monkeypatch):
    monkeypatch.setattr(choose, "checked_path", lambda *_, **__: "torch")
    assert_logprobs_match(llm := open_llm(dtype="float32"), model, 1e-3)
    assert llm.stats().kernels == "torch"


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers(tmp_path, open_llm, on_triton, family):
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "hidden_size": 32}
    folder = tiny.save_model(tmp_path, family, **shape | FAMILIES[family], dtype=torch.float32)
    on_triton()
    llm = open_llm(folder, max_num_batched_tokens=20, gpu_memory_utilization=0.5, max_num_seqs=4)
    assert llm.stats().kernels == "triton"
    assert_logprobs_match(llm, folder, 1e-3, count=3)


class Record(BaseModel):
    name: str = Field(pattern="^.{0,5}$")
    ok: bool


@pytest.mark.parametrize("family", ["qwen3", "gemma"])
@pytest.mark.slow
def test_the_whole_engine_with_a_grammar_and_speculation(tmp_path, open_llm, on_triton, family):
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    folder = tiny.save_model(tmp_path, family, dtype=torch.float32, **shape)
    options = {"schema": Record, "describe_schema": False, "seed": 1, "logprobs": 0}
    runs = [
        {},
        {"temperature": 0.8, "top_k": 5, "top_p": 0.9},
        {"temperature": 0.8, "top_p": 0.9, "presence_penalty": 1},
    ]
    oracle = open_llm(folder, device="cpu")
    on_triton()
    draft = {"model": folder, "adaptive": False} if family == "qwen3" else {"adaptive": False}
    llm = open_llm(
        folder,
        speculative_config=draft,
        max_num_batched_tokens=24,
        gpu_memory_utilization=0.5,
        max_num_seqs=4,
    )
    for run in runs:
        got, wanted = (
            engine.complete(["Ada", "Bob"], **options, **run) for engine in (llm, oracle)
        )
        assert [r.token_ids for r in got] == [r.token_ids for r in wanted]
        assert got[0].confidence == pytest.approx(wanted[0].confidence, rel=0.01)
    assert llm.stats().kernels == "triton" and llm.stats().accepted_tokens


@pytest.mark.slow
def test_every_kernel_compiles_within_each_cards_shared_memory():
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    script = Path(tiny.__file__).with_name("ahead_of_time.py")
    runs = [
        subprocess.Popen([sys.executable, script, *cards], env=environment, stdout=subprocess.PIPE)
        for cards in (("75", "90", "120"), ("80", "89", "100"))
    ]
    compiled = b"".join(run.communicate()[0] for run in runs).decode()
    kernels = ["apply_bitmask", "join_splits", "paged_attention", "rms_norm", "rotate_and_write"]
    kernels += ["sample_stretch", "gate_times", "write_rows", "convolve", "scan_head"]
    cards = (75, 80, 89, 90, 100, 120)
    assert set(compiled.splitlines()) == {f"{kernel} {sm}" for kernel in kernels for sm in cards}


@pytest.mark.slow
def test_the_benchmark_runs():
    shape = {**tiny.SHAPE, "vocab_size": 300}
    shape = {key: value for key, value in shape.items() if "token_id" not in key}
    report = measure_gpu(DEVICE, shape, batches=(2,), length=4)
    assert report["typedraft_batch_2_tokens_per_second"] > 0
