"""What can go wrong around a card, with the card mocked or under Triton's interpreter."""

import contextlib
import json
import warnings
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from typedraft import EngineClosedError, ModelError
from typedraft.bench.host import measure_host
from typedraft.bench.workload import made_up_cases
from typedraft.decoding.spans import Span
from typedraft.draft_models.host_time import HostTime
from typedraft.engine.config import EngineConfig
from typedraft.engine.executors.card_memory import memory_for_cache
from typedraft.engine.executors.cpu import CpuExecutor
from typedraft.engine.executors.gpu import GpuExecutor
from typedraft.engine.kernels import choose
from typedraft.engine.kernels.cuda import launch, self_check
from typedraft.engine.kernels.cuda.graphs import Recorder
from typedraft.engine.parallel.ranks import Rank
from typedraft.engine.process.workers import ALONE
from typedraft.engine.runtime import device as devices
from typedraft.engine.runtime.loading import ModelLoader

from tiny import load

GB = 10**9


@pytest.fixture
def card(monkeypatch):
    """A card on which the named checks fail."""

    def with_failures(*names):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
        monkeypatch.setattr(self_check, "check_card", self_check.check_card.__wrapped__)
        for name in ("torch", "kernels", "graph"):
            error = RuntimeError(f"no {name} here") if name in names else None
            monkeypatch.setattr(self_check, f"check_{name}", mock.Mock(side_effect=error))
        choose._warn.cache_clear()

    return with_failures


@pytest.mark.parametrize(
    ("failing", "device", "kernels"),
    [("torch", "cpu", None), ("kernels", "cuda:0", "torch"), ("graph", "cuda:0", "triton")],
)
def test_auto_takes_the_next_path_that_works_and_cuda_raises(model, card, failing, device, kernels):
    card(failing)
    source = ModelLoader.of(EngineConfig(model=model))
    with warnings.catch_warnings(record=True, action="always") as said:
        assert [source.runtime().device for _ in range(2)] == [device] * 2
    assert [f"no {failing} here" in str(each.message) for each in said] == [True]
    if kernels:
        chosen = source.runtime().kernels
        assert (chosen.name, chosen.device.type) == (kernels, "cuda")
        assert not getattr(chosen, "graphs", False)
    with pytest.raises(ModelError, match=f"no {failing} here"):
        ModelLoader.of(EngineConfig(model=model, device="cuda")).runtime()


def test_a_model_still_answers_beside_a_broken_card_or_if_it_is_quantized(open_llm, card):
    card("torch")
    with pytest.warns(RuntimeWarning, match="runs on the CPU"):
        assert open_llm().complete("hi", max_tokens=1).token_ids
    with pytest.warns(RuntimeWarning, match="is quantized"):
        assert open_llm(quantization="int8").complete("hi", max_tokens=1).token_ids


def test_an_old_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    assert self_check.usable_dtype("cuda:0", "bfloat16") == "float16"
    with pytest.raises(RuntimeError, match="compute capability"):
        self_check.check_kernels("cuda:0", "float16", ())


def test_each_recorder_captures_on_a_stream_of_its_own(monkeypatch):
    monkeypatch.setattr(torch, "cuda", cuda := mock.MagicMock())
    cuda.Stream.side_effect = lambda device: mock.Mock(device=device)
    for index in (0, 1):
        Recorder(torch.device("cuda", index)).record(lambda: None)
    streams = [call.kwargs["stream"] for call in cuda.graph.call_args_list]
    assert [stream.device.index for stream in streams] == [0, 1]
    assert [call.args[0] for call in cuda.stream.call_args_list] == streams


@pytest.mark.parametrize(
    ("own", "others", "most", "usual"), [(1, 0, 39, 4), (1, 30, 39, 4), (16, 60, 3.5, 3.5)]
)
def test_other_processes_and_small_models_leave_memory_alone(monkeypatch, own, others, most, usual):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: own * GB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: ((80 - own - others) * GB, 80 * GB))
    assert memory_for_cache("cuda:0", 0.5, 0) == (most * GB, usual * GB)


