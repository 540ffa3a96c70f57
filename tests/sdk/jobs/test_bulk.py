"""`LLM.map`, its checkpoint, and `typedraft extract`."""

import csv
import itertools
import json
import random
import subprocess
import sys
import time

import pytest

from typedraft import ConfigError, EngineClosedError
from typedraft.cli.main import main

from serving import eventually

PAIRS = [(f"k{number}", f"text {number}") for number in range(40)]


def saved(path):
    return [json.loads(line) for line in path.read_text().splitlines()[1:]]


def test_map_is_lazy_and_a_failed_row_does_not_stop_it(llm):
    taken = itertools.count()
    endless = ((next(taken), "hi") for _ in itertools.count())
    assert len(dict(itertools.islice(llm.map(endless, schema=bool), 5))) == 5
    assert next(taken) < 200 and llm.stats().running == 0
    results = dict(llm.map({"a": "hi", "b": None, "c": "qz" * 2000}, schema=bool))
    assert results["a"].value == llm.generate("hi", schema=bool)
    assert [type(results[key].error).__name__ for key in "bc"] == [
        "ConfigError",
        "ContextLengthError",
    ]


def test_a_restart_skips_what_is_done_wherever_the_file_was_cut(llm, tmp_path):
    path = tmp_path / "job.jsonl"
    wanted = {key: result.value for key, result in llm.map(PAIRS, schema=bool, checkpoint=path)}
    whole = path.read_bytes()
    for cut in [0, 9, len(whole) - 1, len(whole), *random.Random(0).sample(range(len(whole)), 6)]:
        path.write_bytes(whole[:cut])
        done = max(whole[:cut].count(b"\n") - 1, 0)
        assert len([*llm.map(PAIRS, schema=bool, checkpoint=path)]) == len(PAIRS) - done
        assert sorted((row["key"], row["value"]) for row in saved(path)) == sorted(wanted.items())


def test_another_job_is_refused_and_the_file_is_left_alone(llm, open_llm, draft_model, tmp_path):
    path = tmp_path / "job.jsonl"
    live = llm.map(PAIRS, schema=bool, checkpoint=path)
    next(live)
    with pytest.raises(ConfigError, match="still running"):
        next(llm.map(PAIRS, schema=bool, checkpoint=path))
    list(live)
    before = path.read_bytes()
    for engine, pairs, options, message in [
        (open_llm(draft_model), PAIRS, {}, "differs in its model"),
        (llm, PAIRS, {"schema": int}, "its schema"),
        (llm, PAIRS, {"system": "Be brief."}, "its instructions"),
        (llm, PAIRS, {"temperature": 1}, "its sampling options"),
        (llm, [("k1", "other")], {}, "has changed"),
        (llm, PAIRS * 2, {}, "appears twice"),
        (llm, [(1.5, "x")], {}, "string or an integer"),
        (llm, ["ab"], {}, "pairs"),
    ]:
        with pytest.raises(ConfigError, match=message):
            list(engine.map(pairs, **{"schema": bool, **options}, checkpoint=path))
        assert path.read_bytes() == before
    lines = before.splitlines(keepends=True)
    for content, message in [
        (b"my notes", "not a typedraft"),
        (lines[0] + b"{\n" + lines[1], "Line 2"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ConfigError, match=message):
            list(llm.map(PAIRS, schema=bool, checkpoint=path))
        assert path.read_bytes() == content


def test_rows_in_flight_are_saved_if_the_input_fails_but_not_if_the_engine_does(open_llm, tmp_path):
    def broken():
        yield from PAIRS[:5]
        raise OSError("the share went away")

    llm, path = open_llm(), tmp_path / "job.jsonl"
    with pytest.raises(OSError, match="went away"):
        list(llm.map(broken(), schema=bool, checkpoint=path))
    assert len(saved(path)) == 5
    job = llm.map(enumerate(["hi"] * 999), schema=bool, checkpoint=path)
    next(job)
    llm.close()
    with pytest.raises(EngineClosedError):
        list(job)
    assert all("value" in row for row in saved(path))


SCRIPTED_JOB = """
import resource, sys
from typedraft import _llm
from typedraft.cli.main import main
from typedraft.testing import ScriptedLLM
_llm.LLM = lambda *_: ScriptedLLM([lambda messages: int(messages[-1]["content"].split()[0])] * 9999)
resource.setrlimit(resource.RLIMIT_FSIZE, [int(sys.argv[1])] * 2)
raise SystemExit(main(sys.argv[2:]))
"""


@pytest.mark.slow
def test_kills_and_a_full_disk_leave_every_row_exactly_once(tmp_path):
    (source := tmp_path / "in.csv").write_text("text\n" + "\n".join(map(str, range(3000))))
    out, record = tmp_path / "out.jsonl", tmp_path / "out.jsonl.checkpoint"
    flags = ["extract", source, "--column", "text", "--schema", '{"type": "integer"}', "--out", out]

    def start(room=1 << 30):
        command = [sys.executable, "-c", SCRIPTED_JOB, str(room), *flags]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)

    for room in (20_011, 200_011):  # too little for the texts, and then for the rows
        with start(room) as job:
            assert "can be resumed" in job.stderr.read() and job.wait() == 1
    chance = random.Random(0)
    for _ in range(4):
        size = record.stat().st_size
        with start() as job:
            eventually(lambda: record.stat().st_size > size)  # noqa: B023
            time.sleep(chance.random() / 50)
            job.kill()
    assert len(out.read_text().splitlines()) < 3000
    with start() as job:
        job.communicate()
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    assert [(row["key"], row["value"]) for row in rows] == [(n + 1, n) for n in range(3000)]
    assert len(saved(record)) == 3000


