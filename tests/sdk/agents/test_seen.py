"""`Seen` values, on the real masks under scripted logits."""

import json

import pytest
from pydantic import BaseModel

from typedraft import ConfigError, SchemaError, Seen, Tool
from typedraft.grammars.seen import SeenValues
from typedraft.grammars.specs import JsonSchema

from scripts import says
from serving import serving


class Line(BaseModel):
    sku: Seen[str]


class Order(BaseModel):
    number: Seen[int]
    lines: tuple[Line]


def refund(order_id: Seen[int]) -> str:
    return "Refunded."


def find(name: str) -> int:
    return 1


def after(result):
    call = {"id": "a", "type": "function", "function": {"name": "find", "arguments": "{}"}}
    return [
        {"role": "user", "content": "Refund it."},
        {"role": "assistant", "content": "Is it 999?", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": result},
    ]


def test_an_invented_value_is_impossible_at_any_depth(scripted):
    llm = scripted(says('{"number": 12345, "lines": [{"sku": "ZZ-9"}]}'))
    order = llm.generate("5108", schema=Order)
    assert (order.number, order.lines[0].sku) == (5108, "5108")
    meant = llm.generate("Order #12345, with (ZZ-9), or 5108.", schema=Order)
    assert (meant.number, meant.lines[0].sku) == (12345, "ZZ-9")


def test_only_the_user_and_results_count(scripted):
    llm = scripted(says('<tool_call>[{"name": "refund", "arguments": {"order_id": 999}}]'))
    options = {"tools": [refund, find], "tool_choice": "refund"}
    [call] = llm.complete(after('{"order_id": 77}'), **options).tool_calls
    assert call.arguments == {"order_id": 77}
    assert isinstance(llm.complete(after("Error: No order 999."), **options).error, SchemaError)


def test_a_tool_with_nothing_to_call_it_with_is_not_on_offer_but_stays_in_the_prompt(scripted):
    def clock() -> str:
        return "noon"

    llm, shown = scripted(says('<tool_call>[{"name": "refund"')), []
    options = {"tools": [refund, clock], "tool_choice": "required", "parallel_tool_calls": False}
    for text, name in (("Refund it.", "clock"), ("Refund 7.", "refund")):
        assert llm.complete(text, on_prompt=shown.append, **options).tool_calls[0].name == name
    assert shown[0].replace("Refund it.", "Refund 7.") == shown[1] and "seen" not in shown[0]


def test_only_whole_values_have_been_seen():
    seen = SeenValues.of(["Mail ann@x.org about 5108, 3.25 or 12,500.", '{"id": "a b", "n": [7]}'])
    assert {5108, 12500, 7} <= {*seen.integers} and not {510, 3, 25, 0} & {*seen.integers}
    assert {"ann@x.org", "a b"} <= {*seen.strings} and "ann@x" not in seen.strings


def test_parameters_of_a_given_schema_can_be_named():
    line = {
        "type": "object",
        "properties": {"sku": {"type": "string"}, "price": {"type": "number"}},
    }
    schema = {"type": "object", "properties": {"lines": {"type": "array", "items": line}}}
    marked = Tool.from_schema("order", "", schema, seen=["lines.sku"]).schema
    assert marked["properties"]["lines"]["items"]["properties"]["sku"]["x-seen"]
    for name in ("sku", "lines.price"):
        with pytest.raises(ConfigError, match=name):
            Tool.from_schema("order", "", schema, seen=[name])


def test_the_keyword_works_over_http(model):
    schema = {"type": "object", "properties": {"id": {"type": "integer", "x-seen": True}}}
    schema |= {"required": ["id"], "additionalProperties": False}
    asked = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    with serving(model) as server:
        body = {"messages": [{"role": "user", "content": "It is 90417."}], "response_format": asked}
        reply = server.http.post("/v1/chat/completions", json=body | {"model": "tiny"}).json()
    assert json.loads(reply["choices"][0]["message"]["content"]) == {"id": 90417}


def test_the_digits_of_a_returned_code_are_no_integer_that_was_seen():
    seen = SeenValues.of(["INV-7", '{"customer": "C-442", "link": "/orders/51", "order": "6"}'])
    assert seen.integers == (7, 51, 6) and "C-442" in seen.strings


def test_an_id_is_seen_where_no_blank_sets_it_off():
    seen = SeenValues.of(
        [
            "请查一下订单A1234的状态",
            "订单号\uff1aB-5521\uff0c到哪里了",
            "Bestellung Nr.4711?",
            "Or .5",
        ]
    )
    assert {"A1234", "B-5521", "4711"} <= {*seen.strings} and 4711 in seen.integers
    assert "A123" not in seen.strings and 5 not in seen.integers


def test_many_fields_share_one_list_of_values():
    fields = {f"f{n}": {"type": "string", "x-seen": True, "title": str(n)} for n in range(300)}
    narrowed = SeenValues.of(["the needle"]).narrowed(
        JsonSchema(json.dumps({"properties": fields}))
    )
    assert narrowed.text.count('"needle"') == 1
