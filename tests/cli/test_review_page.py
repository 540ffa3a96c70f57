"""The review pages, as a clerk uses them in Chromium."""

import json
import shutil
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from reviews import LINES, REPLY, SCHEMA, labels, reviewing

pytestmark = pytest.mark.slow
KEPT = "Your edits are kept. This row is still to be checked."


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def tab(browser):
    context, faults = browser.new_context(), []
    context.set_default_timeout(10_000)

    def opened(url):
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.goto(url)
        page.locator("tbody tr").first.wait_for()
        return page

    yield opened
    context.close()
    assert not faults


@pytest.fixture
def page(extract_bills, tab):
    extract_bills()
    with reviewing() as url:
        yield tab(url + "#%22a.pdf%22")


def field(page, name):
    return page.get_by_label(name, exact=True)


def enter(page, name, text):
    field(page, name).fill(text)
    with page.expect_response("**/act"):
        page.keyboard.press("Enter")
    page.evaluate("queue")


def accept(page):
    page.keyboard.press("Control+Enter")
    expect(page.locator("#status")).to_contain_text("was accepted")


def drag(page, left, top, right, bottom):
    page.get_by_role("button", name="Whole page").click()
    page.locator(".document").evaluate("pane => pane.scrollTo(0, 0)")
    frame = page.locator(".page").bounding_box()
    for x, y, press in ((left, top, page.mouse.down), (right, bottom, page.mouse.up)):
        page.mouse.move(
            frame["x"] + x / 600 * frame["width"], frame["y"] + y / 800 * frame["height"]
        )
        press()
    page.evaluate("queue.then(() => queue)")


def test_only_accept_makes_a_label_and_it_can_be_undone(page):
    enter(page, "total", "823.20")
    expect(page.locator("#status")).to_have_text(KEPT)
    expect(page.get_by_text("The model gave: 15.40")).to_be_visible()
    assert not labels()
    accept(page)
    assert labels() == {"a.pdf": REPLY | {"total": "823.20"}}
    page.get_by_role("button", name="Undo that").click()
    expect(page.locator("#status")).to_have_text(KEPT)
    page.keyboard.press("Alt+z")
    expect(field(page, "total")).to_have_value("15.40")
    assert not labels()


def test_what_cannot_be_taken_stays_with_a_question_in_plain_words(page):
    enter(page, "due", "5/3/2018")
    enter(page, "lines 2 · count", "x")
    page.reload()
    expect(field(page, "due")).to_have_value("5/3/2018")
    expect(page.locator("tr", has=field(page, "lines 2 · count"))).to_contain_text("a whole number")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#status")).to_contain_text("Answer the questions")
    enter(page, "lines 2 · count", "3")
    page.get_by_label("Take 2018-03-05").click()
    expect(field(page, "due")).to_have_value("2018-03-05")
    accept(page)
    assert labels() == {"a.pdf": REPLY | {"due": "2018-03-05"}}


def test_two_tabs_neither_overwrite_each_other_nor_edit_another_item(page, tab):
    other = tab(page.url)
    enter(page, "total", "823.20")
    enter(other, "total", "9.00")
    other.keyboard.press("Enter")
    other.reload()
    other.get_by_label("Take 823.20").click()
    expect(field(other, "total")).to_have_value("823.20")
    page.get_by_label("Remove lines 1").click()
    expect(field(page, "lines 2 · name")).to_have_count(0)
    enter(other, "lines 1 · count", "77")
    expect(other.locator("#status")).to_contain_text("removed in another tab. You had typed: 77")
    accept(other)
    assert labels() == {"a.pdf": REPLY | {"total": "823.20", "lines": LINES[1:]}}


def test_a_selection_goes_only_to_a_chosen_field_and_a_box_takes_only_its_words(page):
    drag(page, 45, 90, 90, 116)
    page.keyboard.press("Alt+t")
    page.locator(".text mark").first.dblclick()
    page.keyboard.press("Alt+t")
    page.evaluate("queue")
    expect(page.locator("#undo")).to_be_disabled()
    field(page, "total").click()
    drag(page, 45, 90, 90, 116)
    expect(field(page, "total")).to_have_value("2 tea 3 pie")
    field(page, "lines 1 · name").focus()
    for key in ("Alt+s", *["Shift+ArrowRight"] * 2):
        page.keyboard.press(key)
    assert page.evaluate("getSelection().toString()") == "te"


