"""Adapters whose answer is a copy of the text, with the values marked."""

import json
import math
import random
from dataclasses import replace
from itertools import pairwise
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, create_model

from typedraft import LLM, ModelError, Result, Source, Verbatim, learn
from typedraft._calls.confidence import field_confidence
from typedraft._extraction.adapter_card import AdapterCard
from typedraft._extraction.forms import DisplayedText, MarksFormat
from typedraft._extraction.labelled import Labelled
from typedraft._learning.learn import _suits_marks
from typedraft.decoding.sampler import TokenLogprob
from typedraft.decoding.vocabulary import Vocabulary, byte_vocabulary
from typedraft.grammars.compiler import Compiler
from typedraft.grammars.marks import Mark, mark_spans, read_marks, write_marks
from typedraft.grammars.specs import MarkedText
from typedraft.grammars.verbatim import Passage
from typedraft.testing import ScriptedLLM

from taggers import fit_taggers


class Trip(BaseModel):
    city: Verbatim | None
    people: list[Verbatim]


SCHEMA = Trip.model_json_schema()
PIECES = [
    "Ada",
    "Zoë",
    "12",
    " ",
    " ",
    "\n",
    "\r\n",
    "\r",
    "\t",
    "東京",
    "👩‍👩‍👧",
    *'{|}"\\/.,\x04\x7f',
]


def taught(llm, stored=None):
    stored = stored or AdapterCard(None, SCHEMA, 100, form="marks").dumps()
    llm._engine = replace(llm._engine, info=llm._engine.info._replace(adapter_prompting=stored))
    return llm


@pytest.mark.parametrize(
    ("output", "is_allowed"),
    [
        ("Ada Lee, 7pm", True),
        ("{ Ada Lee | who }, { 7pm | when }", True),
        ("{ Ada | who } { Lee | who }{ , | who } 7pm", True),
        ("Ada Lee", False),
        ("Ada Lee, 8pm", False),
        ("{ Ada Lee, 7pm", False),
        ("Ada | who } Lee, 7pm", False),
        ("{ Ada { Lee | who }, 7pm | who }", False),
        ("Ada Lee, { 7 | when }pm", False),
        ("Ada{  Lee | who }, 7pm", False),
        ("{ Ada | where } Lee, 7pm", False),
    ],
)
def test_the_masks_allow_the_text_with_whole_marks_and_nothing_else(output, is_allowed):
    compiler = Compiler(byte_vocabulary())
    source = compiler.compile(MarkedText(("who", "when"))).source
    matcher = compiler.load(compiler.for_passage(source, Passage("Ada Lee, 7pm")))()
    assert (all(map(matcher.consume, output.encode())) and matcher.is_accepting()) == is_allowed


def test_marks_read_back_as_they_were_written():
    marks = [Mark(0, 3, "a b"), Mark(3, 4, "x"), Mark(5, 12, "y")]
    written = write_marks("Ada, New\nBay.", marks)
    assert written == "{ Ada | a b }{ , | x } { New\nBay | y }." and read_marks(written) == marks


def test_a_value_stands_where_it_was_marked():
    text = "  Paris {and} Bo\r\nLi | fly to Paris\r\n"
    llm = taught(ScriptedLLM(["Paris (and) { Bo\nLi | people } / fly to { Paris | city }"]))
    result = llm.extract(text, schema=Trip)
    assert llm.requests == [[{"role": "user", "content": "Paris (and) Bo\nLi / fly to Paris"}]]
    assert result.value == Trip(city="Paris", people=["Bo\r\nLi"])
    assert result.sources == {"/city": Source(30, 35), "/people/0": Source(14, 20)}
    assert json.loads(result.text) == result.value.model_dump()


def test_a_tagger_leaves_marked_items_in_their_places_and_order():
    rows = [(f"Greet {x} now", {"city": None, "people": [x]}) for x in ("Al", "Bo", "Cy", "Di")]
    taggers = fit_taggers(json.dumps(SCHEMA), tuple(Labelled(t, json.dumps(v)) for t, v in rows))
    llm = ScriptedLLM(["Al! Greet { Bo | people } now. Greet { Al | people } now"])
    llm = taught(llm, AdapterCard(None, SCHEMA, 100, taggers, "marks").dumps())
    result = llm.extract("Al! Greet Bo now. Greet Al now", schema=Trip)
    assert "/people" in taggers and result.value.people == ["Bo", "Al"]
    assert [source.start for source in result.sources.values()] == [10, 24]


