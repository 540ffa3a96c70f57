"""The manual: its Python runs, its links lead somewhere, and its reference is the code's."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from typedraft.bench.workload import read_cases

from serving import KEY, serving

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
]
SMALLEST = "HuggingFaceTB/SmolLM2-135M-Instruct"
URL = "http://127.0.0.1:8000"
# Ray's own defaults would listen on every interface.
PRIVATE_RAY = (
    "import typedraft.engine.process.on_ray as r\n(private := r.using_ray()).__enter__()\n"
)


def python_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def tool(name, *arguments):
    command = [sys.executable, ROOT / "tools" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(python_of, PAGES)], ids=lambda page: page.name)
def test_a_pages_python_runs_from_top_to_bottom(page, tmp_path):
    code = re.sub(r"(HuggingFaceTB|ibm-granite)/[\w.-]+", SMALLEST, python_of(page))
    environment = os.environ | {"TYPEDRAFT_MODEL": SMALLEST, "TYPEDRAFT_API_KEY": KEY}
    with contextlib.ExitStack() as stack:
        if URL in code:
            server = stack.enter_context(serving(SMALLEST, "--served-model-name", SMALLEST))
            code = code.replace(URL, server.url)
        (script := tmp_path / "page.py").write_text(PRIVATE_RAY * ("ray.data" in code) + code)
        run = subprocess.run(
            [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
    assert run.returncode == 0, run.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_is_up_to_date():
    assert tool("api_reference.py").stdout == (ROOT / "docs/api.md").read_text(), "Run `make docs`."


def test_the_overloads_are_up_to_date():
    written = (ROOT / "sdk/_signatures.py").read_text()
    assert tool("signatures.py").stdout == written, "Run `make docs`."


def test_workloads_are_made_from_the_data_sets_own_formats(tmp_path):
    def cases(workload, path):
        (made := tmp_path / "made.jsonl").write_text(
            tool("make_workloads.py", workload, path).stdout
        )
        return read_cases(made)

    (e2e := tmp_path / "e2e.csv").write_text(
        "mr,ref,fixed\n"
        + 2 * '"name[Oak], customer rating[low], familyFriendly[no]",Oak is poor.,0\n'
        + "name[Elm],A text that the cleaning altered.,1\n"
    )
    found = cases("extract", e2e)
    said = {field: value for field, value in found[0].expected.items() if value is not None}
    assert said == {"name": "Oak", "customer_rating": "low", "family_friendly": False}
    assert len(found) == 2 and found[0].score(json.dumps(found[0].expected)) == 1

    asked = [{"role": "user", "content": "Two."}]
    row = {"prompt": asked, "schema": '{"type": "integer"}', "completion": "2"}
    parquet.write_table(pyarrow.Table.from_pylist([row, row]), tmp_path / "eval.parquet")
    case = cases("json_mode", tmp_path / "eval.parquet")[0]
    assert (case.request["messages"], case.score("2"), case.score("[]")) == (asked, 1, None)

    (questions := tmp_path / "question.jsonl").write_text(2 * '{"turns": ["Two.", "And?"]}\n')
    assert cases("text", questions)[0].request["messages"] == asked
    assert "is not the data of extract" in tool("make_workloads.py", "extract", questions).stderr


def test_tasks_are_made_from_the_data_sets_own_formats(tmp_path):
    def values(task, name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        assert not (run := tool("public_tasks.py", "make", task, tmp_path, tmp_path)).stderr, run
        lines = "".join(each.read_text() for each in (tmp_path / task).glob("*.jsonl"))
        return [json.loads(line)["value"] for line in lines.splitlines()]

    tagged = "Ida\tB-musicalartist\nBerg\tI-musicalartist\nplays\tO\njazz\tB-musicgenre\n"
    [found] = values("entities", "ner_data/music/test.txt", tagged)
    assert (found["artists"], found["genres"], found["bands"]) == (["Ida Berg"], ["jazz"], [])
    (tmp_path / "data/box").mkdir(parents=True)
    corners = "1,2,3,4,5,6,7,8"
    (tmp_path / "data/box/0.csv").write_text(f"{corners},Oak, Ltd\n{corners},1/2/18 9.50\n")
    label = {"company": "Oak, Ltd", "date": "1/2/18", "total": "9.50"}
    assert values("receipts", "data/key/0.json", json.dumps(label)) == [label]
    assert "is not the data of" in tool("public_tasks.py", "make", "orders", tmp_path, "x").stderr
