"""The cache of packed weights, and what a start imports."""

import io
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from typedraft import LLM, ModelError
from typedraft.engine.kernels.cpu.packing import Packer

import tiny


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TYPEDRAFT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def start(monkeypatch):
    """Gives an engine's output, and whether it had to pack weights."""
    packed, panels = [], Packer._panels
    monkeypatch.setattr(Packer, "_panels", lambda *given: packed.append(1) or panels(*given))

    def run(model, **options):
        packed.clear()
        with LLM(model, **options) as llm:
            return llm.complete("hi", max_tokens=9, logprobs=1).logprobs, bool(packed)

    return run


def test_a_second_start_packs_nothing_and_each_precision_has_its_own_entry(model, cache, start):
    firsts = [start(model, quantization=kind) for kind in (None, "int4")]
    seconds = [start(model, quantization=kind) for kind in (None, "int4")]
    assert seconds == [(output, False) for output, _ in firsts]
    assert firsts[0] != firsts[1] and all(packed for _, packed in firsts)


@pytest.mark.parametrize(("replicas", "mapping"), [(1, 0), (2, 2)])
def test_only_replicas_run_on_the_files_own_pages(model, cache, start, replicas, mapping):
    first, _ = start(model)
    [entry] = cache.iterdir()
    with LLM(model, data_parallel_size=replicas) as llm:
        assert llm.complete("hi", max_tokens=9, logprobs=1).logprobs == first
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        paths = [area.path for process in processes for area in process.memory_maps()]
    assert paths.count(str(entry)) == mapping


@pytest.mark.parametrize("kept", [0, 5, 20, 300, -1])
def test_a_cut_entry_is_made_again(model, cache, start, kept):
    first = start(model)
    [entry] = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:kept])
    assert (start(model), start(model)) == (first, (first[0], False))


def test_an_entry_follows_its_model(model, tmp_path, cache, start):
    folder = shutil.copytree(model, tmp_path / "copy")
    before, _ = start(folder)
    tiny.save_model(folder, initializer_range=0.1)
    (folder / "config.json").write_bytes((model / "config.json").read_bytes())
    after, packed = start(folder)
    assert after != before and packed
    shutil.rmtree(folder)
    start(model)
    assert len([*cache.iterdir()]) == 1


def test_writers_at_one_time_leave_one_whole_entry(model, cache, start):
    with ThreadPoolExecutor(3) as pool:
        outputs = [output for output, _ in pool.map(start, [model] * 3)]
    assert [start(model)] * 3 == [(output, False) for output in outputs]
    assert len([*cache.iterdir()]) == 1


@pytest.mark.parametrize("fault", ["off", "no folder", "full"])
def test_a_cache_that_cannot_be_written_only_costs_time(model, cache, start, monkeypatch, fault):
    def fail(descriptor):
        raise OSError("No space left on device")

    if fault == "full":
        monkeypatch.setattr(os, "fsync", fail)
    else:
        monkeypatch.setenv("TYPEDRAFT_CACHE", "off" if fault == "off" else f"{os.devnull}/cache")
    first = start(model)
    assert start(model) == first and first[1] and not [*cache.glob("*")]


def test_the_native_path_and_the_server_import_neither_torch_nor_transformers(model):
    code = (
        "import sys, typedraft, typedraft.server.app\n"
        f"typedraft.LLM({str(model)!r}, device='cpu').generate('hi', schema=bool)\n"
        "print(sys.modules.keys() & {'torch', 'transformers'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
def test_a_damaged_entry_is_made_again(model, cache, start, share):
    first = start(model)
    [entry] = cache.iterdir()
    data = bytearray(entry.read_bytes())
    data[int(share * len(data))] ^= 1
    entry.write_bytes(data)
    assert start(model) == first


def test_weights_that_are_replaced_with_the_same_size_and_time_are_packed_again(
    tmp_path, cache, start
):
    outputs = []
    for spread in (0.1, 0.2):
        config = (folder := tmp_path / "model") / "config.json"
        kept = config.exists() and config.read_bytes()
        tiny.save_model(folder, initializer_range=spread)
        config.write_bytes(kept or config.read_bytes())
        os.utime(folder / "model.safetensors", (1, 1))
        outputs.append(start(folder)[0])
    assert outputs[0] != outputs[1]


def test_too_little_memory_is_named_with_the_precision_that_would_fit(model, cache, monkeypatch):
    size = (model / "model.safetensors").stat().st_size
    with (
        monkeypatch.context() as patch,
        pytest.raises(ModelError, match=r'"int8" needs.*would fit'),
    ):
        for module in ("loading", "device"):
            patch.setattr(f"typedraft.engine.runtime.{module}.free_memory", lambda: 0.6 * size)
        LLM(model)
    monkeypatch.setattr(Packer, "_panels", lambda *given: bytearray(1 << 60))
    with pytest.raises(ModelError, match="memory ran out"):
        LLM(model)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_slow_load_shows_its_progress_on_a_terminal(model, cache, monkeypatch, is_terminal):
    monkeypatch.setattr("typedraft.engine.models.weights.progress.QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", shown := io.StringIO())
    shown.isatty = lambda: is_terminal
    LLM(model).close()
    assert ("Preparing the weights" in shown.getvalue()) == is_terminal
