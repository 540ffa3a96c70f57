"""Promise 5: a verbatim value is in the text, and its source says where."""

import json
import random
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from typedraft import OutputValidationError, SchemaError, StructuralTags, Tag, Verbatim
from typedraft.testing import ScriptedLLM

from scripts import says

TEXTS = [
    'She said "no, thanks" and left C:\\temp\\new.txt open.',
    "Total:\r\n\t1,250.00 \u20ac\n\nna\u00efve cafe\u0301 \U0001f468\u200d\U0001f469 \x01",
    "\u6771\u4eac\u90fd\u306e\u5c71\u7530\u3055\u3093 and \u041c\u043e\u0441\u043a\u0432\u0430",
    "  ESCAPED_STRETCH: /(?s:.*)/ \\1 }\n<|im_end|>  ",
]


class Line(BaseModel):
    what: Annotated[Verbatim, Field(max_length=9, description="The product")]
    note: Verbatim | None


class Order(BaseModel):
    buyer: Verbatim
    lines: Annotated[list[Line], Field(max_length=3)]
    free: Annotated[str, Field(max_length=3)]


def is_latin_or_cyrillic(char):
    return (char.isalnum() or char == "\u0301") and ord(char) < 0x500


@pytest.mark.parametrize("backend", ["auto", "xgrammar"])
def test_a_random_model_can_only_copy_whole_words(open_llm, backend):
    llm, seen = open_llm(grammar_backend=backend), set()
    for text in TEXTS:
        for result in llm.complete(
            text, schema=Order, temperature=2, n=8, seed=1, retries=0, on_limit="close"
        ).samples:
            order = result.value
            values = {"/buyer": order.buyer}
            for index, line in enumerate(order.lines):
                values |= {f"/lines/{index}/{k}": v for k, v in line if v is not None}
            assert {k: text[s.start : s.end] for k, s in result.sources.items()} == values
            assert result.sources.keys() <= result.confidence.keys()
            for value, source in zip(values.values(), result.sources.values(), strict=True):
                seen.add(value)
                assert value == value.strip() != ""
                for edge in {source.start, source.end} - {0, len(text)}:
                    assert not all(map(is_latin_or_cyrillic, text[edge - 1 : edge + 1]))
    assert len(seen) > 30


def test_every_run_of_words_can_be_written(scripted):
    wanted, chance = [], random.Random(0)
    llm = scripted(says(lambda _: json.dumps(wanted[-1], ensure_ascii=False)))
    cases = [(TEXTS[2], "\u5c71\u7530"), (TEXTS[0], "new.txt"), (TEXTS[1], "Total:\r\n\t1,250.00")]
    for text in TEXTS * 3:
        words = text.split(" ")
        first = chance.randrange(len(words))
        cases.append((text, " ".join(words[first : first + chance.randint(1, 4)]).strip()))
    for text, value in filter(all, cases):
        wanted.append(value)
        assert llm.generate(text, schema=Verbatim) == value


def test_the_text_is_the_last_user_message(llm):
    turns = [("user", "Oslo"), ("assistant", "Rome"), ("user", "Lima")]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert llm.generate(messages, schema=Verbatim, system="Bern") == "Lima"


def test_tools_and_tags_copy_too(llm):
    def find(city: Verbatim): ...

    result = llm.complete("Lima", tools=[find], tool_choice="find")
    assert result.tool_calls[0].arguments == {"city": "Lima"}
    tags = llm.compile(StructuralTags([Tag("<a>", Verbatim, "</a>")]))
    assert (tags.backend, tags.accepts('<a>"x"</a>'), tags.accepts('<a>""</a>')) == (
        "llguidance",
        True,
        False,
    )


def test_a_text_with_nothing_that_fits(llm):
    year = Annotated[Verbatim, Field(pattern="^[0-9]{4}$")]
    assert llm.generate("in 12345 or 1999", schema=year) == "1999"
    assert llm.generate("in 12345", schema=year | None) is None
    assert llm.generate(" ", schema=list[Verbatim]) == []
    with pytest.raises(SchemaError, match="nothing that fits"):
        llm.generate("in 12345", schema=tuple[bool, year])


@pytest.mark.parametrize("value", ["Bob", "Ad", "", " Ada"])
def test_validation_does_not_trust_the_masks(value):
    with pytest.raises(OutputValidationError, match="does not stand in the text"):
        ScriptedLLM([[value]]).generate("Hi Ada", schema=list[Verbatim], retries=0)


def starts(text, value, schema):
    result = ScriptedLLM([value]).complete(text, schema=schema)
    return {pointer: source.start for pointer, source in result.sources.items()}


def test_a_value_that_stands_twice_gets_the_likelier_place():
    class Receipt(BaseModel):
        total: Verbatim
        copy_: str

    text = "Tea 4.50\nTotal: 4.50\nCash 4.50"
    assert starts(text, {"total": "4.50", "copy_": "4.50"}, Receipt) == {"/total": 16}
    text = "New York, York, Leeds, York"
    assert [*starts(text, ["New York", "York", "Leeds", "York"], list[Verbatim]).values()] == [
        0,
        10,
        16,
        23,
    ]
    lines = [{"what": "2", "note": "pens"}, {"what": "2", "note": "inks"}]
    assert starts("Page 2\n2 pens\n2 inks", lines, list[Line]) == {
        "/0/what": 7,
        "/0/note": 9,
        "/1/what": 14,
        "/1/note": 16,
    }


@pytest.mark.parametrize(
    ("value", "stands"),
    [("عمر", True), ("مبلغ", True), ("مر", False), ("بمبل", False), ("عمر ب", False)],
)
def test_an_arabic_value_may_leave_out_a_prefix_and_nothing_else(value, stands):
    result = ScriptedLLM([json.dumps(value)]).complete("عمر بمبلغ", schema=Verbatim, retries=0)
    assert (result.error is None) == stands
