import http.server
import json
import threading

import pytest

from typedraft import LLM, ConfigError
from typedraft.bench.tune import tune
from typedraft.bench.workload import Case, made_up_cases
from typedraft.cli.main import main


@pytest.fixture
def run(capsys):
    def run_command(*arguments):
        status = main([*map(str, arguments), "--json"])
        output = capsys.readouterr()
        return status, json.loads(output.out) if output.out else output.err

    return run_command


def test_check(run, tmp_path, monkeypatch):
    path = tmp_path / "schema.json"
    path.write_text('{"properties": {"tags": {"uniqueItems": true}}}', "utf-16")
    wanted = {"backend": "llguidance", "checked_after": ["#/properties/tags/uniqueItems"]}
    assert run("check", path) == (0, wanted)
    assert run("check", '{"type": "integer"}', "--accepts", "1.5")[0] == 1
    assert run("check", '{"pattern": "("}')[1].startswith("typedraft: #/pattern")
    (tmp_path / "my_schemas.py").write_text("Flags = list[bool]")
    monkeypatch.chdir(tmp_path)
    assert run("check", "my_schemas:Flags", "--accepts", "[true]")[1]["accepts"] is True


def test_throughput_in_process(run, model, tmp_path):
    form = {"type": "json_schema", "json_schema": {"schema": {"const": {"a": "X", "b": 2}}}}
    request = {"messages": [{"role": "user", "content": "a\u2028b"}], "response_format": form}
    rows = [
        {"request": request | extra, "expected": {"a": "x", "b": 3}}
        for extra in ({}, {"max_tokens": 2}, {})
    ]
    path = tmp_path / "cases.jsonl"
    path.write_text("\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows), "utf-8-sig")
    status, report = run("bench", "throughput", "--model", model, "--dataset", path, "-c", 2)
    assert (status, report["requests"], report["valid"], report["accuracy"]) == (0, 2, 1, 0.25)
    path.write_text('{"request": {}}')
    assert "line 1" in run("bench", "throughput", "--dataset", path)[1]


def test_throughput_over_http_with_its_own_workload(run):
    answers = {json.dumps(case.request["messages"]): case.expected for case in made_up_cases(5)}

    class Handler(http.server.BaseHTTPRequestHandler):
        def reply(self, body):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.reply({"data": [{"id": "mock"}]})

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            content = json.dumps(answers[json.dumps(request["messages"])] | {"city": "Nowhere"})
            self.reply(
                {"choices": [{"message": {"content": content}}], "usage": {"completion_tokens": 9}}
            )

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        _, report = run(
            "bench",
            "throughput",
            "-n",
            4,
            "--base-url",
            f"http://127.0.0.1:{server.server_port}/v1",
        )
        server.shutdown()
    assert (report["valid"], report["accuracy"], report["output_tokens"]) == (4, 0.8, 36)


def test_an_invalid_reply_has_no_score():
    assert made_up_cases(1)[0].score('{"customer": 1}') is None
    assert Case({}).score("anything") == 1


@pytest.mark.slow
def test_kernels(run, model, tmp_path):
    (tmp_path / "text").write_text("The quick brown fox. " * 9)
    _, report = run("bench", "kernels", "--model", model, "--perplexity", tmp_path / "text")
    assert report["step_of_8_ms"] > 0 and report["perplexity"] > 100


def test_schemas(run, model, tmp_path):
    rows = [
        {"schema": {"type": "integer"}, "valid": [1], "invalid": ["a"]},
        {"schema": {"uniqueItems": True}, "valid": [[1]], "invalid": [[1, 1]]},
        {"schema": False},
    ]
    (path := tmp_path / "schemas.jsonl").write_text("\n".join(map(json.dumps, rows)))
    _, report = run("bench", "schemas", "--model", model, "--dataset", path)
    assert list(report.values())[:7] == [3, 1, 1, 0, 1, 0, 0]


def test_accuracy(run, model, tmp_path):
    form = {"type": "json_schema", "json_schema": {"schema": {"const": {"a": 1}}}}
    request = {"messages": [{"role": "user", "content": "x"}], "response_format": form}
    rows = [json.dumps({"request": request, "expected": {"a": a}}) for a in (1, 2, 1)]
    (path := tmp_path / "cases.jsonl").write_text("\n".join(rows))
    _, report = run("bench", "accuracy", "--model", model, "--dataset", path, "--examples", 1)
    assert (report["cases"], report["accuracy"]) == (2, 0.5)


def test_calls_are_scored_against_each_arguments_right_values():
    parameters = {"properties": {"a": {"type": "string"}}, "required": ["a"]}
    request = {"tools": [{"function": {"name": "f", "parameters": parameters}}]}
    wanted = [{"name": "f", "arguments": {"a": ["x", "y"], "b": ["", 1]}}]
    case = Case(request | {"tool_choice": "required"}, wanted)
    made = ['{"a": "Y"}', '{"a": "x", "b": 2}', '{"a": "x", "c": 1}', '{"a": 1}']
    assert [case.score_calls([("f", arguments)]) for arguments in made] == [1, 0, 0, None]
    assert (case.score_calls([]), Case(request, []).score_calls([])) == (None, 1)


def test_latency(run, model, tmp_path):
    request = {"messages": [{"role": "user", "content": "x"}], "max_tokens": 9, "ignore_eos": True}
    (dataset := tmp_path / "cases.jsonl").write_text(f"{json.dumps({'request': request})}\n" * 4)
    _, report = run("bench", "latency", "--model", model, "--dataset", dataset, "--max-num-seqs", 2)
    assert report["requests"] == report["valid"] == 3
    assert 0 < report["first_token_p50_ms"] <= report["end_to_end_p99_ms"]
    assert 0 < report["per_token_p50_ms"] < report["end_to_end_p99_ms"]


SPACE = {"a": [1, 2], "b": [1]}


@pytest.mark.parametrize(
    ("measured", "limit", "best", "verdict"),
    [
        (lambda o: (100 + 30 * o.get("a", 0) - 9 * o.get("b", 0), 5), 99, {"a": 2}, "1.60 times"),
        (lambda o: (100 + 30 * o.get("a", 0), 60 * o.get("a", 0)), 99, {"a": 1}, "1.30 times"),
        (lambda o: (100 + o.get("a", 0), 5), 99, {}, "No setting beat the defaults"),
        (lambda o: (100, 5), 1, {}, "No setting met 1 ms"),
    ],
)
def test_the_search(measured, limit, best, verdict):
    options, report = tune(measured, SPACE, 2, limit)
    assert options == best and verdict in report["verdict"]


def test_tune_writes_a_config_that_opens(run, model, draft_model, tmp_path):
    row = json.dumps({"request": {"messages": [{"role": "user", "content": "x"}], "max_tokens": 4}})
    (dataset := tmp_path / "cases.jsonl").write_text(f"{row}\n" * 3)
    flags = ["--dataset", dataset, "--draft", draft_model, "--rounds", 1, "--max-model-len", 99]
    status, report = run("tune", model, *flags, "--out", out := tmp_path / "tuned.json")
    assert status == 0 and report["default_per_minute"] > 0
    with LLM.from_config(out, max_num_seqs=3) as llm:
        assert (llm._engine.info.max_model_len, llm._engine.info.max_num_seqs) == (99, 3)
    assert run("bench", "throughput", "--config", out, "--dataset", dataset)[1]["valid"] == 2
    status, message = run("tune", model, *flags, "--out", dataset)
    assert status == 1 and "Cannot read the config" in message
    assert dataset.read_text() == f"{row}\n" * 3


def test_a_config_of_version_1_opens(model, tmp_path):
    options = {"speculative_config": {"method": "ngram"}, "max_num_seqs": 4}
    content = {"format": "typedraft-config", "version": 1, "model": str(model), "options": options}
    (path := tmp_path / "tuned.json").write_text(json.dumps(content), "utf-16")
    with LLM.from_config(path) as llm:
        assert llm._engine.info.max_num_seqs == 4
    path.write_text(json.dumps(content | {"version": 99}))
    with pytest.raises(ConfigError, match="Upgrade"):
        LLM.from_config(path)
