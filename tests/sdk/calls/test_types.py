"""A schema means what its makers say: pydantic is the oracle for Python types."""

import datetime
import enum
import json
import math
import re
from decimal import Decimal
from typing import Annotated

import pydantic
import pytest
from pydantic import (
    UUID4,
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    HttpUrl,
    IPvAnyAddress,
    IPvAnyNetwork,
    Tag,
    TypeAdapter,
    ValidationError,
    computed_field,
)
from typing_extensions import TypedDict

from typedraft import Agent, SchemaError, Tool, ToolCall, TruncatedError
from typedraft.testing import ScriptedLLM

from scripts import says


class Size(enum.IntEnum):
    SMALL = 1
    LARGE = 2


class Nested(BaseModel):
    city: str = Field(validation_alias=AliasPath("address", "city"))
    floor: int = Field(0, validation_alias=AliasPath("address", "door", 1))


class ByName(BaseModel):
    model_config = ConfigDict(validate_by_alias=False, validate_by_name=True)
    city: str = Field(alias="town")


class Odd(BaseModel):
    limit: float = Field(
        math.inf, json_schema_extra={"required": True, "examples": "5", "format": 1}
    )


class Cat(BaseModel):
    legs: int


class Ant(BaseModel):
    legs: int
    wings: int = 0


def matching(pattern):
    return Annotated[str, Field(pattern=pattern)]


ANIMAL = Annotated[
    Annotated[Cat, Tag("cat")] | Annotated[Ant, Tag("ant")],
    Discriminator(lambda value: "ant" if value["legs"] > 4 else "cat"),
]
VERSION_4, VERSION_1 = (f"12345678-1234-{version}234-8234-123456789012" for version in "41")


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (matching(r"^[\w ]+$"), "Jürgen Müller", "a-b"),
        (matching(r"^[[:alpha:]]\d$"), "a٣", "é3"),
        (matching(re.compile("^ab$", re.IGNORECASE)), "aB", "ac"),
        (matching(re.compile(r"^\w . $", re.ASCII | re.VERBOSE | re.DOTALL)), "a\n", "é\n"),
        (dict[matching(r"^\w+$"), int], {"ü": 1}, {"-": 1}),
        (dict[Size, int], {"2": 5}, {"3": 5}),
        (dict[float, int], {"2.5": 5}, {"x": 5}),
        (Nested, {"address": {"city": "Ghent", "door": [None, 3]}}, {"city": "Ghent"}),
        (ByName, {"city": "Ghent"}, {"town": "Ghent"}),
        (Odd, {"limit": 2}, {"limit": "x"}),
        (ANIMAL, {"legs": 4}, {"legs": 2.5}),
        (Annotated[int, BeforeValidator(int), Field(ge=1, le=5)], 5, 10),
        (Annotated[int | float, Field(gt=0)], 0.5, 0),
        (UUID4, VERSION_4, VERSION_1),
        (IPvAnyAddress, "::1", "nowhere"),
        (datetime.timedelta, "-P1DT0.5S", "PT"),
    ],
)
def test_masks_agree_with_pydantic(kind, good, bad):
    good, bad = (json.dumps(value, ensure_ascii=False) for value in (good, bad))
    oracle, llm = TypeAdapter(kind), ScriptedLLM([good])
    with pytest.raises(ValidationError):
        oracle.validate_json(bad)
    assert llm.compile(kind).accepts(good) and not llm.compile(kind).accepts(bad)
    assert llm.generate("x", schema=kind) == oracle.validate_json(good)


@pytest.mark.parametrize(
    ("kind", "listed"),
    [
        (Annotated[datetime.date, Field(gt=datetime.date(2000, 1, 1))], "#/gt"),
        (IPvAnyNetwork, "#/format"),
        (HttpUrl, "#/maxLength"),
    ],
)
def test_a_rule_that_no_mask_enforces_is_listed(kind, listed):
    assert listed in ScriptedLLM([]).compile(kind).checked_after


class Bill(BaseModel):
    total: Decimal = Field(ge=0)
    payer: str = Field(serialization_alias="who", validation_alias=AliasChoices("by", "payer"))
    place: Nested

    @computed_field
    def tax(self) -> int:
        return 1


def test_a_models_own_instance_is_a_valid_example():
    written = (
        '{"total": 19.99, "by": "Ada", "place": {"address": {"city": "Oslo", "door": [null, 2]}}}'
    )
    llm = ScriptedLLM([written])
    llm.generate("x", schema=Bill, examples=[("y", Bill.model_validate_json(written))])
    assert llm.requests[0][2] == {"role": "assistant", "content": written}


class Booking(BaseModel):
    """Book a table."""

    seats: int = Field(ge=1, alias="people")


class Order(TypedDict):
    people: int


@pytest.mark.parametrize(("kind", "result"), [(Booking, '{"people": 2}'), (Order, '{"people": 2}')])
def test_a_class_as_a_tool_keeps_its_types(kind, result):
    assert Tool(kind).schema["properties"]["people"]["type"] == "integer"
    llm = ScriptedLLM([ToolCall(kind.__name__, {"people": 2}), "Done."])
    assert Agent(llm, [kind]).run("x").calls[0].result == result


