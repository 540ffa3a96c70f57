"""The second opinion on verbatim values, from where they stand in the examples."""

import json
import random
from typing import Annotated

import numpy as np
import pytest
from pydantic import BaseModel, Field, field_validator

from typedraft import ModelError, Verbatim
from typedraft._extraction.adapter_card import AdapterCard
from typedraft._extraction.fitted import questions
from typedraft._extraction.fitted.span_features import Stretches
from typedraft._extraction.fitted.tagger import _Candidates
from typedraft._extraction.labelled import Labelled
from typedraft.grammars.verbatim import Passage
from typedraft.testing import ScriptedLLM

from taggers import fit_taggers


class Parcel(BaseModel):
    weight: Verbatim
    locker: Verbatim | None


class Crew(BaseModel):
    pilots: list[Verbatim]


def parcels(count=30):
    chance = random.Random(0)
    for number in range(count):
        weight, price = (f"{chance.randint(1, 99)}.{chance.randint(1, 9)}" for _ in range(2))
        locker = f"L-{chance.randint(100, 999)}" if number % 2 else None
        lines = [f"Postage {price}", f"Net weight {weight} kg", "Handle with care"]
        lines += [f"Locker {locker}"] if locker else []
        yield "\n".join(chance.sample(lines, len(lines))), {"weight": weight, "locker": locker}


def crews(count=60):
    chance = random.Random(0)
    for _ in range(count):
        a, b, c = ("".join(chance.sample("abcdeilmnorstu", 5)).title() for _ in range(3))
        yield f"Captain {a} and Captain {b} flew to {c} today.", {"pilots": [a, b]}


TEXT = "Locker L-207\nPostage 8.4\nNet weight 31.5 kg"


@pytest.mark.parametrize(
    "written",
    [
        {"weight": "8.4", "locker": None},
        {"weight": "31.5 kg", "locker": "Locker L-207"},
    ],
)
def test_a_wrong_number_a_wrong_edge_and_a_wrong_null_are_corrected_and_say_so(written):
    result = ScriptedLLM([written]).extract(TEXT, schema=Parcel, examples=[*parcels()])
    assert result.value == Parcel(weight="31.5", locker="L-207")
    assert [TEXT[at.start : at.end] for at in result.sources.values()] == ["31.5", "L-207"]
    assert result.origins.keys() == {"/weight", "/locker"}


def test_a_right_answer_stays_and_a_value_that_is_not_there_goes():
    llm = ScriptedLLM([{"weight": "31.5", "locker": "care"}])
    result = llm.extract(
        "Net weight 31.5 kg\nHandle with care", schema=Parcel, examples=[*parcels()]
    )
    assert result.value == Parcel(weight="31.5", locker=None)
    assert result.origins == {"/locker": "null"}


def test_a_value_with_more_words_than_any_example_is_not_cut_down():
    class Bill(BaseModel):
        payee: Verbatim

    def bill(payee):
        return f"Invoice\nPay to: {payee}\nThank you", {"payee": payee}

    names = ["Acme", "Bolt Ltd", "Cole & Sons", "Dyer", "Eden Foods", "Fox Hill Farm"]
    text, value = bill("J. R. O'Neill-Ward & Co")
    result = ScriptedLLM([value]).extract(text, schema=Bill, examples=[*map(bill, names * 10)])
    assert result.value.model_dump() == value


def test_a_tagger_takes_no_value_out_of_another_fields():
    class Visit(BaseModel):
        guests: Verbatim | None
        time: Verbatim | None

    examples = [(f"Table for {n}", {"guests": str(n), "time": None}) for n in range(1, 40)]
    examples += [(f"Come at {n} pm", {"guests": None, "time": f"{n} pm"}) for n in range(1, 12)]
    llm = ScriptedLLM([{"guests": None, "time": "8 pm"}] * 2)
    for text, guests in [("Table for 8 pm", None), ("Table for 8\nCome at 8 pm", "8")]:
        value = llm.extract(text, schema=Visit, examples=examples).value
        assert value == Visit(guests=guests, time="8 pm")


