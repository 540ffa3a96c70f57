"""JSON Schema: masks are exact but for `checked_after`, and validation catches the rest."""

import functools
import http.server
import json
import random
import threading
from collections import Counter
from fractions import Fraction
from itertools import permutations, product

import jsonschema
import pytest

from typedraft import OutputValidationError, SchemaError, TruncatedError
from typedraft.grammars import compiler, pattern
from typedraft.grammars.compiler import Compiler
from typedraft.grammars.schema.format_checks import fits_format
from typedraft.grammars.schema.formats import FORMATS
from typedraft.grammars.schema.numbers import number_range
from typedraft.grammars.schema.shapes import Bound
from typedraft.grammars.specs import JsonSchema

from random_schemas import random_schema, random_value
from scripts import assert_idle

BACKENDS = ["llguidance", "xgrammar", "outlines"]


@pytest.fixture(scope="module")
def compile_schema(vocabulary):
    compilers = functools.cache(lambda backend: Compiler(vocabulary, backend))

    def compile_one(schema, backend="auto", layout="line"):
        return compilers(backend).compile(JsonSchema(json.dumps(schema)), layout)

    return compile_one


@pytest.fixture
def impatient(monkeypatch):
    """Ambiguous unions can make an automaton explode, and outlines then runs into the limit."""
    monkeypatch.setattr(compiler, "COMPILE_SECONDS", 3)


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def passes(compiled, text):
    try:
        compiled.parse(text)
    except OutputValidationError:
        return False
    return True


def key_orders(value):
    if isinstance(value, list):
        return [list(items) for items in product(*map(key_orders, value))]
    if isinstance(value, dict):
        choices = product(*map(key_orders, value.values()))
        return [dict(p) for c in choices for p in permutations(zip(value, c, strict=True))]
    return [value]


def excused(error, checked_after):
    """Whether a listed keyword lies on the way to the error, or inside the keyword that failed."""
    place = "/".join(["#", *map(str, error.absolute_schema_path)]) + "/"
    # A condition decides between `then` and `else`, and patterns decide what is additional.
    aliases = {place.split(f"/{k}/")[0] + "/if/" for k in ("then", "else") if f"/{k}/" in place}
    if "/additionalProperties/" in place:
        aliases.add(place.split("/additionalProperties/")[0] + "/patternProperties/")
    listed = [entry + "/" for entry in checked_after]
    return any(a.startswith(b) or b.startswith(a) for a in {place, *aliases} for b in listed)


