"""`extract` keeps right answers, finds their places, and learns whom to trust from the examples."""

import json
import math
import random
import re
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from typedraft import OutputValidationError, Verbatim
from typedraft._extraction.fitted.selector import Selector
from typedraft._labels.scoring import Scores
from typedraft.testing import ScriptedLLM

import tiny
from scripts import says

FILLER = "Nothing else of note was said on that occasion."
WORDS = ["Oak", "Elm Grove", "O’Dowd", "Łódź", "Yew", "Ash & Co"]  # noqa: RUF001
KINDS = {
    "verbatim": ({"type": "string", "format": "verbatim"}, lambda r: (w := r.choice(WORDS), w)),
    "string": ({"type": "string"}, lambda r: (w := r.choice(WORDS), w)),
    "integer": ({"type": "integer"}, lambda r: (n := r.choice([1, 2, 23262]), f"{n:,}")),
    "number": ({"type": "number"}, lambda r: (n := r.choice([7.5, 12.5, 0.25]), f"{n:.2f}")),
    "date": (
        {"type": "string", "format": "date"},
        lambda r: (f"2031-03-{(d := r.randint(13, 28))}", f"{d} March 2031"),
    ),
    "boolean": ({"type": "boolean"}, lambda r: (b := r.random() < 0.5, "so" if b else "not so")),
    "choice": ({"enum": ["red", "green"]}, lambda r: (c := r.choice(["red", "green"]), c.upper())),
}


def text_in(messages):
    return messages[-1]["content"]