def test_with_few_examples_or_if_the_taggers_value_breaks_a_rule_the_model_decides():
    class Short(Parcel):
        weight: Annotated[Verbatim, Field(max_length=4)]

    for schema, count, text in [(Parcel, 3, TEXT), (Short, 30, TEXT.replace("31.5", "131.5"))]:
        llm = ScriptedLLM([{"weight": "8.4", "locker": None}])
        assert llm.extract(text, schema=schema, examples=[*parcels(count)]).value.weight == "8.4"


def test_a_value_that_a_validator_refuses_is_not_put_in_again():
    class Picky(Parcel):
        @field_validator("weight")
        @classmethod
        def not_that(cls, weight):
            assert weight != "31.55"
            return weight

    llm = ScriptedLLM([{"weight": "8.4", "locker": None}] * 2)
    result = llm.extract(TEXT.replace("31.5", "31.55"), schema=Picky, examples=[*parcels()])
    assert (result.value.weight, result.attempts) == ("8.4", 1)


def test_a_list_gains_what_was_missed_and_loses_what_overlaps_a_better_item():
    text, llm = (
        "Captain Amira and Captain Jonas flew to Tunis today.",
        ScriptedLLM([{"pilots": ["Captain Jonas", "Jonas"]}]),
    )
    result = llm.extract(text, schema=Crew, examples=[*crews()])
    assert result.value.pilots == ["Amira", "Jonas"]
    assert result.origins == {"/pilots": "selector", "/pilots/0": "tagger"}


@pytest.mark.parametrize(
    ("written", "compared"),
    [
        (["Jonas"], '["Amira"]}'),
        (["Amira"], '["Amira", "Jonas"]}'),
        ([], '["Jonas"]}'),
    ],
)
def test_a_missed_item_is_scored_where_it_would_stand(monkeypatch, written, compared):
    scored = []

    def log_chances(engine, request, continuations):
        scored.append(bytes(request.prompt.tokens + continuations[1]).decode())
        yield from ()
        return [0.0, other]

    monkeypatch.setattr(questions, "log_chances", log_chances)
    text, sureness = "Captain Amira and Captain Jonas flew to Tunis today.", []
    for other in (-9.0, -1.0):  # noqa: B007
        result = ScriptedLLM([{"pilots": written}]).extract(text, schema=Crew, examples=[*crews()])
        sureness.append(min(result.confidence[at] for at in result.origins if at != "/pilots"))
    assert any(each.endswith(compared) for each in scored) and sureness[0] < sureness[1]


class Shift(BaseModel):
    name: Verbatim
    hours: int
    note: Verbatim | None


class Rota(BaseModel):
    shifts: list[Shift]


def rota(*shifts):
    lines = ["WEEK 12", *(f"{name} worked {hours} h" for name, hours in shifts), "SUM 99 h"]
    return "\n".join(lines), {"shifts": [{"name": n, "hours": h, "note": None} for n, h in shifts]}


def rotas():
    chance = random.Random(0)
    for _ in range(40):
        names = ["".join(chance.sample("abcdeilmnorstu", 5)).title() for _ in range(3)]
        yield rota(*zip(names, chance.sample(range(20, 60), 3), strict=True))


@pytest.mark.parametrize("kept", [[0], [1], [0, 2], [0, 1, 2]])
def test_a_list_gains_the_records_that_were_missed_in_the_texts_order(kept):
    text, value = rota(("Amira", 31), ("Jonas", 28), ("Petra", 44))
    llm = ScriptedLLM([{"shifts": [value["shifts"][n] for n in kept]}])
    result = llm.extract(text, schema=Rota, examples=[*rotas()])
    assert result.value.model_dump() == value
    assert [n for n in range(3) if f"/shifts/{n}" not in result.origins] == kept
    assert [text[x.start : x.end] for x in result.sources.values()][-2:] == ["Petra", "44"]


