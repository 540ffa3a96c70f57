"""`LLM.extract`: grounding, examples, long texts, loops and choices."""

import asyncio
import calendar
import json
import random
import re
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, create_model, field_validator

from typedraft import Choice, ConfigError, ModelError, OutputValidationError, Verbatim
from typedraft._extraction import fitting
from typedraft._extraction.fitted.selector import Selector
from typedraft._extraction.labelled import Labelled
from typedraft._extraction.parts import split
from typedraft._learning.augmentation import Swaps
from typedraft.grammars.schema.document import SchemaDocument
from typedraft.testing import ScriptedLLM

import tiny
from scripts import prefers, says


class Note(BaseModel):
    city: Verbatim | None
    people: list[Verbatim]


class Log(BaseModel):
    owner: Verbatim
    codes: Annotated[list[Verbatim], Field(min_length=3)]


def text_in(messages):
    return messages[-1]["content"]


@pytest.mark.parametrize("has_examples", [False, True])
def test_a_table_is_shown_with_bars_and_sources_are_in_the_text_as_it_is(has_examples):
    text = "To\tRome\nFrom\tOslo\n\nName\tOut\tIn\nAda\t\t5\nEnd"
    llm = ScriptedLLM([{"city": "Rome", "people": ["Ada"]}] * 9)
    examples = [("Bo", Note(city=None, people=["Bo"]))] * has_examples
    result = llm.extract(text, schema=Note, examples=examples)
    with_bars = "To\tRome\nFrom\tOslo\n\n| Name | Out | In |\n| Ada |  | 5 |\nEnd"
    assert text_in(llm.requests[-1]) == (text if has_examples else with_bars)
    assert result.sources["/people/0"].start == text.index("Ada")


def test_what_is_made_up_or_repeated_is_left_out():
    text = "  ADA\nLovelace wrote to Bob, and Bob to Cy."
    llm = ScriptedLLM([{"city": "Paris", "people": ["Ada Lovelace", "Bob", "Eve", "Bob", "Bob"]}])
    result = llm.extract(text, schema=Note)
    assert result.value == Note(city=None, people=["ADA\nLovelace", "Bob", "Bob"])
    assert [source.start for source in result.sources.values()] == [2, 24, 33]
    assert [*result.uncertain()] == ["/city"] and result.origins == {"/city": "null"}
    assert json.loads(result.text) == result.value.model_dump()


def test_instructions_come_before_the_text_and_are_cached(llm):
    options = {"schema": Note, "system": "Find who is where."}
    first, second = (llm.extract(text, **options).usage for text in ("Ada is in.", "Bob is out."))
    assert second.cached_tokens > 0.8 * first.prompt_tokens


def test_a_random_model_gives_a_valid_result_from_the_text(llm):
    texts = ["Ada lives in London, and Bob in Paris.", "red\r\ngreen", "", None]
    results = llm.extract(texts, schema=Note, progress=False)
    assert [r.text for r in asyncio.run(llm.aextract(texts, schema=Note))] == [
        r.text for r in results
    ]
    for text, result in zip(texts[:2], results, strict=False):
        values = filter(None, [result.value.city, *result.value.people])
        assert [text[source.start : source.end] for source in result.sources.values()] == [*values]
    assert all(isinstance(result.error, ConfigError) for result in results[2:])
    assert llm.extract("Hi", schema=Choice(["a", "b"])).probabilities.keys() == {"a", "b"}
    assert llm.extract("Hi", schema=Annotated[int, Field(ge=3, le=4)]).value in (3, 4)


def test_a_value_that_a_validator_refuses_is_asked_for_again():
    class Strict(Note):
        @field_validator("people")
        @classmethod
        def some(cls, people):
            assert people, "name somebody"
            return people

    llm = ScriptedLLM([{"city": None, "people": [name]} for name in ("Eve", "Ada", "Eve")])
    result = llm.extract("Ada", schema=Strict)
    assert (result.value.people, result.attempts) == (["Ada"], 2)
    assert "name somebody" in llm.requests[1][-1]["content"]
    assert isinstance(llm.extract("Ada", schema=Strict, retries=0).error, OutputValidationError)


def test_a_few_of_hundreds_of_examples_are_shown_and_the_rare_one_among_them():
    examples = [(f"filler number {n} " * 3, Note(city=None, people=[])) for n in range(300)]
    examples.insert(150, ("Zebras graze near Nairobi", Note(city="Nairobi", people=[])))
    llm = ScriptedLLM([{"city": "Arusha", "people": []}])
    assert llm.extract("A zebra grazed in Arusha", schema=Note, examples=examples).value.city
    assert examples[150][0] in str(llm.requests[0]) and len(llm.requests[0]) < 40
    with pytest.raises(ConfigError, match=r"Example 2 .*not stand in the text"):
        llm.extract("x", schema=Note, examples=[examples[0], ("Rome", examples[150][1])])


