"""What a newcomer tries first: other libraries' spellings, typed streams, and speculation."""

from dataclasses import dataclass
from datetime import date
from typing import Literal

import pytest
from pydantic import BaseModel, Field, field_validator

from typedraft import ConfigError, Regex, SpeculativeConfig
from typedraft.testing import ScriptedLLM


@dataclass
class Line:
    item: str
    count: int


class Card(BaseModel):
    kind: Literal["card"]
    last: str


class Cash(BaseModel):
    kind: Literal["cash"]
    last: date


class Order(BaseModel):
    name: str = Field(alias="Name", min_length=3)
    lines: list[Line]
    paid: Card | Cash
    note: str = "none"

    @field_validator("name")
    @classmethod
    def capitals(cls, name):
        return name.upper()


def test_a_stream_of_a_model_gives_objects():
    lines, paid = [{"item": "tea", "count": 12}], {"kind": "cash", "last": "2026-03-16"}
    llm = ScriptedLLM([{"Name": "Ada", "lines": lines, "paid": paid, "note": "x"}])
    *pieces, last = llm.stream("Order?", schema=Order)
    values = [piece.value for piece in pieces]
    assert all(type(value) is Order for value in values)
    assert [*dict.fromkeys(value.name for value in values)] == [None, "A", "Ad", "Ada"]
    assert {line.count for value in values for line in value.lines or ()} == {None, 12}
    assert values[-1].lines == [Line("tea", 12)] and values[0].note is None
    assert values[-1].paid == Cash(kind="cash", last=date(2026, 3, 16))
    assert pieces[-1].data["Name"] == "Ada" and last.value.name == "ADA"


def test_pairs_are_messages():
    llm = ScriptedLLM(["Hello."])
    assert llm.generate([("system", "Be brief."), ("human", "Hi")]) == "Hello."
    assert [(x["role"], x["content"]) for x in llm.requests[0]] == [
        ("system", "Be brief."),
        ("user", "Hi"),
    ]


@pytest.mark.parametrize("name", ["response_model", "output_type"])
def test_another_librarys_name_for_the_schema_gets_a_hint(name):
    with pytest.raises(ConfigError, match="schema="):
        ScriptedLLM([]).generate("Hi", **{name: int})


def test_the_class_takes_what_the_dict_takes():
    assert SpeculativeConfig(draft_tensor_parallel_size=1) == SpeculativeConfig()
    with pytest.raises(ConfigError, match="Did you mean 'method'"):
        SpeculativeConfig(metod="ngram")


def test_no_bar_is_drawn_into_a_file(capfd):
    assert ScriptedLLM([1, 2]).generate(["One?", "Two?"], schema=int) == [1, 2]
    assert capfd.readouterr().err == ""


def test_a_request_turns_speculation_off(open_llm):
    llm = open_llm(speculative_config={"adaptive": False})
    on, _, off = (
        llm.complete("hi", schema=Regex("[ab]{60}"), speculate=x) for x in (True, True, False)
    )
    assert on.token_ids == off.token_ids and off.usage.drafted_tokens == 0
    stats = llm.stats()
    assert stats.drafted_tokens and f"{stats.output_tokens / stats.steps:.2f} tokens a" in str(
        stats
    )
    for name, counts in stats.acceptance_by_proposer.items():
        assert f"{name}: {counts.drafted} guesses" in str(stats)


def test_stats_name_a_drafter_that_does_not_pay(open_llm):
    class Slow:
        def propose(self, prompt, output):
            return [sum(range(300_000)) % 2]

    llm = open_llm(speculative_config={"method": "none", "proposer": Slow()})
    llm.generate("hi", max_tokens=80, ignore_eos=True)
    assert "because it does not pay" in str(llm.stats())