def random_task(chance, lines):
    """A schema, and lines that each state a single field or one record of a list."""

    def record(kinds):
        rules = {name: KINDS[kind][0] for name, kind in kinds.items()}
        return {"type": "object", "properties": rules, "required": [*rules]}

    singles = {f"f{n}": chance.choice([*KINDS]) for n in range(chance.randint(0, 3))}
    members = {f"m{n}": chance.choice([*KINDS]) for n in range(chance.randint(0, 3))}
    members["m"] = chance.choice(["verbatim", "string", "number"])
    schema = record(singles)
    schema["properties"]["rows"] = {"type": "array", "items": record(members)}
    facts = []
    for name, kind in singles.items():
        value, written = KINDS[kind][1](chance)
        facts.append((f"{name} is {written}", name, value))
    for _ in range(chance.choice([0, 1, lines // 3])):
        made = {name: KINDS[kind][1](chance) for name, kind in members.items()}
        line = "row: " + " / ".join(written for _, written in made.values())
        facts.append((line, "rows", {name: value for name, (value, _) in made.items()}))
    facts += [(FILLER, None, None)] * (lines - len(facts))
    chance.shuffle(facts)
    return schema, facts


@pytest.mark.parametrize("lines", [9, 90, 900])
def test_a_right_answer_comes_back_unchanged(lines):
    for seed in range(4000 // (lines + 100)):
        schema, facts = random_task(random.Random(seed), lines)
        by_line = {line: (name, value) for line, name, value in facts}

        def right(text, schema=schema, by_line=by_line):
            found = [by_line[line] for line in text.split("\n") if by_line[line][0]]
            rows = [value for name, value in found if name == "rows"]
            return dict.fromkeys(schema["properties"]) | dict(found) | {"rows": rows}

        text = "\n".join(line for line, _, _ in facts)
        llm = ScriptedLLM([lambda messages, right=right: right(text_in(messages))] * 999)
        result = llm.extract(text, schema=schema)
        assert result.value == right(text) and not result.origins, seed


class Line(BaseModel):
    item: str
    count: int
    price: Decimal
    state: Literal["new", "used"]


class Bill(BaseModel):
    issued: date
    lines: list[Line]
    is_paid: bool


def test_every_value_has_a_source():
    text = "Bill of 16 Mar 2026.\nlamp  2  1,234.50\nDesk  2  80.00\nThe sum has been paid in full."
    lines = [("Lamp", 2, 1234.5, "new"), ("Desk", 2, 80, "used")]
    lines = [dict(zip(Line.model_fields, line, strict=True)) for line in lines]
    reply = {"issued": "2026-03-16", "lines": lines, "is_paid": True}
    result = ScriptedLLM([reply]).extract(text, schema=Bill)
    assert [text[at.start : at.end] for at in result.sources.values()] == [
        *("16 Mar 2026", "lamp", "2", "1,234.50", "lamp  2  1,234.50"),
        *("Desk", "2", "80.00", "Desk  2  80.00", "The sum has been paid in full."),
    ]
    assert result.sources["/lines/1/count"].start == text.rindex(" 2 ") + 1


@pytest.mark.parametrize(
    ("text", "written", "wanted"),
    [
        ("Sean O’Dowd left", "sean o'dowd", "Sean O’Dowd"),  # noqa: RUF001
        ("To Shef\ufb01eld.", "Sheffield", "Shef\ufb01eld"),
        ("Wolver-\nhampton, well-\nknown", "Wolverhampton", "Wolver-\nhampton"),
        ("Wolver-\nhampton, well-\nknown", "well-known", "well-\nknown"),
        ("Zoe\u0308 came", "Zoë", "Zoe\u0308"),
        ("박지훈은 어제 왔다", "박지훈", "박지훈"),
        ("נסע לירושלים", "ירושלים", "ירושלים"),
        ("ذهب بالقاهرة", "القاهرة", "القاهرة"),
        ("Annabel came", "Anna", None),
    ],
)
def test_a_verbatim_value_is_found_in_other_typography(text, written, wanted):
    assert ScriptedLLM([json.dumps(written)]).extract(text, schema=Verbatim | None).value == wanted


class Contract(BaseModel):
    number: str
    has_non_compete: bool
    notice: Verbatim | None


@pytest.mark.parametrize("silence", [None, False])
def test_one_clause_settles_a_boolean_and_a_part_need_not_invent(silence):
    clause = "The supplier shall not compete with the customer."
    text = "\n\n".join([FILLER] * 300 + [clause] + [FILLER] * 300 + ["Contract K-7731"])

    def reply(messages):
        part = text_in(messages)
        number = "K-7731" if "K-7731" in part else None
        return {"number": number, "has_non_compete": clause in part or silence, "notice": None}

    result = ScriptedLLM([reply] * 99).extract(text, schema=Contract)
    assert result.value == Contract(number="K-7731", has_non_compete=True, notice=None)
    assert text[(at := result.sources["/has_non_compete"]).start : at.end] == clause


def test_a_text_that_fits_is_read_whole():
    llm = ScriptedLLM([{"number": "K-1", "has_non_compete": False, "notice": None}])
    assert llm.extract(f"{FILLER} " * 300 + "K-1", schema=Contract).value.number == "K-1"


def test_a_long_series_of_labels_keeps_each_and_too_many_items_are_an_error():
    labels = random.Random(0).choices(["good", "bad"], k=2000)
    text = "\n".join(f"Review {n} was {label}." for n, label in enumerate(labels))

    def extract(pattern, schema):
        llm = ScriptedLLM([lambda messages: re.findall(pattern, text_in(messages))] * 200)
        return llm.extract(text, schema=schema)

    assert extract("good|bad", list[Literal["good", "bad"]]).value == labels
    few = Annotated[list[Verbatim], Field(max_length=100)]
    assert isinstance(extract(r"Review \d+", few).error, OutputValidationError)


class Item(BaseModel):
    name: Verbatim
    price: float


class Order(BaseModel):
    items: list[Item]
    total: float


def orders(count, seed=0):
    chance = random.Random(seed)
    for _ in range(count):
        names = chance.sample(["Tea", "Bun", "Soup", "Pie", "Jam", "Egg"], chance.randint(1, 2))
        items = [{"name": name, "price": chance.randint(11, 49)} for name in names]
        total = sum(item["price"] for item in items) + 1
        lines = [f"{x['name']} x{chance.randint(2, 9)} at {x['price']}" for x in items]
        yield "\n".join([*lines, f"Sum {total}", "Cash 100"]), {"items": items, "total": total}


def test_the_records_of_a_list_have_taggers():
    text = "Pie x3 at 21\nSum 22\nCash 100"
    written = [{"name": "Pie", "price": 3}, {"name": "Cash", "price": 100}]
    llm = ScriptedLLM([{"items": written, "total": 22}])
    result = llm.extract(text, schema=Order, examples=[*orders(80)])
    assert result.value.model_dump() == {"items": [{"name": "Pie", "price": 21}], "total": 22}
    assert result.origins == {"/items": "selector", "/items/0/price": "tagger"}


def test_confidence_is_calibrated_on_the_examples_once(scripted, tmp_path):
    """The model is sure of every answer, and no source can tell which half of them are wrong."""
    chance = random.Random(0)
    examples = [(f"n{n}", str(chance.randrange(2) * 100)) for n in range(100)]
    llm = scripted(says('"100"'), path=tiny.save_model(tmp_path, max_position_embeddings=1024))
    assert llm.extract("n 100", schema=str).confidence[""] > 0.9
    assert llm.extract("n", schema=str, examples=examples).confidence[""] == pytest.approx(
        0.5, abs=0.2
    )
    steps = llm.stats().steps
    llm.extract("m", schema=str, examples=examples)
    assert llm.stats().steps - steps < 10


def test_the_selector_finds_the_weights_that_made_its_lessons():
    chance, lessons = random.Random(0), []
    for _ in range(3000):
        signal, noise = chance.gauss(0, 1), chance.gauss(0, 1)
        is_right = chance.random() < 1 / (1 + math.exp(-2 * signal))
        lessons.append([({("item", "signal"): signal, ("item", "noise"): noise}, is_right)])
    fitted = Selector({"item": {"noise": 3.0}}).fitted(lessons).weights["item"]
    assert fitted == pytest.approx({"signal": 2, "noise": 0}, abs=0.15)


def test_a_list_is_no_less_sure_for_being_long(scripted):
    def sureness(count):
        copies = says(json.dumps(["ab"] * count), bytewise=True)

        def likes(text, vocabulary, prompt):
            liked = copies(text, vocabulary, prompt)
            return liked | {b"c": 37} if b"b" in liked else liked

        return scripted(likes).extract("ab " * count, schema=dict[str, int] | list[str]).confidence

    assert sureness(30)["/29"] == pytest.approx(sureness(3)["/2"], abs=0.02)


def test_eval_pairs_records_before_it_compares_them():
    label = {"items": [{"name": "Tea", "price": 1}, {"name": "Bun", "price": 2}], "total": 3}
    for prices, right in (((2, 1), 5), ((1, 2), 3)):
        items = [{"name": n, "price": p} for n, p in zip(("Bun", "Tea"), prices, strict=True)]
        result = ScriptedLLM([{"items": items, "total": 3}]).extract("Tea 1 Bun 2", schema=Order)
        (scores := Scores()).add("row", json.dumps(label), result)
        assert scores.total.right == right
