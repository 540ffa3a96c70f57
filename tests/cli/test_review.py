"""`typedraft review`, over HTTP and in Chromium, and a list's own sheet in a workbook."""

import contextlib
import json
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import openpyxl
import pytest
from pydantic import BaseModel

from typedraft import Verbatim
from typedraft._files import reading_process

from pages import as_bytes, pdf_of
from serving import MAIN


class Line(BaseModel):
    name: Verbatim
    count: int


class Bill(BaseModel):
    lines: list[Line]
    total: Verbatim


SCHEMA = json.dumps(Bill.model_json_schema())
REPLY = {"lines": [{"name": "tea", "count": 2}], "total": "15.40"}
RIGHT = {"lines": [{"name": "tea", "count": 2}, {"name": "pie", "count": 3}], "total": "823.20"}
HOSTILE = "<img src=x onerror=alert`1`>"


@pytest.fixture
def extract(run):
    Path("bills").mkdir()
    texts = [
        (50, 100, "2 tea"),
        (300, 100, "15.40"),
        (50, 120, "3 pie"),
        (50, 160, "Total"),
        (300, 160, "823.20"),
    ]
    Path("bills/a.pdf").write_bytes(as_bytes(pdf_of([*texts, (50, 200, HOSTILE)])))
    return lambda out, *more: run(
        "extract", "bills", "--out", out, *more, reply=REPLY, schema=SCHEMA
    )


@contextlib.contextmanager
def reviewing(out, port=0):
    command = [*MAIN, "review", out, "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://\S+", process.stderr.readline())[0]
        finally:
            process.kill()


def saved_value():
    [row] = map(json.loads, Path("out.labels.jsonl").read_text().splitlines())
    return row["value"]


def test_edits_are_validated_and_saved_and_only_the_page_may_make_them(extract, run):
    extract("out.csv")
    with reviewing("out.csv") as url, httpx.Client(base_url=url, trust_env=False) as http:
        own = {"X-Token": re.search(r'name="token" content="(.+?)"', http.get("/").text)[1]}

        def edit(view, action, pointer, text=""):
            body = {k: view[k] for k in ("row", "revision", "draft") if k in view}
            body |= {"action": action, "pointer": pointer, "text": text}
            return http.post("/edit", json=body, headers=own).json()

        first = http.post("/show", json={}, headers=own).json()
        assert HOSTILE not in first["html"] and http.get("/page/0/1").content[:2] == b"\xff\xd8"
        assert "Not saved" in edit(first, "type", "/total", "999")["problem"]
        assert not Path("out.labels.jsonl").exists()
        view = edit(first, "type", "/total", "823.20")
        assert "another tab" in edit(first, "remove", "/lines/0")["problem"]
        view = edit(edit(view, "add", "/lines"), "type", "/lines/1/name", "pie")
        assert len(saved_value()["lines"]) == 1
        assert "problem" not in edit(view, "type", "/lines/1/count", "3") and saved_value() == RIGHT
        for headers in ({}, own | {"Origin": "http://site.test"}, own | {"Host": "site.test"}):
            assert http.post("/show", json={}, headers=headers).status_code == 403
        assert http.get("/", headers={"Host": "site.test"}).status_code == 403
        assert {http.get(x).status_code for x in ("/out.csv", "/page/0/2", "/page/1/1")} == {404}
    assert run("eval", "out.labels.jsonl", reply=RIGHT, schema=SCHEMA)["f1"] == 1


def test_a_resume_reads_nothing_again_and_outputs_have_boxes(extract, monkeypatch):
    extract("out.jsonl")
    source = json.loads(Path("out.jsonl").read_text())["sources"]["/total"]
    assert source["page"] == 1 and source["boxes"][0][0] == pytest.approx(0.5, abs=0.01)
    monkeypatch.delattr(reading_process, "ask")
    assert extract("out.jsonl")["done_before"] == 1


