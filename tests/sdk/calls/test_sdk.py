"""The public API, as its users meet it."""

import asyncio
import dataclasses
import datetime as dt
import enum
import json
import math
import subprocess
import sys
import threading
from decimal import Decimal
from typing import Annotated, Literal
from uuid import UUID

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator
from typing_extensions import TypedDict

import typedraft
from typedraft import (
    Choice,
    ConfigError,
    Grammar,
    OutputValidationError,
    Regex,
    SamplingParams,
    SchemaError,
    StructuralTags,
    Tag,
    Tagged,
    TruncatedError,
    _default,
)

from scripts import assert_idle, prefers, says
from tiny import TURN_END

ADA = '{"name": "Ada", "age": 36}'


class Person(BaseModel):
    name: str
    age: int


class Adult(Person):
    @field_validator("age")
    @classmethod
    def grown_up(cls, age):
        if age < 18:
            raise ValueError("too young")
        return age


@dataclasses.dataclass
class Point:
    x: int


class Box(TypedDict):
    x: int


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Priced(BaseModel):
    price: Decimal = Field(alias="unit-price")


class Link(BaseModel):
    next: "Link | None"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


def linked(depth):
    return Link(next=linked(depth - 1)) if depth else None


def echo(scripted, **options):
    """A model that repeats its last message."""
    last = lambda prompt: prompt.rpartition("user\n")[2].rpartition("\nassistant")[0]  # noqa: E731
    return scripted(says(last), **options)


def prompts_seen(llm):
    return [llm.script.vocabulary.decode(prompt).decode() for prompt in llm.script.prompts]


OFFSET = dt.timezone(dt.timedelta(hours=5, minutes=45))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (None, "plain", "plain"),
        (Person, ADA, Person(name="Ada", age=36)),
        (list[Person], f"[{ADA}]", [Person(name="Ada", age=36)]),
        (Point, '{"x": 1}', Point(1)),
        (Box, '{"x": 1}', {"x": 1}),
        (Colour, '"green"', Colour.GREEN),
        (Literal["a", 2], "2", 2),
        (int | None, "null", None),
        (float, "-1.5e-3", -0.0015),
        (tuple[int, str], '[1, "\\u00e9\\ud83e\\udd89"]', (1, "é🦉")),
        (set[Colour], '["green", "red"]', {Colour.RED, Colour.GREEN}),
        (dict[int, bool], '{"3": true}', {3: True}),
        (dt.date, '"2028-02-29"', dt.date(2028, 2, 29)),
        (dt.time, '"07:30:00"', dt.time(7, 30)),
        (dt.timedelta, '"P1DT2H"', dt.timedelta(days=1, hours=2)),
        (dt.datetime, '"2027-03-04T05:06:07"', dt.datetime(2027, 3, 4, 5, 6, 7)),
        (dt.datetime, '"2027-03-04T05:06:07+05:45"', dt.datetime(2027, 3, 4, 5, 6, 7, 0, OFFSET)),
        (UUID, f'"{UUID(int=7)}"', UUID(int=7)),
        (Decimal, "19.9", Decimal("19.9")),
        (Decimal, "12345678901234567890.123", Decimal("12345678901234567890.123")),
        (Priced, '{"unit-price": "19.90"}', Priced(**{"unit-price": Decimal("19.90")})),
        (Link, '{"next": ' * 7 + "null" + "}" * 7, linked(7)),
        (Annotated[Cat | Dog, Field(discriminator="kind")], '{"kind": "dog"}', Dog()),
        ({"type": "array"}, '[1, {"a": []}]', [1, {"a": []}]),
        ('{"type": "object"}', '{"a": 1}', {"a": 1}),
        (dict, '{"a": 1}', {"a": 1}),
        (Regex(r"\d{4}"), "1969", "1969"),
        (Choice(["a", "a b"]), "a b", "a b"),
        (Grammar('root ::= "(" root ")" | "x"'), "((x))", "((x))"),
        (Grammar('start: "(" start ")" | /[x-z]/'), "((y))", "((y))"),
        (
            StructuralTags([Tag("<p>", Point, "</p>"), Tag("<s>", {"type": "string"}, "</s>")]),
            'a < b <<p>{"x": 1}</p><s>"</s>"</s> c',
            ["a < b <", Tagged("<p>", Point(1)), Tagged("<s>", "</s>"), " c"],
        ),
    ],
)
def test_values_come_back_typed(scripted, schema, text, value):
    result = echo(scripted).complete(text, schema=schema, describe_schema=False, retries=0)
    text = f'"{value}"' if schema is Decimal else text
    assert (result.text, result.value, type(result.value)) == (text, value, type(value))