def test_a_single_field_takes_its_surest_mark_and_a_list_is_as_sure_as_the_whole():
    text, vocabulary = "Oslo or Rome, Bo", byte_vocabulary()
    output = "{ Oslo | city } or { Rome | city }, { Bo | people }"
    chances = {0: 0.5, output.index("or"): 0.9, output.index("Rome"): 0.8}
    logprobs = [TokenLogprob(b, math.log(chances.get(n, 1))) for n, b in enumerate(output.encode())]
    confidence = field_confidence(logprobs, vocabulary, output, mark_spans(output))
    result = Result(_value=read_marks(output), confidence=confidence)
    record = MarksFormat.of(SCHEMA, vocabulary).read(None, result, text)
    assert record.value == {"city": "Rome", "people": ["Bo"]}
    assert {
        pointer: node.confidence for pointer, node in record.walk() if pointer
    } == pytest.approx({"/city": 0.8 * (1 - 0.5 / 2), "/people": 0.5 * 0.9 * 0.8, "/people/0": 1})


def test_whatever_a_model_marks_in_any_text_is_a_stretch_of_it(open_llm):
    chance, llm = random.Random(0), taught(open_llm())
    texts = ["".join(["Al ", *chance.choices(PIECES, k=size)]) for size in (*range(30), 400)]
    results = llm.extract(texts, schema=Trip, temperature=2, seed=0, progress=False)
    for text, result in zip(texts, results, strict=True):
        values = {f"/people/{n}": name for n, name in enumerate(result.value.people)}
        values |= {"/city": result.value.city} if result.value.city else {}
        assert {p: text[at.start : at.end] for p, at in result.sources.items()} == values
    assert sum(len(result.sources) for result in results) > 10
    for result in results[:-1]:  # those of one part
        assert all(a.end <= b.start for a, b in pairwise(sorted(result.sources.values())))


def test_a_character_that_the_tokenizer_lacks_does_not_stop_the_copy():
    pieces = [bytes([byte]) * (byte != 4) for byte in range(256)]
    vocabulary = Vocabulary(pieces, [], [4], lambda text: [*text.encode().replace(b"\4", b"")])
    assert DisplayedText("a\4b", vocabulary).text == "a?b"


def test_examples_are_marked_too():
    llm = taught(ScriptedLLM(["Hello"]))
    examples = [(" Rome: Bo, Al", Trip(city="Rome", people=["Al", "Bo"]))]
    assert llm.extract("Hello", schema=Trip, examples=examples).value == Trip(city=None, people=[])
    assert llm.requests[0][1]["content"] == "{ Rome | city }: { Bo | people }, { Al | people }"


@pytest.mark.parametrize(
    "city", [Verbatim, str | None, Annotated[Verbatim, Field(max_length=4)] | None]
)
def test_a_field_that_marks_cannot_promise_is_asked_for_in_json(city):
    schema = create_model("Trip", city=(city, ...), people=(list[Verbatim], ...))
    llm = taught(ScriptedLLM([{"city": "Rome", "people": []}]))
    assert llm.extract("To Rome", schema=schema).value.city == "Rome"
    assert '"people"' in llm.requests[0][0]["content"]


def test_marks_are_not_learnt_where_values_overlap_or_texts_are_long():
    def suits(text, city):
        return _suits_marks(
            SCHEMA, [Labelled(text, json.dumps({"city": city, "people": ["Paul"]}))]
        )

    assert suits("Paul is in St Paul", "St Paul")
    assert not suits("In St Paul", "St Paul")
    assert not suits("Paul is in Rome." + " So." * 300, "Rome")


def test_an_adapter_of_version_1_still_answers_in_json():
    stored = {"format": "typedraft-adapter", "version": 1, "system": "Say.", "schema": SCHEMA}
    stored |= {"text_chars": 100, "taggers": {}}
    llm = taught(ScriptedLLM([{"city": "Rome", "people": []}]), json.dumps(stored))
    assert llm.extract("To Rome", schema=Trip).value.city == "Rome"
    assert [message["content"] for message in llm.requests[0]] == ["Say.", "To Rome"]
    with pytest.raises(ModelError, match="later version"):
        AdapterCard.loads(json.dumps(stored | {"version": 4}))


def test_an_adapter_of_version_2_still_answers_with_marks():
    stored = {"format": "typedraft-adapter", "version": 2, "system": None, "schema": SCHEMA}
    stored |= {"text_chars": 100, "taggers": {}, "marks": True}
    llm = taught(ScriptedLLM(["To { Rome | city }"]), json.dumps(stored))
    assert llm.extract("To Rome", schema=Trip).value.city == "Rome"


@pytest.mark.slow
def test_learn_teaches_marks(model, tmp_path):
    cities, names = ("Rome", "Oslo", "Lima"), ("Ada", "Bo", "Cy")
    rows = [(f"{n} to {c}", Trip(city=c, people=[n])) for c in cities for n in names] * 4
    options = {"model": model, "epochs": 20, "learning_rate": 0.01, "progress": False}
    adapter = learn(rows, schema=Trip, out=tmp_path / "new", **options).adapter
    with LLM(model, adapter=adapter) as llm:
        result = llm.extract("Bo to Lima", schema=Trip)
        written = llm._engine.tokenizer.vocabulary.decode(result.token_ids)
    assert written == b"{ Bo | people } to { Lima | city }"
    assert result.value == Trip(city="Lima", people=["Bo"])