def test_a_lists_own_sheet_can_be_corrected(extract, run):
    extract("out.xlsx")
    assert (
        run("eval", "out.xlsx", reply=REPLY, schema=SCHEMA)["f1"] == 1
        and "sheet" not in run.notices
    )
    book = openpyxl.load_workbook("out.xlsx")
    assert [*book["lines"].values] == [("row key", "name", "count"), ("a.pdf", "tea", 2)]
    book["lines"].append([None, "pie", 3])
    book.save("out.xlsx")
    wanted = RIGHT | {"total": "15.40"}
    assert run("eval", "out.xlsx", reply=wanted, schema=SCHEMA)["f1"] == 1
    column = [cell.value for cell in book["Results"][1]].index("value.lines") + 1
    book["Results"].cell(2, column, "[]")
    book.save("out.xlsx")
    assert "sheet lines and value.lines disagree" in run("eval", "out.xlsx", schema=SCHEMA)


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        opened, faults = playwright.chromium.launch(executable_path=chromium).new_page(), []
        opened.on("pageerror", lambda error: faults.append(error))
        opened.on("dialog", lambda dialog: faults.append(dialog))
        opened.set_default_timeout(10_000)
        yield opened
        assert not faults


@pytest.mark.slow
def test_in_a_browser_a_correction_outlives_a_restart_and_reaches_eval(extract, run, page):
    from playwright.sync_api import expect

    extract("out.jsonl")
    with reviewing("out.jsonl") as url:
        page.goto(url)
        page.get_by_label("total", exact=True).focus()
        frame = page.locator(".page").bounding_box()
        page.mouse.move(frame["x"] + 0.48 * frame["width"], frame["y"] + 0.185 * frame["height"])
        page.mouse.down()
        page.mouse.move(frame["x"] + 0.6 * frame["width"], frame["y"] + 0.21 * frame["height"])
        page.mouse.up()
        expect(page.locator("#status")).to_have_text("This row is saved.")
        assert saved_value()["total"] == "823.20"
        page.get_by_label("Add to lines").press("Enter")
        expect(page.get_by_label("lines 2 · name", exact=True)).to_be_focused()
        page.keyboard.type("pie")
    with reviewing("out.jsonl", httpx.URL(url).port):
        page.reload()
        expect(page.get_by_label("lines 2 · name", exact=True)).to_have_value("pie")
        page.get_by_label("lines 2 · count", exact=True).fill("3")
        page.keyboard.press("Control+Enter")
        expect(page.locator("#status")).to_have_text("This row is saved.")
        assert saved_value() == RIGHT
        page.get_by_label("lines 1 · name", exact=True).focus()
        for key in ("Alt+s", "Shift+ArrowRight", "Shift+ArrowRight", "Shift+ArrowRight"):
            page.keyboard.press(key)
        assert page.evaluate("getSelection().toString()") == "tea"
        page.set_viewport_size({"width": 375, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert run("eval", "out.labels.jsonl", reply=RIGHT, schema=SCHEMA)["f1"] == 1


@pytest.mark.slow
def test_the_static_page_marks_what_was_wanted_and_keeps_the_focus(run, page):
    label = {"lines": [{"name": "green tea", "count": 2}], "total": "823.20"}
    Path("a.jsonl").write_text(
        json.dumps({"text": "2 green tea 15.40 in all 823.20", "value": label})
    )
    reply = label | {"total": "tea 15.40"}
    run("eval", "a.jsonl", "--html", "a.html", reply=reply, schema=SCHEMA)
    page.goto(Path("a.html").absolute().as_uri())
    assert page.locator("mark.wanted").all_inner_texts() == ["823.20"]
    page.get_by_role("link", name="tea 15.40").press("Enter")
    assert "".join(page.locator("mark.current.wrong").all_inner_texts()) == "tea 15.40"
    assert page.evaluate("document.activeElement.textContent") == "tea 15.40"
