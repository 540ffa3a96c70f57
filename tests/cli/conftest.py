import json

import pytest

from typedraft.cli.main import main
from typedraft.testing import ScriptedLLM

import reviews
from commands import SCHEMA, capitalised


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in the test's folder, and returns its report, or else its message."""
    monkeypatch.chdir(tmp_path)

    def run(*words, reply=capitalised, schema=SCHEMA):
        run.llm = ScriptedLLM([reply] * 999)
        monkeypatch.setattr("typedraft.LLM", lambda *_, **__: run.llm)
        main([*map(str, words), "--schema", schema, "--json"])
        out, run.notices = capsys.readouterr()
        return json.loads(out) if out else run.notices

    return run


@pytest.fixture
def extract_bills(run):
    reviews.save_bills()
    return lambda out="out.jsonl", *more: run(
        "extract", "bills", "--out", out, *more, reply=reviews.REPLY, schema=reviews.SCHEMA
    )
