import contextlib
import json
import os
from pathlib import Path

import pytest

# Only typedraft may start Ray, since with Ray's own defaults it listens on every interface.
os.environ.update(RAY_ENABLE_AUTO_CONNECT="0", RAY_USAGE_STATS_ENABLED="0")
os.environ.pop("RAY_ADDRESS", None)
# `make gpu-check` alone uses a GPU. Triton reads its setting as a kernel is defined, so this comes
# before any import that defines one.
if not os.environ.get("TYPEDRAFT_GPU_CHECK"):
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")

pytest.register_assert_rewrite("oracle")

from typedraft import LLM
from typedraft._documents import reading_process
from typedraft.engine.chat.tokenizer import Tokenizer
from typedraft.engine.models.weights.checkpoint import Checkpoint
from typedraft.engine.runtime import device

import tiny
from scripts import Script, weighs


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["TYPEDRAFT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def no_idle_reader():
    """The documents' reader waits for more, and some tests count their child processes."""
    yield
    reading_process._stop()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def draft_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("draft"), num_hidden_layers=1)


@pytest.fixture(scope="session")
def vocabulary(model):
    files = Checkpoint(model)
    return Tokenizer(files, files.config["vocab_size"]).vocabulary


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model) as opened:
        yield opened


@pytest.fixture
def open_llm(model):
    with contextlib.ExitStack() as stack:
        yield lambda path=model, **options: stack.enter_context(LLM(path, **options))


@pytest.fixture
def scripted(open_llm, monkeypatch):
    def open_scripted(likes, delay=0.0, **options):
        script = Script(likes, delay)
        with monkeypatch.context() as patch:
            patch.setattr(device, "CpuExecutor", script.executor())
            opened = open_llm(**options)
        script.vocabulary, opened.script = opened._engine.tokenizer.vocabulary, script
        return opened

    return open_scripted


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)


@pytest.fixture
def minded(scripted, long_model):
    """A model whose odds on each reply are given, also when it is asked to score one."""
    return lambda replies, **options: scripted(weighs(replies), path=long_model, **options)


@pytest.fixture(scope="session")
def shared():
    """Reads a JSON Lines file of outside data, which lies beside the checkout if at all."""

    def read(name):
        path = Path(__file__).parents[2] / "shared" / name
        if not path.exists():
            pytest.skip(f"{name} is not beside the checkout")
        return [json.loads(line) for line in path.read_text("utf-8").split("\n") if line]

    return read