def test_the_examples_are_cached(open_llm, tmp_path):
    llm = open_llm(tiny.save_model(tmp_path, max_position_embeddings=4096))
    options = {"schema": bool, "examples": [(f"no {n}", False) for n in range(99)]}
    first, second = (llm.extract(text, **options).usage for text in ("ab", "cd"))
    assert first.prompt_tokens > 700 and second.prompt_tokens - second.cached_tokens < 40


@pytest.mark.parametrize("separator", [". ", ".\n\n", ", ", " ", "\u3002"])
def test_a_long_text_gives_each_value_once_and_in_order(separator):
    chance = random.Random(0)
    words = [f"K{chance.randrange(40)}x {'la ' * chance.randrange(9)}z" for _ in range(1200)]
    words[400] += " owner Zed"
    text = separator.join(words)

    def reply(messages):
        part = text_in(messages)
        return {"owner": "Zed" if "Zed" in part else None, "codes": re.findall(r"K\d+x", part)}

    llm = ScriptedLLM([reply] * 999)
    result = llm.extract(text, schema=Log)
    assert result.value == Log(owner="Zed", codes=re.findall(r"K\d+x", text))
    starts = [source.start for pointer, source in result.sources.items() if "codes" in pointer]
    assert starts == [found.start() for found in re.finditer(r"K\d+x", text)]
    assert len(text) < sum(len(text_in(each)) for each in llm.requests) < 1.5 * len(text)


def test_parts_cover_any_text_and_stay_within_their_size():
    for seed in range(200):
        chance = random.Random(seed)
        text = "x" + "".join(
            chance.choices(["a", "Bb", " ", ". ", "\n", "\u5c71", "z" * 70], k=300)
        )
        size = chance.randint(1, 200)
        parts = [*split(text, lambda start, size=size: start + size)]
        covered = {at for part in parts for at in range(part.start, part.end)}
        assert all(at in covered or char.isspace() for at, char in enumerate(text))
        assert all(0 < part.end - part.start <= size + 1 for part in parts)


def test_records_in_overlapping_parts_count_once_and_a_field_takes_the_surest(monkeypatch):

    class Line(BaseModel):
        name: Verbatim
        count: int

    class Order(BaseModel):
        total: int
        lines: list[Line]

    text = "".join(f"item{n} costs {n % 3}\n" for n in range(1500))
    text = text.replace("item200 ", "7 item200 ")

    def reply(messages):
        found = re.findall(r"(item\d+) costs (\d)", text_in(messages))
        total = 7 if "item200 " in text_in(messages) else 0
        return {"total": total, "lines": [{"name": a, "count": int(b)} for a, b in found]}

    def confidence(logprobs, vocabulary, text, spans):
        return {"/total": 0.9 if '"total": 7' in text else 0.2}

    monkeypatch.setattr("typedraft._calls.confidence.field_confidence", confidence)
    order = ScriptedLLM([reply] * 99).extract(text, schema=Order, max_tokens=9999).value
    assert order.total == 7 and order.lines == [
        Line(name=f"item{n}", count=n % 3) for n in range(1500)
    ]


def test_a_part_that_fails_is_an_error():
    def reply(messages):
        return ModelError("broken") if "here" in text_in(messages) else {"city": None, "people": []}

    result = ScriptedLLM([reply] * 99).extract("So. " * 5000 + "here " + "So. " * 900, schema=Note)
    with pytest.raises(ModelError, match=r"In characters [\d,]+ to [\d,]+ of the text: broken"):
        assert result.value


def test_a_required_field_that_no_part_offers_is_asked_for():
    def reply(messages):
        is_first_again = len(llm.requests) > 1 and text_in(messages) == text_in(llm.requests[0])
        return {"owner": "Al" if is_first_again else None, "codes": ["So", "So", "So"]}

    llm = ScriptedLLM([reply] * 99)
    result = llm.extract("Al. " + "So. " * 6000, schema=Log)
    assert result.value.owner == "Al" and "/owner" in result.uncertain()


def test_a_list_that_loops_is_closed_and_the_next_field_is_still_read(scripted):
    class Two(BaseModel):
        people: list[Verbatim]
        city: Verbatim

    endless = says('{"people": [' + '"Ada", "Bob", ' * 999)

    def likes(text, vocabulary, prompt):
        written = prompt.rpartition(b"assistant\n")[2] + text
        script = says('{"people": ["Ada", "Bob"], "city": "Paris"}') if b"]" in written else endless
        return script(written, vocabulary, prompt)

    result = scripted(likes).extract("Ada and Bob in Paris", schema=Two, describe_schema=False)
    assert result.value == Two(people=["Ada", "Bob"], city="Paris")


