"""Large constraints work, and those past a limit get an error that names it."""

import asyncio
import json
import time

import psutil
import pytest

from typedraft import Choice, Grammar, OutputValidationError, Regex, SchemaError
from typedraft.decoding.vocabulary import byte_vocabulary
from typedraft.grammars import budget
from typedraft.grammars.backends import isolation
from typedraft.grammars.cache import Cache
from typedraft.grammars.compiler import Compiler
from typedraft.grammars.schema import document
from typedraft.testing import ScriptedLLM

from serving import eventually


def chain(first, rule, last, count):
    return Grammar("\n".join([first, *(rule.format(n, n + 1) for n in range(count)), last]))


def doubling(keyword, leaf, count=40):
    twice = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(count)}
    return {"$defs": {**twice, f"d{count}": leaf}, "$ref": "#/$defs/d0"}


def nested_lists(inner, depth):
    for _ in range(depth):
        inner = {"type": "array", "minItems": 1000, "items": inner}
    return inner


FORM = {"type": "object", "properties": {f"f{n}": {"type": "integer"} for n in range(2000)}}
WORDS = [f"word {n}" for n in range(10_000)]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (FORM, {"f7": 1, "f1999": 2}, {"f7": "x"}),
        ({**FORM, "required": [*FORM["properties"]]}, dict.fromkeys(FORM["properties"], 1), {}),
        ({"prefixItems": [{"const": n} for n in range(4000)]}, [*range(300)], [0, 2]),
        ({"enum": WORDS}, "word 9999", "word 10000"),
        ({"$schema": "draft-04", "enum": [*range(10_000), None]}, 9999, 10_000),
        ({"oneOf": [{"const": word} for word in WORDS]}, "word 17", "word"),
    ],
    ids=["optional", "required", "tuple", "enum", "mixed enum", "titled enum"],
)
@pytest.mark.slow
def test_large_schemas_work(schema, good, bad):
    llm = ScriptedLLM([good])
    constraint = llm.compile(schema)
    assert constraint.accepts(json.dumps(good)) and not constraint.accepts(json.dumps(bad))
    assert not constraint.checked_after and llm.generate("x", schema=constraint) == good


@pytest.mark.parametrize("schema", [{"enum": WORDS}, Choice(WORDS)])
def test_ten_thousand_options_are_not_all_put_in_the_prompt(llm, schema):
    assert llm.generate("hi", schema=schema) in WORDS


def test_120_tools_together():
    fields = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(12)}}
    tools = [{"function": {"name": f"tool_{n}", "parameters": fields}} for n in range(120)]
    call = '<tool_call>\n{"name": "tool_119", "arguments": {"p11": "x"}}\n</tool_call>'
    assert ScriptedLLM([call]).complete("x", tools=tools).tool_calls[0].name == "tool_119"


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (Grammar('root ::= "ha" root'), "no finite sentence"),
        (
            Grammar('start: W (more | "x" start)\n?more: [W] start // never ends\nW: /[a|]/'),
            "no finite",
        ),
        (Grammar('root ::= "a"{10000000}'), "limit of 100,000"),
        (Grammar('root ::= "x" | (("a"{1000}){1000})'), "more than 250,000 characters"),
        (chain("root ::= r0", "r{0} ::= r{1} r{1}", 'r30 ::= "a"', 30), "more than 250,000"),
        (chain("start: T0", 'T{0}: "a" T{1}', 'T8000: "a"', 8000), "too long a chain"),
        (Grammar("root ::= " + "(" * 5000), "100 groups"),
        (nested_lists({"const": 1}, 3), "more than 250,000"),
        (Regex("((a{1000}){1000}){1000}"), "limit of 500,000"),
        (Regex("(?=" + "(" * 40 + "a" + ")+" * 40 + ")"), "limit of 500,000"),
        ({"pattern": "a{" + "9" * 5000 + "}"}, "limit of 100,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_past_a_limit_comes_an_error_that_names_it(schema, message):
    with pytest.raises(SchemaError, match=message):
        ScriptedLLM([]).compile(schema)


@pytest.mark.slow
def test_a_library_that_runs_away_does_so_in_another_process(monkeypatch):
    monkeypatch.setattr(isolation, "MEMORY_BYTES", 32 << 20)
    with pytest.raises(SchemaError, match="more than 32 MB"):
        Compiler(byte_vocabulary(), "outlines").compile(Regex("[ab]*a[ab]{30}"))


def test_validation_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(document, "VALIDATION_SECONDS", 0.2)
    with pytest.raises(OutputValidationError, match=r"in 0\.2 seconds"):
        ScriptedLLM(['"x"']).generate("x", schema=doubling("allOf", {"type": "string"}), retries=0)


def test_a_compile_stops_when_its_caller_has_gone():
    compiler = Compiler(byte_vocabulary(), "outlines")

    async def leave():
        work = asyncio.ensure_future(budget.in_thread(compiler.compile, Regex("[ab]*a[ab]{30}")))
        await asyncio.to_thread(eventually, psutil.Process().children)
        work.cancel()
        await asyncio.to_thread(eventually, lambda: not psutil.Process().children(), 3)

    asyncio.run(leave())


def test_one_who_shared_abandoned_work_does_it_again():
    cache, began = Cache(4), []

    def slow():
        began.append(True)
        while len(began) == 1:
            budget.check()
            time.sleep(0.01)
        return "made"

    async def share():
        first = asyncio.ensure_future(budget.in_thread(cache.get, "key", slow))
        await asyncio.to_thread(eventually, lambda: began)
        second = asyncio.ensure_future(budget.in_thread(cache.get, "key", slow))
        await asyncio.sleep(0.05)
        first.cancel()
        return await second

    assert asyncio.run(share()) == "made"


def test_the_cache_holds_few_large_entries():
    cache, made = Cache(100, max_chars=250), []
    for key in "abca":
        cache.get(key * 100, lambda: made.append(None))
    assert len(made) == 4