def test_each_schema_keeps_its_own_order(llm):
    for keys in (["working", "answer"], ["answer", "working"]):
        schema = {"properties": {k: {"const": 1} for k in keys}, "required": sorted(keys)}
        closed = {**schema, "type": "object", "additionalProperties": False}
        assert list(llm.generate("hi", schema=closed)) == keys


def test_extra_keys_only_where_the_model_allows_them(llm):
    class Open(Person):
        model_config = ConfigDict(extra="allow")

    extra = '{"name": "Ada", "age": 36, "x": 1}'
    assert [llm.compile(schema).accepts(extra) for schema in (Person, Open)] == [False, True]
    assert not llm.compile(Point).accepts('{"x": 1, "y": 1}')
    assert not llm.compile(Box).accepts('{"x": 1, "y": 1}')
    assert not llm.compile(Decimal).accepts('"ten"')


def test_a_set_of_choices_cannot_repeat(scripted):
    llm = scripted(prefers({b"red": 9, b'",': 5, b",": 5, b'["': 5, b"[": 5}))
    result = llm.complete("hi", schema=set[Colour])
    assert (result.error, result.text, result.attempts) == (None, '["red", "green"]', 1)


def test_the_prompt_holds_instructions_schema_and_examples(scripted):
    llm = scripted(says('{\n  "unit-price": 1\n}'))
    messages = [{"role": "system", "content": "Own."}, {"role": "user", "content": "Text."}]
    examples = [("One.", Priced(**{"unit-price": 2})), ("Two.", {"unit-price": 3})]
    llm.generate(messages, schema=Priced, system="Rules.", examples=examples, layout="indented")
    llm.generate(messages, schema=Priced, describe_schema=False, layout="indented")
    described, untouched = prompts_seen(llm)
    system, _, turns = described.partition("\nuser\n")
    assert system.startswith("system\nRules.\n\nOwn.\n\n") and "unit-price" in system
    assert turns == (
        'One.\nassistant\n{\n  "unit-price": "2"\n}\nuser\n'
        'Two.\nassistant\n{\n  "unit-price": 3\n}\nuser\nText.\nassistant\n'
    )
    assert untouched == "system\nOwn.\nuser\nText.\nassistant\n"


def test_how_schemas_are_described(scripted):
    class Book(BaseModel):
        title: str = Field(description="As printed.")
        shelf: Literal["a", "b"]
        cover: Colour | None

    llm = scripted(says("7"))
    llm.complete("hi", schema=Book, max_tokens=30)
    assert llm.generate("hi", schema=int, examples=[("x", 3)]) == 7
    record, number = prompts_seen(llm)
    assert json.loads(record.split("\n")[2])["properties"] == {
        "title": {"description": "As printed.", "type": "string"},
        "shelf": {"enum": ["a", "b"], "type": "string"},
        "cover": {"type": ["null", "string"]},
    }
    assert "green" not in record
    assert number.endswith("assistant\nAnswer: 3\nuser\nhi\nassistant\nAnswer: ")


def test_examples_are_put_in_order_and_checked(scripted):
    llm = scripted(says(f"[{ADA}]"))
    llm.generate("hi", schema=list[Person], examples=[("x", [{"age": 3, "name": "Bo"}])])
    assert '[{"name": "Bo", "age": 3}]' in prompts_seen(llm)[0]
    with pytest.raises(ConfigError, match=r"Example 1 .*age"):
        llm.generate("hi", schema=Person, examples=[("x", {"name": "Bo"})])


def test_a_failed_validator_is_retried_with_its_message(scripted):
    child = '{"name": "Ada", "age": 3}'
    llm = scripted(says(lambda prompt: ADA if "/age: Value error, too young" in prompt else child))
    result = llm.complete("hi", schema=Adult)
    assert (result.value.age, result.attempts) == (36, 2)
    with pytest.raises(OutputValidationError, match="too young") as raised:
        llm.generate("hi", schema=Adult, retries=0)
    assert raised.value.text == child
    pieces = []
    with pytest.raises(OutputValidationError):
        pieces.extend(llm.stream("hi", schema=Adult))
    assert pieces[-1].result.attempts == 1
    assert scripted(says(child)).complete("hi", schema=Adult).attempts == 3


