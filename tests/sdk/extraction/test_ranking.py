"""With no examples, `extract` keeps what the model got right, and lets it choose among the text's
own values where it was unsure, or where a validator refuses."""

import json
from datetime import date
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel, create_model, model_validator

from typedraft import OutputValidationError, Verbatim
from typedraft._extraction import validators
from typedraft.testing import ScriptedLLM

BILL = "Net 80.00\nTax 16.00\nTotal 96.00\nCash 100.00\nChange 4.00"


class Bill(BaseModel):
    net: Decimal
    tax: Decimal
    total: Decimal

    @model_validator(mode="after")
    def adds_up(self):
        assert self.net + self.tax == self.total, "net + tax must be the total"
        return self


def model(minded, first, **asked):
    """`first` has the odds of the whole answer, and `asked` those of each field asked for alone."""

    def replies(prompt):
        for name, odds in asked.items():
            if f"What is the {name}" in prompt:
                return {json.dumps({name: value}): chance for value, chance in odds.items()}
        return {json.dumps(value): chance for value, chance in first}

    return minded(replies)


@pytest.mark.parametrize(
    ("sure", "asked", "wanted"),
    [
        (0.55, {96.0: 0.9, 100.0: 0.1}, 96),
        (0.55, {96.0: 0.52, 100.0: 0.48}, 100),  # no surer of the other than it was of its own
        (0.95, {96.0: 1}, 100),
        (0.55, {7.0: 1}, 100),  # it has something else in mind
    ],
)
def test_a_value_gives_way_only_to_the_models_own_clear_odds(minded, sure, asked, wanted):
    first = [({"total": 100.0}, sure), ({"total": 80.0}, 1 - sure)]
    text = BILL.replace(".00", ".0")
    result = model(minded, first, total=asked).extract(text, schema=create_model("B", total=float))
    assert result.value.total == wanted
    assert result.origins == ({"/total": "text"} if wanted == 96 else {})
    assert text[result.sources["/total"].start :].startswith(str(wanted))


def test_a_computed_value_that_stands_nowhere_stays_a_candidate(minded):
    first = [({"due": "2026-04-16"}, 0.6), ({"due": "1999-01-01"}, 0.4)]
    llm = model(minded, first, due={"2026-04-16": 0.7, "16 Mar 2026": 0.3})
    result = llm.extract("Sent 16 Mar 2026, due in a month.", schema=create_model("B", due=date))
    assert result.value.due == date(2026, 4, 16)


def test_a_verbatim_date_that_the_masks_cut_is_made_whole(minded):
    llm = model(minded, [({"day": "2018"}, 0.6), ({"day": "Paid"}, 0.4)], day={"2018-03-31": 1})
    result = llm.extract("Paid 31-03-2018", schema=create_model("B", day=Verbatim))
    assert result.value.day == "31-03-2018"


def test_a_currency_that_the_text_does_not_show_is_in_doubt(minded):
    schema = create_model("B", currency=Literal["USD", "EUR", "GBP"])
    first = [({"currency": "USD"}, 0.95), ({"currency": "EUR"}, 0.05)]
    llm = model(minded, first, currency={"EUR": 0.6, "USD": 0.4})
    assert llm.extract("It is 5 €.", schema=schema).value.currency == "EUR"
    assert llm.extract("It is $5.", schema=schema).value.currency == "USD"


def test_what_the_model_wrote_in_its_own_words_is_never_changed(minded):
    schema = create_model("B", summary=str | None, year=str)
    answer = {"summary": "It came out.", "year": "2024"}
    first = [(answer, 0.4), (answer | {"summary": None}, 0.3), (answer | {"summary": "x"}, 0.3)]
    llm = model(minded, first, summary={None: 1}, year={"12 March 2024": 1})
    assert llm.extract("Published on 12 March 2024.", schema=schema).value.model_dump() == answer