@pytest.mark.parametrize(
    ("backend", "count"),
    [
        ("llguidance", 80),
        ("xgrammar", 80),
        pytest.param("llguidance", 400, marks=pytest.mark.slow),
        pytest.param("xgrammar", 400, marks=pytest.mark.slow),
        pytest.param("outlines", 40, marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("impatient")
def test_random_schemas_are_exact_but_for_what_they_list(compile_schema, backend, count):
    tally, timed_out = Counter(), 0
    for seed in range(count):
        chance = random.Random(seed)
        schema = random_schema(chance)
        oracle = jsonschema.Draft202012Validator(schema)
        values = [random_value(chance, 1 if backend == "outlines" else 2) for _ in range(60)]
        tally.update(map(oracle.is_valid, values))
        try:
            compiled = compile_schema(schema, backend)
            if compiled.widened:  # what `accepts` uses, which may be too large as well
                compiled.widened()
        except SchemaError as error:
            too_large = backend == "outlines" and "too long" in str(error)
            assert too_large or not any(map(oracle.is_valid, values)), schema
            timed_out += too_large
            continue
        for value in values:
            errors = list(oracle.iter_errors(value))
            assert passes(compiled, dumps(value)) == (not errors), (schema, value)
            if not errors:
                assert any(compiled.accepts(dumps(v)) for v in key_orders(value)), (schema, value)
            elif compiled.accepts(dumps(value)):
                assert any(excused(e, compiled.checked_after) for e in errors), (schema, value)
    assert min(tally[True], tally[False]) > 5 * count
    assert timed_out < count / 3


@pytest.mark.parametrize(
    ("backend", "count"), [("llguidance", 150), ("xgrammar", 150), ("outlines", 30)]
)
@pytest.mark.usefixtures("impatient")
@pytest.mark.slow
def test_random_logits_give_a_valid_value_or_a_typed_error(open_llm, backend, count):
    llm, values = open_llm(grammar_backend=backend, speculative_config={"adaptive": False}), 0
    for seed in range(count):
        chance = random.Random(seed)
        schema = random_schema(chance)
        options = {
            "layout": chance.choice(
                ["line", "indented", "free"][: 2 if backend == "outlines" else 3]
            ),
            "on_limit": chance.choice(["raise", "close"]),
            "temperature": 1,
        }
        try:
            value = llm.generate(
                "hi", schema=schema, describe_schema=False, seed=seed, max_tokens=40, **options
            )
        except (SchemaError, TruncatedError, OutputValidationError):
            continue
        jsonschema.validate(value, schema)
        values += 1
    assert values > count / 3
    assert_idle(llm)


@pytest.mark.parametrize("integer", [False, True])
def test_number_ranges(integer):
    chance = random.Random(0)
    texts = [
        f"{s}{w}{f}"
        for s in ("", "-")
        for w in (0, 1, 9, 10, 12, 19, 20, 99, 100, 101, 120, 1000)
        for f in ("", ".0", ".001", ".05", ".2", ".25", ".250", ".251", ".5", ".99")
    ]
    for _ in range(150):
        picks = sorted(Fraction(text) for text in chance.sample(texts, 2))
        low, high = (
            Bound(p, chance.random() < 0.5) if chance.random() < 0.8 else None for p in picks
        )
        matches = pattern.regex.compile(
            pattern.to_regex(number_range(low, high, integer=integer))
        ).fullmatch
        for text in (text for text in texts if Fraction(text) or text[0] != "-"):
            number = Fraction(text)
            above = not low or number > low.value or (number == low.value and not low.exclusive)
            below = not high or number < high.value or (number == high.value and not high.exclusive)
            wanted = above and below and not (integer and "." in text)
            assert bool(matches(text)) == wanted, (low, high, text)
        assert not any(map(matches, ["", "-", "01", "1.", ".5", "00"]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_layouts(compile_schema, backend):
    item = {"properties": {"b": {"enum": [1, [], {"c": 2}]}}, "additionalProperties": False}
    schema = {"type": "array", "items": {"type": "object", **item}}
    value = [{"b": 1}, {}, {"b": []}, {"b": {"c": 2}}]
    texts = [
        dumps(value),
        json.dumps(value, indent=2),
        json.dumps(value, separators=",:"),
        f"[{' ' * 99}{{}}]",
    ]
    for layout, wanted in (("line", [0, 1]), ("indented", [1]), ("free", [0, 1, 2])):
        compiled = compile_schema(schema, backend, layout)
        assert [index for index, text in enumerate(texts) if compiled.accepts(text)] == wanted


@pytest.mark.parametrize("backend", BACKENDS)
def test_escapes_in_strings(compile_schema, backend):
    compiled = compile_schema({"type": "string", "maxLength": 1}, backend)
    good = [r'"\t"', r'"\u00e9"', r'"\ud83e\udd89"', '"🦉"']
    bad = ['"\t"', r'"\t\t"', r'"\ud83e"', r'"\x"']
    assert [text for text in good + bad if compiled.accepts(text)] == good


def test_a_huge_limit_is_left_out_of_the_masks_and_still_checked(compile_schema):
    compiled = compile_schema({"type": "string", "maxLength": 100_000})
    assert compiled.checked_after == ("#/maxLength",)
    assert passes(compiled, dumps("a" * 100_000)) and not passes(compiled, dumps("a" * 100_001))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {
                "$schema": "http://json-schema.org/draft-04/schema#",
                "minimum": 1,
                "exclusiveMinimum": True,
            },
            2,
            1,
        ),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"items": [{"const": 1}], "additionalItems": False}, [1], [1, 1]),
        (
            {"dependencies": {"a": ["b"]}, "properties": {"a": {}, "b": {}}},
            {"a": 1, "b": 1},
            {"a": 1},
        ),
        ({"$defs": {"n": {"minimum": 0}}, "$ref": "#/$defs/n", "maximum": 9}, 9, 10),
        ({"$defs": {"n": {"$anchor": "n", "const": 1}}, "items": {"$ref": "#n"}}, [1], [2]),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1}, {"a": 1, "b": 1}),
        ({"oneOf": [{"type": "string"}, {"type": "integer"}]}, 1, None),
        ({"format": "shelf-mark", "maxLength": 1}, "a", "ab"),
        ({"format": "date"}, "2000-02-29", "1900-02-29"),
        ({"format": "ipv6"}, "::ffff:1.2.3.4", "1::2::3"),
        ({"format": "uri-reference"}, "a/b:c", "://"),
        ({"format": "duration"}, "P1Y2M3DT4H", "P1Y2D"),
        ({"type": "integer", "nullable": True, "enum": [1]}, None, 2),
        ({"$defs": {"n": {"const": 1}}, "$ref": "#/$defs/n", "nullable": True}, None, 2),
        ({"items": {"const": 2}, "minimum": 0, "exclusiveMinimum": True}, [2], [3]),
        (
            {
                "$schema": "http://json-schema.org/draft-04/schema#",
                "if": {"const": "a"},
                "then": False,
            },
            "b",
            "a",
        ),
        ({"prefixItems": [{"items": [{"const": 1}]}]}, [[1, 2]], [[2]]),
        ({"properties": {"a": {"required": True}}, "examples": 5}, {"a": 1}, {}),
        ({"enum": [1, [0]]}, [0], [False]),
        ({"format": "uri"}, "https://a.org/b?c=%20#d", "/relative"),
        ({"multipleOf": 0.01}, 19.99, 19.999),
        ({"multipleOf": 0.25}, -1.5, 1.2),
        ({"items": {"enum": [*range(40)]}, "uniqueItems": True}, [39, 3, 30], [39, 3, 39]),
    ],
)
def test_keywords_that_masks_enforce_exactly(compile_schema, schema, good, bad):
    compiled = compile_schema(schema)
    assert compiled.checked_after == ()
    assert compiled.accepts(dumps(good)) and passes(compiled, dumps(good))
    assert not compiled.accepts(dumps(bad)) and not passes(compiled, dumps(bad))


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("email", '"a b"@d-e.test', "a@" + "b" * 64 + ".org"),
        ("hostname", "xn--bcher-kva.example", "xn--a.example"),
        ("time", "00:59:60+01:00", "23:59:60+01:00"),
        ("date-time", "2016-12-31T23:59:60Z", "2016-12-31T22:59:60Z"),
    ],
)
def test_a_format_whose_mask_is_loose_says_so_and_is_checked(compile_schema, name, good, bad):
    compiled = compile_schema({"format": name})
    assert compiled.checked_after == ("#/format",) and compiled.accepts(dumps(bad))
    assert compiled.accepts(dumps(good)) and passes(compiled, dumps(good))
    assert not passes(compiled, dumps(bad))