def test_the_wording_of_examples_overrules_a_choice_among_many():
    topics = [f"topic{letter}" for letter in "abcdefghijklmn"]
    words = "apple brick cloud dance eagle flute grape house index jelly knife lemon mango night"
    examples = [
        (f"{w} {w}s {n}", t) for w, t in zip(words.split(), topics, strict=True) for n in range(3)
    ]
    llm = ScriptedLLM(["topica"] * 3)
    results = llm.extract(["lemon", "apple", "none"], schema=Literal[*topics], examples=examples)
    assert [result.value for result in results] == ["topicl", "topica", "topica"]
    assert [result.origins for result in results] == [{"": "wording"}, {}, {}]
    assert [bool(result.uncertain()) for result in results] == [True, False, True]


def test_wording_that_foretells_nothing_overrules_nothing():
    chance = random.Random(0)
    examples = [(f"note {chance.choice('abcdef') * 5}", chance.random() < 0.5) for _ in range(60)]
    for reply in (True, False):
        results = ScriptedLLM([reply] * 60).extract(
            [x for x, _ in examples], schema=bool, examples=examples
        )
        assert {result.value for result in results} == {reply}


def test_swapped_rows_still_have_their_values_in_their_texts():
    notes = {
        f"{p} left {c}": Note(city=c, people=[p]) for p, c in (("Al", "Rome"), ("Bo Li", "Ys"))
    }
    rows = [Labelled(text, note.model_dump_json()) for text, note in notes.items()]
    swaps = Swaps(SchemaDocument(json.dumps(Note.model_json_schema())), rows, random.Random(0))
    varied = {swaps.varied(rows[0]) for _ in range(200)}
    assert len(varied) == 4
    assert all(
        row.text == "{people[0]} left {city}".format(**json.loads(row.answer)) for row in varied
    )


def test_a_decimal_keeps_all_its_digits():
    digits = "12345678901234567.89"
    assert ScriptedLLM([f"[{digits}]"]).extract(digits, schema=list[Decimal]).value == [
        Decimal(digits)
    ]


class Line(BaseModel):
    day: str
    item: str
    price: float


COFFEE = {"day": "2031-01-02", "item": "Coffee", "price": 3.5}


@pytest.mark.parametrize(
    ("text", "schema", "reply", "kept"),
    [
        ("Of 2031-01-02\nCoffee 3.5\nCoffee 3.5", list[Line], [COFFEE] * 2, 2),
        ("Of 2031-01-02\nCoffee 3.5\nCoffee 3.5", list[Line], [COFFEE] * 5, 2),
        ("Coffee, on 2031-01-02: 3.50, 3.50 and 3,50", list[Line], [COFFEE] * 3, 3),
        ("1. Sure. 2. Never. 3. I do. 4. Yes: yes.", list[Literal["yes", "no"]], ["yes"] * 4, 4),
        ("Kaffee, Kaffee, Kaffee", list[str], ["coffee"] * 3, 3),
    ],
)
def test_a_repeat_is_kept_unless_the_text_shows_that_it_is_none(text, schema, reply, kept):
    assert len(ScriptedLLM([reply]).extract(text, schema=schema).value) == kept


def test_with_no_examples_a_choice_is_the_models_own(scripted):
    months = Literal[*calendar.month_name[1:]]
    text = "Dear member, remember that the rent is due on 2026-07-01"
    assert scripted(says('"July"')).extract(text, schema=months).value == "July"


@pytest.mark.parametrize("field", [str, list[str]])
def test_an_endless_value_is_cut_as_a_loop(scripted, tmp_path, field):
    path = tiny.save_model(tmp_path, max_position_embeddings=4096)
    llm = scripted(prefers({b"7": 30, b'"': 10, b'["': 10, b' "': 10, b' ["': 10}), path=path)
    schema = create_model("Endless", code=(field, ...))
    result = llm.extract("A text. " * 20, schema=schema, describe_schema=False)
    assert "repeated itself" in str(result.error) and result.usage.output_tokens < 1100


@pytest.mark.parametrize(("empty", "wanted"), [(0, ["unheard of thing"]), (30, [])])
def test_a_list_that_examples_always_fill_is_not_emptied(empty, wanted, monkeypatch):
    class Stock(BaseModel):
        codes: list[Verbatim]

    examples = [(f"lot {n} has code K{n}x in it", {"codes": [f"K{n}x"]}) for n in range(30)]
    examples += [(f"lot {n} has no such thing in it", {"codes": []}) for n in range(empty)]
    doubting = Selector({"tagged item": {"model": -2, "tagger": -9}})
    monkeypatch.setattr(fitting, "calibrated", lambda *_: doubting)
    llm = ScriptedLLM([{"codes": ["unheard of thing"]}])
    result = llm.extract("it is an unheard of thing", schema=Stock, examples=examples)
    assert result.value.codes == wanted and result.confidence["/codes"] < 0.9
