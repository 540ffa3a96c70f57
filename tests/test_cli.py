import http.server
import json
import threading

import pytest

from typedraft.bench.workload import Case, made_up_cases
from typedraft.server.cli import main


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