def test_a_missed_record_takes_no_value_from_anothers_line():
    text, value = rota(("Amira", 31), ("Jonas", "some"))
    llm = ScriptedLLM([{"shifts": value["shifts"][:1]}])
    assert len(llm.extract(text, schema=Rota, examples=[*rotas()]).value.shifts) == 1


def test_a_record_that_loses_all_that_set_it_apart_goes():
    class Flight(BaseModel):
        city: Verbatim
        pilots: list[Verbatim]

    examples = [(t, [{"city": t.split()[-2], **value}]) for t, value in crews()]
    right = {"city": "Tunis", "pilots": ["Amira", "Jonas"]}
    llm = ScriptedLLM([[right, {"city": "Tunis", "pilots": ["Captain Amira"]}]])
    text = "Captain Amira and Captain Jonas flew to Tunis today."
    assert llm.extract(text, schema=list[Flight], examples=examples).value == [Flight(**right)]


def test_an_example_that_is_like_the_text_is_shown_last():
    like = ("Zoological shipment, crate 7\nNet weight 5.5 kg", {"weight": "5.5", "locker": None})
    examples = [*parcels(400), like]
    llm = ScriptedLLM([{"weight": "2.5", "locker": None}] * 2)
    for text in ("Zoological shipment, crate 9\n2.5", "Quite another thing: 2.5"):
        llm.extract(text, schema=Parcel, examples=examples)
    near, far = llm.requests
    assert near[-3]["content"] == like[0] and near[:-3] == far[:-1]


def test_a_part_of_a_long_text_is_not_made_to_have_a_required_value():
    def reply(messages):
        return {"weight": "31.5" if "31.5" in messages[-1]["content"] else None, "locker": None}

    text = "Postage 8.4\n" * 2000 + "Net weight 31.5 kg"
    result = ScriptedLLM([reply] * 20).extract(text, schema=Parcel, examples=[*parcels()])
    assert result.value.weight == "31.5" and result.confidence["/weight"] > 0.8


@pytest.mark.parametrize("text", ["", "x", "(", "a (b c) d)\r\n\n e", "東京 \ud800 é 👩‍👧 3.5"])
def test_every_stretch_is_a_verbatim_value_with_its_brackets_whole(text):
    stretches = Stretches(text)
    values = [text[start:end] for start, end in zip(stretches.starts, stretches.ends, strict=True)]
    assert all(Passage(text).has(x) and x.count("(") == x.count(")") for x in values)
    assert len(stretches.features.whole) == len(values) and bool(values) == (text not in "(")


def test_the_gradient_is_that_of_the_scores():
    texts, chance = [Stretches(text) for text, _ in parcels(3)], np.random.default_rng(0)
    known = np.unique(np.concatenate([x for text in texts for x in text.features], axis=None))[::2]
    candidates, weights = _Candidates(texts, known), chance.normal(0, 0.1, len(known))
    errors = chance.normal(size=len(candidates.starts))
    scores = np.log(candidates.odds(weights, 0))
    assert candidates.gradient(errors) @ weights == pytest.approx(errors @ scores)


def test_stored_taggers_read_back_whole_and_their_features_never_change():
    rows = tuple(Labelled(text, json.dumps(value)) for text, value in parcels())
    taggers = fit_taggers(json.dumps(Parcel.model_json_schema()), rows)
    stored = AdapterCard(None, {}, 9, taggers).dumps()
    for pointer in ("/weight", "/locker"):
        read = AdapterCard.loads(stored).taggers[pointer]
        assert read.chances(Stretches(TEXT)) == taggers[pointer].chances(Stretches(TEXT))
    features = Stretches(f"{TEXT}\n(Zoë)\n\nend").features
    assert [int(each.sum(dtype=np.uint32)) for each in features] == [
        2579196777,
        2718553083,
        2114524723,
        4251261073,
    ]
    with pytest.raises(ModelError, match="damaged"):
        AdapterCard.loads(stored.replace('"weights": "', '"weights": "AAAAAAAA'))