def test_a_drafts_cache_is_budgeted_under_ranks_and_closed(model, open_llm, monkeypatch):
    monkeypatch.setattr(devices, "free_memory", lambda: GB)
    rank = Rank(ALONE, EngineConfig(model=model), 0)
    rank.find_model()
    rank._model = rank._source.load(rank._runtime)
    assert (
        rank.affordable_blocks(devices.block_bytes(rank._model, 16))
        == rank.affordable_blocks(0) // 2
    )
    with mock.patch.object(
        CpuExecutor, "close", autospec=True, side_effect=CpuExecutor.close
    ) as close:
        open_llm(speculative_config={"model": model}).close()
    assert close.call_count == 2


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setenv("TYPEDRAFT_KERNELS", "triton")
    monkeypatch.setattr(launch, "BUSY_PROGRAMS", 1)


@pytest.mark.parametrize(("requests", "tokens", "fewest"), [(1, 17, 256), (64, 12, 512)])
def test_a_cards_steps_have_a_graph_that_fills_it(
    model, interpreted, monkeypatch, requests, tokens, fewest
):
    config = EngineConfig(model=model, dtype="float32").for_a_card()
    executor = GpuExecutor(load(config), 9, 16, config.token_budget, graphs=True)
    monkeypatch.setattr(launch, "BUSY_PROGRAMS", 256)
    monkeypatch.setattr(launch, "launch", launches := mock.Mock())
    executor._launch([Span([0] * tokens, 0, tokens, [0, 1], None)] * requests)
    grids = [
        c.args[1] for c in launches.call_args_list if c.args[0] is launch.source.paged_attention
    ]
    busy_tiles, (tiles, heads, splits) = requests * -(-tokens // 16), grids[0]
    assert (
        config.sequence_budget == 256
        and len(executor._kernels.inputs.token_ids) > requests * tokens - 1
    )
    assert tiles < 2 * busy_tiles and busy_tiles * heads * splits * 4 >= fewest


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")])
def test_an_engine_can_be_built_in_any_of_torchs_modes(open_llm, interpreted, mode):
    with mode():
        llm = open_llm(dtype="float32", max_num_batched_tokens=8)
    assert len(llm.complete("a", raw=True, max_tokens=1).token_ids) == 1


@pytest.mark.parametrize("is_sticky", [False, True])
def test_a_sticky_error_closes_the_engine(open_llm, interpreted, monkeypatch, is_sticky):
    llm, error = open_llm(dtype="float32", max_num_batched_tokens=8), RuntimeError("CUDA error")
    monkeypatch.setattr(launch, "launch", mock.Mock(side_effect=error))
    monkeypatch.setattr(GpuExecutor, "_wait", mock.Mock(side_effect=error if is_sticky else None))
    assert type(llm.complete("a", raw=True).error) is (
        EngineClosedError if is_sticky else ModelError
    )
    with (
        pytest.raises(EngineClosedError, match="GPU is lost")
        if is_sticky
        else contextlib.nullcontext()
    ):
        llm._engine.loop.check_open()  # as /health does


def test_guesses_that_cost_the_host_more_than_they_save_are_only_probed():
    host = HostTime()
    for benefit, walks in ((1e-3, 256), (1e-5, 1), (1e-3, 256)):
        for _ in range(50):
            host.charge(1e-4)
            host.count_row(benefit)
            host.end_step(1e-4 if host.affordable(256) else 2.5e-4)
        assert host.affordable(256) == walks


@pytest.mark.parametrize("method", ["none", "auto"])
def test_bench_host_replays_the_expected_outputs(model, method, monkeypatch):
    from typedraft._engine_options import engine_config
    from typedraft.engine.core.sequence import Sequence

    cases, texts, finish = made_up_cases(3), set(), Sequence.finish
    monkeypatch.setattr(
        Sequence, "finish", lambda s, *a, **k: finish(s, *a, **k) or texts.add(s._output.text)
    )
    report = measure_host(
        engine_config(model, {"speculative_config": {"method": method}}), cases, 3, 1, 0.3
    )
    assert report["tokens_per_second"] > 0 and texts
    assert texts <= {json.dumps(case.expected) for case in cases}