def test_a_crashing_validator_fails_only_its_item(scripted):
    schema = Annotated[int, AfterValidator(lambda number: 6 // number)]
    good, bad = echo(scripted).complete(["2", "0"], schema=schema)
    assert (good.value, bad.attempts, type(bad.error.__cause__)) == (3, 1, ZeroDivisionError)


def test_a_batch_keeps_its_order_and_its_good_results(scripted, capsys, monkeypatch):
    llm = echo(scripted, max_num_seqs=2)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert llm.generate([str(n) * (9 - n) for n in range(1, 9)], schema=int)[::7] == [11111111, 8]
    assert "8/8" in capsys.readouterr().err
    with pytest.raises(TruncatedError, match=r"1 of 3 .* index 1") as raised:
        llm.generate(["1", "2" * 9, [{"role": "user", "content": "3"}]], schema=int, max_tokens=4)
    assert [r.error is None and r.value for r in raised.value.results] == [1, False, 3]
    assert llm.generate([]) == []
    assert_idle(llm)


def test_samples(llm):
    params = SamplingParams(n=3, temperature=1, seed=5, max_tokens=8)
    texts = [sample.text for sample in llm.complete("hi", params).samples]
    assert len(set(texts)) == 3
    assert [[s.text for s in r.samples] for r in llm.complete(["hi"] * 2, params)] == [texts] * 2
    assert llm.generate("hi", params, n=1) == texts[0]
    assert len({llm.generate("hi", temperature=1, min_tokens=8, max_tokens=8) for _ in "abc"}) > 1


def test_a_stream_gives_the_growing_value(scripted):
    llm = scripted(says(ADA, bytewise=True), speculative_config={"method": "none"})

    async def collect():
        return [piece async for piece in llm.astream("hi", schema=Person)]

    for pieces in (list(llm.stream("hi", schema=Person)), asyncio.run(collect())):
        assert "".join(piece.delta for piece in pieces) == pieces[-1].text == ADA
        assert {"name": "Ad"} in [piece.data for piece in pieces]
        assert [piece.result for piece in pieces[:-1]] == [None] * (len(pieces) - 1)
        assert pieces[-1].result.value.model_dump() == pieces[-1].data


@pytest.mark.parametrize(
    ("schema", "cut_at", "closed"),
    [
        (Person, '{"name": "Ad', '{"name": "Ad", "age": 0}'),
        (list[list[int]], "[[1, 2", "[[1, 2]]"),
        (list[str], '["a\\', '["a\\""]'),
        (Regex("a+b{2}"), "aaa", "aaabb"),
    ],
)
def test_on_limit_close(scripted, schema, cut_at, closed):
    llm = scripted(says(cut_at + "aaaa", bytewise=True))
    tokens = llm.complete("hi", schema=schema, max_tokens=30).token_ids
    decode = llm.script.vocabulary.decode
    limit = next(n for n in range(30) if decode(tokens[:n]) == cut_at.encode())
    result = llm.complete("hi", schema=schema, max_tokens=limit, on_limit="close")
    assert (result.text, result.finish_reason, result.error) == (closed, "closed", None)
    assert 0 in result.confidence.values()


def test_no_valid_ending_is_still_an_error(scripted):
    never = Annotated[str, AfterValidator(lambda text: int(text))]
    with pytest.raises(TruncatedError, match="No valid ending"):
        scripted(says('"abcdefgh')).generate("hi", schema=never, max_tokens=4, on_limit="close")


def test_confidence_by_field(scripted):
    text = '{"a/b": [7, 9], "c": {"d": 5}}'

    def likes(so_far, *rest):
        doubt = {b"8": 40} if text[len(so_far) :][:1] in ("9", "5") else {}
        return says(text, bytewise=True)(so_far, *rest) | doubt

    llm = scripted(lambda so_far, *rest: likes(so_far.replace(b"8", b"9", 1), *rest))
    result = llm.complete("hi", schema={"type": "object"})
    assert result.value == {"a/b": [7, 8], "c": {"d": 5}}
    wanted = {"/a~1b": 0.5, "/a~1b/0": 1, "/a~1b/1": 0.5, "/c": 0.5, "/c/d": 0.5}
    assert result.confidence == pytest.approx(wanted, abs=1e-6)
    assert result.uncertain(0.6).keys() == wanted.keys() - {"/a~1b/0"}


def test_asking_for_logprobs_changes_no_token(llm):
    options = {"schema": Person, "temperature": 0.8, "seed": 2, "max_tokens": 30}
    result = llm.complete("hi", logprobs=3, **options)
    assert result.token_ids == llm.complete("hi", **options).token_ids
    assert [entry.token_id for entry in result.logprobs] == result.token_ids
    assert result.logprobs[0].logprob == 0  # forced


def test_a_choice_has_the_probability_of_each_option(scripted):
    table = {
        b"": {b"1": 0.6, b"2": 0.4},
        b"1": {b"0": 0.25, TURN_END: 0.75},
        b"2": {b"5": 0.1, b"7": 0.9},
    }

    def likes(text, _, prompt):  # an option that was not chosen is scored as part of a prompt
        chances = table.get((prompt + text).rpartition(b" ")[2].rpartition(b"\n")[2], {})
        return {token: 50 + math.log(chance) for token, chance in chances.items()}

    llm = scripted(likes)
    wanted = {1: 0.45, 27: 0.36, 10: 0.15, 25: 0.04}
    result = llm.complete("hi", schema=Literal[1, 10, 25, 27])
    assert result.value == 1 and result.probabilities == pytest.approx(wanted, abs=1e-5)
    streamed = list(llm.stream("hi", schema=Choice(map(str, wanted))))[-1]
    assert streamed.text == "1" and list(streamed.result.probabilities) == list(map(str, wanted))


@pytest.mark.parametrize("backend", ["llguidance", "xgrammar", "outlines"])
def test_reasoning_comes_first_within_its_budget(scripted, backend):
    llm = scripted(says(f"<think>\nHm, 6 < 7.</think>\n{ADA}"), grammar_backend=backend)
    result = llm.complete("hi", schema=Person, reasoning_tokens=50)
    assert (result.reasoning, result.value.age) == ("Hm, 6 < 7.", 36)
    assert result.confidence.keys() == {"/name", "/age"}
    rambler = scripted(prefers({b"z": 9, b"true": 5, b"t": 5}), grammar_backend=backend)
    result = rambler.complete("hi", schema=bool, reasoning_tokens=4)
    assert (result.text, result.value) == ("<think>\nzzzz\n</think>\ntrue", True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_schema_file_in_any_encoding(llm, tmp_path, encoding):
    path = tmp_path / "schema.json"
    text = json.dumps({"const": "größer"}, ensure_ascii=False, indent=2)
    path.write_text(text, encoding, newline="\r\n")
    assert llm.generate("hi", schema=path) == llm.generate("hi", schema=str(path)) == "größer"


def test_a_compiled_constraint_is_reusable(llm, open_llm):
    constraint = llm.compile(Annotated[int, Field(ge=3, le=5)])
    assert (constraint.backend, constraint.checked_after) == ("llguidance", [])
    assert open_llm(grammar_backend="xgrammar").generate("hi", schema=constraint) in (3, 4, 5)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((), {"temprature": 1}, ConfigError, "Did you mean 'temperature'"),
        ((Person,), {}, ConfigError, "schema="),
        ((), {"n": 2}, ConfigError, "samples"),
        ((), {"logit_bias": {10**6: 1}}, ConfigError, "ids end at"),
        ((), {"raw": True, "system": "x"}, ConfigError, "raw"),
        ((), {"schema": int, "layout": "tight"}, ConfigError, "layout"),
        ((), {"schema": ["a", "b"]}, SchemaError, "Choice"),
        ((), {"schema": Person(name="", age=1)}, SchemaError, "neither"),
        ((), {"schema": 5}, SchemaError, "neither"),
        ((), {"schema": threading.Thread}, SchemaError, "neither"),
        ((), {"schema": "missing.json"}, SchemaError, "missing.json"),
        ((), {"schema": '{"type": '}, SchemaError, "not valid JSON"),
        ((), {"schema": {"enum": {1, 2}}}, SchemaError, "not plain JSON"),
    ],
)
def test_bad_calls_fail_before_any_token(llm, arguments, options, error, message):
    steps = llm.stats().steps
    with pytest.raises(error, match=message):
        llm.generate("hi", *arguments, **options)
    assert llm.stats().steps == steps


def test_generate_uses_the_model_in_the_environment(model, monkeypatch):
    monkeypatch.setenv("TYPEDRAFT_MODEL", str(model))
    monkeypatch.setattr(_default, "_loaded", {})
    assert [type(typedraft.generate("hi", schema=Colour)) for _ in range(2)] == [Colour] * 2
    [loaded] = _default._loaded.values()
    assert loaded.stats().cached_tokens > 0


def test_importing_loads_nothing_heavy():
    script = (
        "import sys, typedraft; assert not {'numpy', 'pydantic'} & set(sys.modules);"
        "from typedraft import *\n"
        "assert not {'torch', 'transformers', 'xgrammar'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