INNER = {"type": "integer"}


@pytest.mark.parametrize(
    "wrapper",
    [
        {"name": "n", "strict": True, "schema": INNER},
        {"type": "json_schema", "json_schema": {"name": "n", "schema": INNER}},
        {"type": "function", "function": {"name": "n", "description": "d", "parameters": INNER}},
        {"name": "n", "input_schema": INNER},
    ],
)
def test_a_wrapper_is_unwrapped(wrapper):
    constraint = ScriptedLLM([]).compile(wrapper)
    assert constraint.accepts("5") and not constraint.accepts("{}")


@pytest.mark.parametrize(
    "fields",
    [
        {"age": INNER},
        {"title": "string", "age": "int"},
        {"age": INNER, "items": {"type": "array"}},
        {"name": INNER, "schema": INNER},
    ],
)
def test_a_bare_map_of_fields_is_refused_by_name(fields):
    with pytest.raises(SchemaError, match=r"'(age|name)' is no keyword"):
        ScriptedLLM([]).compile(fields)
    with pytest.raises(SchemaError, match="is no keyword"):
        Tool.from_schema("f", "", fields)


def test_a_failed_result_is_not_sure_of_everything():
    result = ScriptedLLM(["[1, 2]"]).complete("x", schema=list[int], max_tokens=2)
    with pytest.raises(TruncatedError):
        result.uncertain(0.9)


class Meal(BaseModel):
    dish: str
    ingredients: list[str]
    side: Cat | None


@pytest.mark.parametrize("backend", ["llguidance", "xgrammar", "outlines"])
def test_a_model_that_breaks_the_line_gets_the_value_that_it_meant(scripted, backend):
    meant = '{"dish": "pesto", "ingredients": [\n  "basil",\n  "oil"\n], "side": {\n\t"legs": 4\n}}'
    llm = scripted(says(meant), grammar_backend=backend)
    result = llm.complete("x", schema=Meal, max_tokens=200)
    assert result.text == meant and result.usage.forced_tokens > 10


class Refund(BaseModel):
    """Pays it back."""

    order: int


class Cancel(BaseModel):
    order: int = Field(description="Its number.")


class Even(BaseModel):
    order: Annotated[int, BeforeValidator(lambda n: n if n % 2 == 0 else None)]


@pytest.mark.parametrize("schema", [Refund | Cancel, list[Refund | Cancel | None]])
def test_a_union_whose_members_look_alike_is_refused(schema):
    with pytest.raises(SchemaError, match=r"Cancel could never come back.*Literal"):
        ScriptedLLM([]).compile(schema)


def test_validators_may_tell_the_members_of_a_union_apart():
    llm = ScriptedLLM([{"order": 2}, {"order": 1}])
    assert llm.generate(["", ""], schema=Even | Cancel) == [Even(order=2), Cancel(order=1)]


def test_a_type_adapter_is_a_schema_with_its_config(tmp_path):
    adapter = TypeAdapter(list[str], config=ConfigDict(str_to_upper=True))
    assert ScriptedLLM([["a"]]).generate("", schema=adapter) == ["A"]
    job = ScriptedLLM([["a"]]).map({1: ""}, schema=adapter, checkpoint=tmp_path / "job")
    assert [result.value for _, result in job] == [["A"]]


def test_a_url_begins_with_one_of_its_schemes(llm):
    constraint = llm.compile(pydantic.HttpUrl)
    assert constraint.accepts('"https://example.org"')
    assert not constraint.accepts('"www.example.org:80"')


def test_the_model_is_told_the_names_of_an_enums_numbers():
    colour = enum.Enum("Colour", ["RED", "GREEN"])
    for kind in (colour, colour | None):
        llm = ScriptedLLM([{"paint": 2}])
        schema = pydantic.create_model(
            "Car", paint=(kind, pydantic.Field(description="Of the car"))
        )
        assert llm.generate("?", schema=schema).paint is colour.GREEN
        assert "red = 1, green = 2" in llm.requests[0][0]["content"]


@pytest.mark.parametrize(("limit", "is_cut"), [(12, True), (13, False)])
def test_a_string_that_the_masks_cut_is_asked_for_again_or_is_an_error(minded, limit, is_cut):
    schema = pydantic.create_model("Note", summary=(str, pydantic.Field(max_length=limit)))
    long, short = '{"summary": "It came late."}', '{"summary": "Late."}'
    llm = minded(lambda prompt: {short if "shorter" in prompt else long: 1, long[:25] + '"}': 0.01})
    assert llm.generate("?", schema=schema).summary == ("Late." if is_cut else "It came late.")
    assert ("12 characters" in str(llm.complete("?", schema=schema, retries=0).error)) == is_cut
    closed = llm.complete("?", schema=schema, on_limit="close")
    assert closed.finish_reason == ("closed" if is_cut else "stop")