@pytest.mark.parametrize("name", FORMATS)
def test_a_library_would_catch_a_wrong_mask(monkeypatch, name):
    monkeypatch.setitem(FORMATS, name, "[^]*")
    assert not fits_format(name, "~ {")


def test_no_invalid_string_passes_for_its_format(shared, compile_schema):
    for case in shared("schemas/formats.jsonl"):
        compiled = compile_schema(case["schema"])
        for text in map(dumps, case["invalid"]):
            assert not passes(compiled, text), text
            assert compiled.checked_after or not compiled.accepts(text), text


FIELDS = {"a": {"type": "integer"}}


@pytest.mark.parametrize(
    ("schema", "written"),
    [
        ({}, ""),
        ({"required": ["b"]}, "b"),
        ({"allOf": [{"properties": {"b": {}}}]}, "b"),
        ({"anyOf": [{"properties": {"b": {}}}, {"properties": {"c": {}}}]}, "bc"),
        ({"patternProperties": {"^[bc]$": {}}}, "bc"),
        ({"dependentRequired": {"a": ["b"]}}, "b"),
        ({"additionalProperties": True}, "bcd"),
        ({"additionalProperties": {"type": "integer"}}, "bcd"),
        ({"minProperties": 2}, "bcd"),
        ({"properties": {}}, "bcd"),
    ],
)
def test_the_model_writes_only_keys_that_are_named(compile_schema, schema, written):
    compiled = compile_schema({"type": "object", "properties": FIELDS, **schema})
    texts = [dumps(dict.fromkeys("abcd"[:count], 1)) for count in (2, 3, 4)]
    assert [*map(compiled.can_write, texts)] == [key in written for key in "bcd"]
    assert all(compiled.accepts(text) and passes(compiled, text) for text in texts)


