"""The record of a review, its server and its export, and a list's own sheet in a workbook."""

import copy
import csv
import json
import random
import re
import shutil
import subprocess
import uuid
from pathlib import Path

import httpx
import openpyxl
import pytest

from typedraft._documents import reading_process
from typedraft._review.export import export
from typedraft._review.job_review import JobReview

from reviews import HOSTILE, LINES, REPLY, SCHEMA, labels, save_bills
from serving import MAIN


def act(review, view, action, **more):
    own = {name: view[name] for name in ("key", "row", "revision")}
    return review.act({"id": str(uuid.uuid4()), "action": action, **own, **more})


def fields(view):
    """What each input holds, by its address."""
    found = re.findall(r'<textarea [^>]*data-field="([^"]*)"[^>]*>\n([^<]*)<', view["html"])
    return dict(found)


def exported(review):
    export(review, Path("checked.jsonl"), print)
    rows = map(json.loads, Path("checked.jsonl").read_text().splitlines())
    return {row["key"]: (row["value"], row["checked"]) for row in rows}


def test_only_the_printed_address_opens_the_page(extract_bills):
    extract_bills()
    command = [*MAIN, "review", "out.jsonl", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+", process.stderr.readline())[0]
            with httpx.Client(base_url=url, trust_env=False) as http:
                assert HOSTILE not in http.post("show", json={}).json()["html"]
                page = {"key": '"a.pdf"', "number": 1}
                assert http.get("page", params=page).content[:2] == b"\xff\xd8"
                assert http.get("page", params=page | {"number": 2}).status_code == 404
                for headers in ({"Origin": "http://site.test"}, {"Host": "site.test"}):
                    assert http.post("show", json={}, headers=headers).status_code == 403
                bare = httpx.URL(url).copy_with(path="/")
                for path in ("", "show", "export", "page.js", "x/show"):
                    assert http.get(bare.join(path)).status_code == 403
        finally:
            process.kill()


def test_random_work_in_two_tabs_with_restarts_is_what_the_export_has(extract_bills):
    extract_bills()
    chance, review = random.Random(0), JobReview(Path("out.jsonl"))
    first = {"lines": dict(zip("01", LINES, strict=True)), "checked": False}
    model = {key: [copy.deepcopy(first)] for key in ("a.pdf", "b.pdf")}
    tabs = [review.show({}), review.show({})]
    for step in range(300):
        tab = chance.randrange(2)
        view, kind = (
            tabs[tab],
            chance.choice(["type"] * 4 + ["accept", "undo", "remove", "open"] * 2),
        )
        history, now = model[view["key"]], review.show({"key": view["key"]})
        state, item = copy.deepcopy(history[-1]), chance.choice("01")
        field, is_fresh = f"/lines/{item}/count", now["revision"] == view["revision"]
        if kind == "open":
            review = JobReview(Path("out.jsonl"))
            view = review.show({"key": chance.choice([*model])})
        elif kind == "type" and field in fields(view):
            was = fields(view)[field]
            view = act(review, view, kind, field=field, was=was, text=str(100 + step))
            if item in state["lines"] and str(state["lines"][item]["count"]) != was:
                assert "Another tab" in view["html"]
                view = act(review, view, "undo")
            elif item in state["lines"]:
                state["lines"][item]["count"] = 100 + step
                history.append(state | {"checked": False})
        elif kind == "remove" and chance.random() < 0.3:
            view = act(review, view, kind, field=f"/lines/{item}")
            history += [state | {"checked": False}] * bool(state["lines"].pop(item, None))
        elif kind in ("accept", "undo"):
            view = act(review, view, kind)
            assert bool(view["problem"]) != is_fresh
            if is_fresh and kind == "undo":
                del history[max(len(history) - 1, 1) :]
            elif is_fresh and not state["checked"]:
                history.append(state | {"checked": True})
        tabs[tab] = view
        if step % 10 == 9:
            wanted = {
                key: (REPLY | {"lines": [*own[-1]["lines"].values()]}, own[-1]["checked"])
                for key, own in model.items()
            }
            assert exported(review) == wanted
            assert labels() == {key: value for key, (value, is_ok) in wanted.items() if is_ok}


def test_an_action_that_is_sent_twice_is_applied_once(extract_bills):
    extract_bills()
    view = (review := JobReview(Path("out.jsonl"))).show({})
    views = [act(review, view, "add", field="/lines", id="same") for _ in range(2)]
    assert len(fields(views[1])) == len(fields(view)) + 2
    assert "This needs a value" in act(review, views[1], "accept")["html"] and not labels()


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_an_export_has_the_jobs_columns_and_gives_only_checked_labels(run, suffix):
    with open("in.csv", "w", newline="") as file:
        rows = [("body", "note"), ("2 tea 3 pie 15.40 9.00", "=1+1"), ("2 tea 3 pie 15.40", "x")]
        csv.writer(file).writerows(rows)
    run(
        "extract",
        "in.csv",
        "--column",
        "body",
        "--out",
        f"out.{suffix}",
        reply=REPLY,
        schema=SCHEMA,
    )
    view = (review := JobReview(Path(f"out.{suffix}"))).show({"key": 1})
    refused = act(review, view, "type", field="/total", was="15.40", text="7")
    assert "not in the text" in refused["html"]
    act(review, act(review, refused, "type", field="/total", was="7", text="9.00"), "accept")
    Path("done.csv").write_text("mine")
    assert run("export", f"out.{suffix}", "--out", "done.csv", schema=SCHEMA)["checked"] == 1
    assert Path("done.earlier-1.csv").read_text() == "mine"
    with open("done.csv", encoding="utf-8-sig") as file:
        one, two = csv.DictReader(file)
    assert (one["value.total"], one["checked"], two["checked"]) == ("9.00", "true", "false")
    assert (one["note"], one["body"]) == ("'=1+1", rows[1][0])
    run("export", f"out.{suffix}", "--out", "done.xlsx", schema=SCHEMA)
    assert [x.value for x in openpyxl.load_workbook("done.xlsx")["Results"][1]] == [*one]
    for name in ("done.csv", "done.xlsx"):
        report = run("eval", name, reply=REPLY | {"total": "9.00"}, schema=SCHEMA)
        assert (report["rows"], report["f1"]) == (1, 1)
    assert "belongs to the job" in run(
        "export", f"out.{suffix}", "--out", f"out.{suffix}", schema=SCHEMA
    )


def test_a_label_of_the_released_page_stays_one_but_only_for_its_text(extract_bills):
    extract_bills()
    [row, _] = map(json.loads, Path("out.jsonl").read_text().splitlines())
    value = REPLY | {"lines": LINES[1:]}
    label = {"key": row["key"], "text": row["text"], "value": value, "version": 1}
    Path("out.labels.jsonl").write_text(json.dumps(label))
    assert exported(JobReview(Path("out.jsonl")))[row["key"]] == (value, True)
    for name in ("out.jsonl", "out.jsonl.checkpoint"):
        Path(name).unlink()
    save_bills(shop="Another")
    extract_bills()
    assert exported(JobReview(Path("out.jsonl")))[row["key"]] == (REPLY, False)


def test_a_resumed_job_shows_its_new_rows_and_a_moved_one_its_pictures(extract_bills, tmp_path):
    extract_bills("out.jsonl", "--limit", "1")
    review = JobReview(Path("out.jsonl"))
    extract_bills()
    assert review.show({})["counts"]["all"] == 2
    moving = [*Path().iterdir()]
    Path("moved").mkdir()
    for path in moving:
        shutil.move(path, "moved")
    assert JobReview(Path("moved/out.jsonl")).picture("a.pdf", 1)[:2] == b"\xff\xd8"


def test_a_corrected_reading_reaches_the_table_eval_and_examples(extract_bills, run):
    extract_bills()
    view = (review := JobReview(Path("out.jsonl"))).show({"key": "a.pdf"})
    act(review, act(review, view, "type", field="/total", was="15.40", text="823.28"), "accept")
    right = REPLY | {"total": "823.28"}
    assert exported(review)["a.pdf"] == (right, True)
    label = json.loads(Path("out.labels.jsonl").read_text())
    assert label["text"] == label["read"].replace("823.20", "823.28")
    assert run("eval", "out.labels.jsonl", reply=right, schema=SCHEMA)["f1"] == 1
    assert extract_bills("again.jsonl", "--examples", "out.labels.jsonl")["done"] == 2
    assert "823.28" in str(run.llm.requests[-1])


@pytest.mark.slow
def test_learn_takes_the_accepted_rows_of_an_export_with_their_corrected_readings(run, model):
    save_bills("abcdefg")
    run("extract", "bills", "--out", "out.jsonl", reply=REPLY, schema=SCHEMA)
    review = JobReview(Path("out.jsonl"))
    for name in "abcdef":
        view = review.show({"key": f"{name}.pdf"})
        act(review, act(review, view, "type", field="/total", was="15.40", text="823.28"), "accept")
    run("export", "out.jsonl", "--out", "done.jsonl", schema=SCHEMA)
    options = ["--model", model, "--epochs", 1, "--out", "student"]
    report = run("learn", "done.jsonl", *options, schema=SCHEMA)
    assert report["trained_rows"] + report["held_out_rows"] == 6


def test_a_mistake_in_a_listed_record_names_that_records_value_and_the_rows_key(run):
    label = REPLY | {"lines": [{"name": "tea", "count": 7}, {"name": "pie", "count": 8}]}
    Path("a.jsonl").write_text(json.dumps({"key": "K-9", "text": "tea pie 15.40", "value": label}))
    run("eval", "a.jsonl", "--html", "a.html", reply=REPLY, schema=SCHEMA)
    page = Path("a.html").read_text()
    assert "gave 3, and the label has 8<" in page and "K-9" in page


def test_a_resume_reads_nothing_again_and_outputs_have_boxes(extract_bills, monkeypatch):
    extract_bills("out.jsonl")
    source = json.loads(Path("out.jsonl").read_text().splitlines()[0])["sources"]["/total"]
    assert source["page"] == 1 and source["boxes"][0][0] == pytest.approx(0.5, abs=0.01)
    monkeypatch.delattr(reading_process, "ask")
    assert extract_bills("out.jsonl")["done_before"] == 2


def test_a_lists_own_sheet_can_be_corrected(extract_bills, run):
    extract_bills("out.xlsx", "--limit", "1")
    assert (
        run("eval", "out.xlsx", reply=REPLY, schema=SCHEMA)["f1"] == 1
        and "sheet" not in run.notices
    )
    book = openpyxl.load_workbook("out.xlsx")
    assert [*book["lines"].values] == [
        ("row key", "name", "count"),
        ("a.pdf", "tea", 2),
        ("a.pdf", "pie", 3),
    ]
    book["lines"].append([None, "Total", 4])
    book.save("out.xlsx")
    wanted = REPLY | {"lines": [*LINES, {"name": "Total", "count": 4}]}
    assert run("eval", "out.xlsx", reply=wanted, schema=SCHEMA)["f1"] == 1
    column = [cell.value for cell in book["Results"][1]].index("value.lines") + 1
    book["Results"].cell(2, column, "[]")
    book.save("out.xlsx")
    assert "sheet lines and value.lines disagree" in run("eval", "out.xlsx", schema=SCHEMA)