def test_a_double_click_or_a_held_key_acts_once(page):
    page.get_by_label("Remove lines 1").dblclick(delay=120)
    expect(page.locator("#status")).to_have_text(KEPT)
    page.keyboard.down("Control")
    for _ in range(4):
        page.keyboard.down("Enter")
        page.evaluate("queue")
    assert labels() == {"a.pdf": REPLY | {"lines": LINES[1:]}}


def test_typing_outlives_a_restart_and_the_scans_own_words_are_taken(extract_bills, tab):
    extract_bills()
    with reviewing() as url:
        page = tab(url + "#%22a.pdf%22")
        page.get_by_label("Add to lines").press("Enter")
        expect(field(page, "lines 3 · name")).to_be_focused()
        page.keyboard.type("SDN BHD")
    with reviewing(port=httpx.URL(url).port) as url:
        page = tab(url + "#%22a.pdf%22")
        expect(field(page, "lines 3 · name")).to_have_value("SDN BHD")
        field(page, "lines 3 · count").fill("1")
        accept(page)
    assert labels()["a.pdf"]["lines"][2] == {"name": "SDN BHD", "count": 1}


def test_a_job_with_an_empty_row_and_an_unread_part_can_be_finished(extract_bills, tab):
    Path("bills/b.pdf").unlink()
    Path("bills/empty.txt").touch()
    mail = b"Content-Type: multipart/mixed; boundary=x\n\n--x\n\n2 tea 3 pie 15.40"
    Path("bills/cut.eml").write_bytes(mail)
    extract_bills("out.jsonl", "--allow-unread")
    with reviewing() as url:
        (page := tab(url)).get_by_role("button", name="Set aside").click()
        expect(page.locator("#status")).to_contain_text("empty.txt was set aside")
        page.get_by_role("button", name="Rows").click()
        page.get_by_label("Show").select_option("unchecked")
        expect(page.locator("#found")).to_have_text("2 found")
        page.get_by_label("Search").fill("CUT")
        expect(page.locator("#found")).to_have_text("1 found")
        page.get_by_role("link", name="cut.eml").click()
        expect(page.locator(".fault")).to_contain_text("breaks off")
        accept(page)
        page.keyboard.press("Control+Enter")
        with page.expect_download() as download:
            page.get_by_role("link", name="Download the corrected table").click()
        rows = map(json.loads, Path(download.value.path()).read_text().splitlines())
    assert {x["key"]: x["checked"] for x in rows} == {
        "a.pdf": True,
        "cut.eml": True,
        "empty.txt": False,
    }


def test_on_a_phone_the_picture_zooms_to_the_value_and_a_boolean_marks_nothing(page):
    page.set_viewport_size({"width": 390, "height": 780})
    field(page, "total").click()
    mark, pane = (page.locator(x).bounding_box() for x in (".page mark.current", ".document"))
    assert (
        mark["height"] >= 14 and pane["x"] <= mark["x"] <= pane["x"] + pane["width"] - mark["width"]
    )
    sure = page.get_by_role("columnheader", name="Confidence").bounding_box()
    assert sure["x"] + sure["width"] <= 390 >= page.evaluate("document.documentElement.scrollWidth")
    expect(page.locator("tr", has=field(page, "is_paid"))).to_contain_text("no place of its own")
    assert not page.locator("mark[title*=is_paid]").count()


def test_the_static_page_marks_what_was_wanted_and_keeps_the_focus(run, tab):
    label = REPLY | {"lines": [{"name": "green tea", "count": 2}], "total": "823.20"}
    Path("a.jsonl").write_text(
        json.dumps({"text": "2 green tea 15.40 in all 823.20", "value": label})
    )
    reply = label | {"total": "tea 15.40"}
    run("eval", "a.jsonl", "--html", "a.html", reply=reply, schema=SCHEMA)
    page = tab(Path("a.html").absolute().as_uri())
    assert page.locator("mark.wanted").all_inner_texts() == ["823.20"]
    page.get_by_role("link", name="tea 15.40").press("Enter")
    assert "".join(page.locator("mark.current.wrong").all_inner_texts()) == "tea 15.40"
    assert page.evaluate("document.activeElement.textContent") == "tea 15.40"
