"""What was released keeps working: programs, and the files that they stored."""

import json
import shutil
from importlib import metadata
from pathlib import Path

import pytest

from typedraft import LLM, Agent, ConfigError, Tool
from typedraft.cli.main import main
from typedraft.testing import ScriptedLLM

import tiny
from jobs import JOBS, ROWS, save_fixed_model
from surface import surface

DATA = Path(__file__).with_name("data")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_fixed_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("path", sorted(DATA.glob("surface_*")), ids=lambda path: path.stem)
def test_every_released_name_parameter_flag_and_route_is_still_there(llm, path):
    today, released = surface(llm), json.loads(path.read_text())
    assert released.keys() - today.keys() == set()
    lost = {name: gone for name in released if (gone := {*released[name]} - {*today[name]})}
    assert lost == {}


def test_the_command_has_its_released_entry(capsys):
    [entry] = metadata.entry_points(group="console_scripts", name="typedraft")
    assert entry.load() is main
    assert main(["check", '{"type": "null"}', "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"backend": "llguidance", "checked_after": []}


def resume(llm, name, tmp_path, options):
    """The keys that still had to run. The stored job had done only its first row."""
    path = Path(shutil.copy(DATA / f"checkpoint_v1_{name}.jsonl", tmp_path))
    before = path.read_bytes()
    keys = [key for key, _ in llm.map(ROWS, checkpoint=path, max_tokens=4, **options)]
    assert path.read_bytes().startswith(before)
    return keys


@pytest.mark.parametrize("name", JOBS)
def test_a_checkpoint_of_version_1_resumes(llm, tmp_path, name):
    assert resume(llm, name, tmp_path, JOBS[name]) == [2]


def test_a_checkpoint_of_a_quantized_model_resumes_only_on_that(llm, open_llm, tmp_path):
    assert resume(open_llm(quantization="int8", dtype="bfloat16"), "int8", tmp_path, {}) == [2]
    with pytest.raises(ConfigError, match="differs in its model"):
        resume(llm, "int8", tmp_path, {})


@pytest.mark.slow
def test_a_checkpoint_of_a_real_model_resumes(tmp_path):
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
        assert resume(llm, "smollm2", tmp_path, JOBS["type"]) == [2]


def test_a_checkpoint_of_a_scripted_llm_resumes(tmp_path):
    path = shutil.copy(DATA / "checkpoint_v1_scripted.jsonl", tmp_path)
    job = ScriptedLLM([2]).map([("a", "one"), ("b", "two")], schema=int, checkpoint=path)
    assert [(key, result.value) for key, result in job] == [("b", 2)]


def test_a_tuned_config_of_version_1_opens(model, tmp_path, monkeypatch):
    shutil.copytree(model, tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    with LLM.from_config(DATA / "config_v1.json") as llm:
        assert llm.complete("~" * 98, raw=True, ignore_eos=True).usage.output_tokens == 1
        assert llm.complete("~" * 40, max_tokens=30).usage.drafted_tokens > 0


def test_an_agents_saved_messages_resume():
    def pay(amount: int) -> str:
        return f"paid {amount}"

    messages = json.loads((DATA / "agent_messages.json").read_text())
    agent = Agent(ScriptedLLM(["Done."]), [Tool(pay, approval=lambda a: a["amount"] > 100)])
    run = agent.resume(messages, True)
    assert ([call.result for call in run.calls], run.value) == (["paid 500"], "Done.")
    assert run.messages[: len(messages)] == messages


def test_a_job_goes_on_with_the_default_model_that_it_began_on(
    model, tmp_path, monkeypatch, capsys
):
    other = str(tiny.save_model(tmp_path / "other"))
    for module in ("_engine_options", "_jobs.rows"):
        monkeypatch.setattr(f"typedraft.{module}.DEFAULT_MODEL", other)
    monkeypatch.setattr("typedraft._stored.UNNAMED_MODEL", str(model))
    monkeypatch.delenv("TYPEDRAFT_MODEL", raising=False)
    with LLM() as llm:
        assert resume(llm, "type", tmp_path, JOBS["type"]) == [2]

    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text("text\nAda\nBob\n")
    command = ["extract", "in.csv", "--column", "text", "--schema", '{"type": "null"}', "--json"]
    assert main([*command, "--out", "o.csv", "--limit", "1"]) == 0
    monkeypatch.setattr("typedraft._engine_options.DEFAULT_MODEL", str(model))
    assert main([*command, "--out", "o.csv"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["done_before"] == 1