@pytest.mark.parametrize("text", ['{"a": 1, "a": 2}', "1e999"])
def test_what_json_would_lose_in_silence_is_refused(compile_schema, text):
    assert not passes(compile_schema({}), text)


def nested(depth):
    return functools.reduce(lambda inner, _: {"items": inner}, range(depth), {})


def required(schema):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"]}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (required({"pattern": "[a-"}), "#/properties/x/pattern"),
        ({"not": {"$ref": "#/$defs/nothing"}}, r"#/not/\$ref"),
        ({"items": {"minimum": 5, "maximum": 3}}, "#/items: minimum"),
        (required({"type": "strng"}), "#/properties/x/type"),
        (required({"type": "integer", "minimum": 1.2, "maximum": 1.8}), "satisfies #/properties/x"),
        (required({"enum": []}), "satisfies #/properties/x"),
        (required({"$ref": "#"}), "No value satisfies"),
        ({"$ref": "#"}, "refers to itself"),
        (False, "No value"),
        (nested(200), "nested more than"),
        ({"description": "x" * 3_000_000}, "limit is 2,000,000"),
        ({"const": "\ud800"}, "surrogate"),
    ],
)
def test_a_faulty_schema_names_the_place(compile_schema, schema, message):
    with pytest.raises(SchemaError, match=message):
        compile_schema(schema)


def test_references_are_never_fetched(compile_schema, tmp_path):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)

    (tmp_path / "schema.json").write_text("{}")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for uri in (
            f"http://127.0.0.1:{server.server_port}/s",
            (tmp_path / "schema.json").as_uri(),
        ):
            with pytest.raises(SchemaError, match="never fetched"):
                compile_schema({"$ref": uri})
        server.shutdown()
    assert not requests


def test_combinations_do_not_explode(compile_schema):
    either = [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(40)]
    assert len(compile_schema({"type": "object", "allOf": either}).checked_after) == 34


def test_a_pattern_that_backtracks_cannot_hang_validation(compile_schema, monkeypatch):
    monkeypatch.setattr(pattern, "MATCH_SECONDS", 0.05)
    evil, text = "^(a|aa)+$", "a" * 200 + "!"
    for schema, value in (
        ({"pattern": evil}, text),
        ({"patternProperties": {evil: {}}}, {text: 1}),
    ):
        with pytest.raises(OutputValidationError, match="backtracks"):
            compile_schema(schema).parse(dumps(value))


@pytest.mark.parametrize("backend", ["llguidance", "xgrammar"])
@pytest.mark.parametrize("name", ["tricky", "test_suite"])
def test_no_invalid_instance_gets_through(shared, compile_schema, name, backend):
    cases, refused, reached = shared(f"schemas/{name}.jsonl"), 0, []
    for case in cases:
        try:
            compiled = compile_schema(case["schema"], backend)
        except SchemaError:
            refused += 1
            continue
        assert all(passes(compiled, dumps(value)) for value in case["valid"]), case["name"]
        reached += [compiled.accepts(dumps(value)) for value in case["valid"]]
        for text in map(dumps, case["invalid"]):
            assert not passes(compiled, text), case["name"]
            assert compiled.checked_after or not compiled.accepts(text), case["name"]
    assert refused < len(cases) / 20
    # The masks allow one order of keys and one spelling of a number, and the suite has others.
    assert sum(reached) >= len(reached) * (1 if name == "tricky" else 0.95)