def test_a_record_that_the_text_counts_may_repeat():
    schema = list[create_model("Cup", name=Verbatim, price=float)]
    cups = [{"name": "Latte", "price": 3.5}] * 2
    kept = [
        len(ScriptedLLM([cups]).extract(x, schema=schema).value)
        for x in ("2 x Latte 3.50", "Latte 3.50")
    ]
    assert kept == [2, 1]


def test_a_validator_chooses_among_the_likeliest_and_the_value_keeps_its_own_odds(minded):
    first = [({"net": "80.00", "tax": "16.00", "total": "100.00"}, 1)]
    result = model(minded, first, total={100.00: 0.5, "96.00": 0.1}).extract(
        BILL.replace("80.00", "80,00"), schema=Bill
    )
    assert result.value.total == Decimal("96.00") and result.attempts == 1
    assert result.origins == {"/total": "validator"} and "/total" in result.uncertain()


def test_an_unlikely_sum_is_no_answer_and_the_last_answer_is_kept(minded, tmp_path):
    answer = {"net": "80.00", "tax": "16.00", "total": "100.00"}
    llm = model(minded, [(answer, 1)], total={"100.00": 1, "96.00": 1e-4})
    [(_, result)] = llm.extract_each({1: BILL + " 1,00"}, schema=Bill, checkpoint=tmp_path / "job")
    assert result.invalid == answer and result.sources["/tax"].start == BILL.index("16.00")
    with pytest.raises(OutputValidationError, match="must be the total"):
        assert result.value
    row = json.loads((tmp_path / "job").read_text().splitlines()[-1])
    assert row["invalid"] == answer and "value" not in row


def test_an_answer_that_passes_is_not_spoilt_by_a_second_thought(minded):
    answer = {"net": "80.00", "tax": "16.00", "total": "96.00"}
    llm = model(minded, [(answer, 0.6), (answer | {"total": "4.00"}, 0.4)], total={"100.00": 1})
    result = llm.extract(BILL + " 1,00", schema=Bill)
    assert (json.loads(result.text), result.attempts, result.origins) == (answer, 1, {})


def test_the_search_is_bounded(minded, monkeypatch):
    tries = []

    class Never(Bill):
        @model_validator(mode="before")
        @classmethod
        def refuse(cls, values):
            tries.append(values)
            raise ValueError("no")

    monkeypatch.setattr(validators, "MOST_TRIES", 9)
    even = dict.fromkeys(["80.00", "16.00", "96.00", "100.00", "4.00"], 0.2)
    first = [({"net": "80.00", "tax": "16.00", "total": "96.00"}, 1)]
    llm = model(minded, first, net=even, tax=even, total=even)
    assert llm.extract(BILL + " 1,00", schema=Never, retries=0).error and len(tries) == 10


def test_among_many_labels_the_models_bias_is_removed_and_their_names_count(minded):
    labels = ["card_arrival", "change_pin", *(f"other_{x}" for x in "abcdefghijklmnop")]

    def replies(prompt):
        """It has a favourite whatever it reads, and is only sure of a text about a parcel."""
        own = 1e-6 if "N/A" in prompt or "parcel" in prompt else 0.1
        return {'"card_arrival"': 1 - own, '"change_pin"': own}

    llm = minded(replies)
    results = llm.extract(
        ["How do I change my PIN?", "No pin in the parcel"], schema=Literal[*labels]
    )
    assert [result.value for result in results] == ["change_pin", "card_arrival"]


def test_the_model_settles_a_boolean_that_parts_disagree_on():
    schema = create_model("Ledger", all_paid=bool, any_disputed=bool)
    lines = [f"Invoice {n} for the month's cleaning has been paid in full." for n in range(500)]
    lines[170] = "Invoice 170 is unpaid, and the customer disputes it."

    def reply(messages):
        return {
            "all_paid": "unpaid" not in (part := messages[-1]["content"]),
            "any_disputed": "disputes" in part,
        }

    result = ScriptedLLM([reply] * 99).extract("\n".join(lines), schema=schema)
    assert result.value.model_dump() == {"all_paid": False, "any_disputed": True}