@pytest.mark.slow
def test_memory_is_the_same_at_2000_and_20000_rows(model, tmp_path):
    script = """
import sys, psutil, typedraft
rows = ((n, str(n)) for n in range(20_000))
job = typedraft.LLM(sys.argv[1], kv_cache_memory_bytes=2_000_000).map(
    rows, schema=bool, describe_schema=False, checkpoint=sys.argv[2]
)
print(*(psutil.Process().memory_info().rss for n, _ in enumerate(job, 1) if n in (2000, 20_000)))
"""
    command = [sys.executable, "-c", script, model, tmp_path / "job.jsonl"]
    early, late = map(int, subprocess.check_output(command).split())
    assert late - early < 20_000_000


def test_extract_to_csv_resumes_and_writes_no_formula(model, tmp_path, capsys):
    (source := tmp_path / "in.csv").write_text("id,text\n=1+1,a\n007,\nc,b\n")
    out = tmp_path / "out.csv"
    schema = json.dumps({"properties": {"a": {}, "n": {}}, "const": {"a": " @SUM(1)", "n": -2}})
    command = ["extract", str(source), "--column", "text", "--key", "id", "--schema", schema]
    command += ["--model", str(model), "--json", "--out"]
    for limit, rows, before in ((["--limit", "1"], 1, 0), ([], 3, 1)):
        assert main([*command, str(out), *limit]) == 0
        report = json.loads(capsys.readouterr().out)
        assert (report["rows"], report["done_before"]) == (rows, before)
    with out.open(encoding="utf-8-sig", newline="") as file:
        rows = [(r["key"], r["value.a"], r["value.n"], r["error"]) for r in csv.DictReader(file)]
    value = ("' @SUM(1)", "-2", "")
    assert rows == [("'=1+1", *value), ("007", "", "", "The text is empty."), ("c", *value)]
    (mine := tmp_path / "mine.csv").write_text("precious")
    assert main([*command, str(mine)]) == main([*command, str(source)]) == 1
    assert mine.read_text() == "precious"


def test_generate_from_the_shell(model, capsys):
    assert main(["generate", "hi", "--schema", '{"const": [1]}', "--model", str(model)]) == 0
    assert capsys.readouterr().out == "[1]\n"
