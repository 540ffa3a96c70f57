"""One conformance suite for the three backends."""

import functools
import random
import re
from itertools import product

import numpy as np
import psutil
import pytest

from typedraft import (
    Choice,
    Grammar,
    OutputValidationError,
    Regex,
    SamplingParams,
    SchemaError,
    StructuralTags,
    Tag,
)
from typedraft.decoding import bitmask
from typedraft.grammars import compiler
from typedraft.grammars.compiler import Compiler
from typedraft.grammars.cursor import Cursor
from typedraft.grammars.pattern import PatternError, parse_pattern
from typedraft.grammars.reasoning import Thinking, ThoughtTags
from typedraft.grammars.specs import JsonSchema

BACKENDS = ["llguidance", "xgrammar", "outlines"]
RECORD = JsonSchema(
    '{"type": "object", "required": ["name", "tags"], "additionalProperties": false, "properties":'
    ' {"name": {"type": "string", "maxLength": 6}, "age": {"type": "integer", "minimum": 3},'
    ' "tags": {"items": {"enum": ["red", "réd", 1]}, "type": "array", "uniqueItems": true}}}'
)
TAGS = StructuralTags(
    [Tag("<a=1>", JsonSchema('{"const": 1}'), ">"), Tag("<a=2>", RECORD, "!")], ["<a="]
)


@pytest.fixture(scope="module")
def compile_with(vocabulary):
    compilers = functools.cache(lambda backend: Compiler(vocabulary, backend))
    return lambda backend, *arguments: compilers(backend).compile(*arguments)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "spec", [RECORD, Regex(r"(Ada|山)+ in [^a-y]{2}|a|ab"), Choice(["a", "ab c"])]
)
@pytest.mark.slow
def test_masks_are_exact_and_survive_look_ahead(compile_with, vocabulary, backend, spec):
    compiled, chance = compile_with(backend, spec), random.Random(0)

    long_quotes = set(vocabulary.extensions(b'"'))

    def start():
        cursor = Cursor(vocabulary, compiled.new_matcher(), SamplingParams())
        return cursor, cursor.advance()

    def options(cursor):
        return [token for token in bitmask.to_ids(cursor.mask()) if not cursor.is_end(token)]

    for _ in range(2):
        (cursor, output), (fresh, _) = start(), start()
        while not cursor.is_done() and len(output) < 80:
            ahead = cursor.fork()
            for _ in range(3):
                if not ahead.is_done():
                    ahead.advance(chance.choice(options(ahead)))
            assert np.array_equal(cursor.mask(), fresh.mask())
            legal = [
                t for t, p in enumerate(vocabulary.pieces) if p and fresh.matcher.fork().consume(t)
            ]
            assert set(legal) - long_quotes <= set(options(cursor)) <= set(legal)
            token = chance.choice(options(cursor))
            assert (forced := cursor.advance(token)) == fresh.advance(token)
            output += [token, *forced]
        if cursor.is_done():
            compiled.parse(vocabulary.decode(output).decode())


@pytest.mark.parametrize("backend", BACKENDS)
def test_forced_tokens_are_the_tokenizers_and_leave_room_to_merge(
    compile_with, vocabulary, backend
):
    def forced(pattern):
        return compile_with(backend, Regex(pattern)).new_matcher().forced_tokens()

    assert forced("Ada lives in London[0-9]") == vocabulary.encode(b"Ada lives in London")
    assert forced("Ada lives in L[a-z]+") == vocabulary.encode(b"Ada lives in")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "pattern",
    ["a|ab|", "^a?(b|c){1,2}$", "[^a]b*", "(?:a|bc)+?", r"\x61[b-c]{2,}", "(?i)A.", "(^a|b)c$|^cc"],
)
def test_a_regex_matches_what_pythons_does(compile_with, backend, pattern):
    compiled = compile_with(backend, Regex(pattern))
    for text in ("".join(t) for n in range(5) for t in product("abc", repeat=n)):
        assert compiled.accepts(text) == bool(re.fullmatch(pattern, text)), text
    assert not compiled.checked_after


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\d\w$", "1a", "١é"),
        ("^a$", "a", "a\n"),
        ("^.$", "🦉", "\r"),
        (r"^\p{Lu}\cJ[^]\u{1F989}\ud83e\udd89$", "É\n\n🦉🦉", "é\n\n🦉🦉"),
        (r"^(?<x>[ab])\k<x>\1$", "aaa", "aab"),
        (r"\bcat\b", "écat", "scat"),
        (r"^[\w-.]{x}$", "-{x}", ",{x}"),
        (r"^(?:a|[]|[^\s\S])$", "a", "b"),
    ],
)
def test_patterns_follow_ecma_262(pattern, good, bad):
    assert parse_pattern(pattern).matches(good) and not parse_pattern(pattern).matches(bad)


@pytest.mark.parametrize(
    "pattern",
    [
        r"\U0001F600\N{EM DASH}",
        r"\101[\0-\12]",
        r"(?i:a)b(?#why)",
        "(?x) a [ ] b  # spaced",
        r"(?u)\w\d",
        r"(?u)[]a].",
        r"(?ua)\w+",
    ],
)
def test_pythons_spellings_mean_what_python_says(compile_with, pattern):
    texts = ["😀—", "\1F600—", "A\n", "A\v", "Ab", "AB", "a b", "ab", "é١", "]\r", "a\n"]
    oracle = re.compile(pattern.replace("(?ua)", "(?a)"))
    wanted = [text for text in texts if oracle.fullmatch(text)]
    assert wanted and [*filter(compile_with("auto", Regex(pattern)).accepts, texts)] == wanted


@pytest.mark.parametrize("backend", ["llguidance", "xgrammar"])
@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (r"root ::= [\x30-\x39a-f]{2}", ["0f"], ["He"]),
        (r'root ::= "\x41b\u00e9\U0001F989" [\-\]^-]', ["Abé🦉]", "Abé🦉^"], ["Abé🦉a"]),
        ('root ::= "a" gap "b"\ngap ::= | " "', ["ab", "a b"], ["a  b"]),
        ('root ::= true . # any\r\ntrue ::=\n  "y" |\n  "n"\n  | "?"', ["y\n", "?é"], ["y"]),
        ('root ::= ("a" | "ab") "bc" "d"{ 1 , 2 }', ["abcd", "abbcdd"], ["abc"]),
        ('root ::= "ok" | start\nstart ::= "x" start', ["ok"], ["x"]),
        ('root ::= [^a] "b"+? (= "c")', ["z", "zbb"], ["a"]),
    ],
)
def test_gbnf_means_what_llama_cpp_says(compile_with, backend, source, good, bad):
    assert [*filter(compile_with(backend, Grammar(source)).accepts, good + bad)] == good


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('root ::= "a"\nb ::= "\\d"', r"line 2.*escape \\d"),
        ('root ::= ("a"', "missing"),
        ('root ::= "a"\nroot ::= "b"', "twice"),
        ('start ::= "a"', "root is not defined"),
        ("root ::= <think>", "tokens cannot be named"),
    ],
)
def test_malformed_gbnf(compile_with, source, message):
    with pytest.raises(SchemaError, match=message):
        compile_with("auto", Grammar(source))


@pytest.mark.parametrize(
    "pattern",
    [
        "[a-",
        "(",
        "a)",
        "*",
        "[z-a]",
        "a{3,1}",
        r"\p{Nope}",
        "\\",
        r"\2",
        r"\U1F600",
        r"\N{NOPE}",
        r"\h",
        r"\u{110000}",
    ],
)
def test_malformed_patterns(pattern):
    with pytest.raises(PatternError):
        parse_pattern(pattern)


def test_a_string_after_a_lone_bracket_opens_with_a_bare_quote(compile_with, vocabulary):
    compiled = compile_with("auto", JsonSchema('{"type": ["object", "null"]}'))
    cursor = Cursor(vocabulary, compiled.new_matcher(), SamplingParams())
    cursor.advance(vocabulary.ids[b"{"])
    assert bitmask.allows(cursor.matcher.mask(), vocabulary.ids[b'":'])
    allowed = {vocabulary.pieces[token] for token in bitmask.to_ids(cursor.mask())}
    assert {piece for piece in allowed if piece.startswith(b'"')} == {b'"'}


def test_a_look_ahead_is_checked_afterwards(compile_with):
    compiled = compile_with("auto", Regex("(?!tmp)[a-z]+"))
    assert compiled.accepts("tmp") and compiled.checked_after == ("pattern",)
    with pytest.raises(OutputValidationError, match="does not match"):
        compiled.parse("tmp")


@pytest.mark.parametrize("backend", ["llguidance", "xgrammar"])
@pytest.mark.parametrize(
    "source", ['root ::= "(" root ")" | [x-z]+', 'start: "(" start ")" | NAME\nNAME: /[x-z]+/']
)
def test_context_free_grammars(compile_with, backend, source):
    compiled = compile_with(backend, Grammar(source))
    assert [*map(compiled.accepts, ["((xy))", "((x)", "()"])] == [True, False, False]
    with pytest.raises(SchemaError):
        compile_with(backend, Grammar(source + " undefined"))


@pytest.mark.parametrize("backend", ["llguidance", "xgrammar"])
def test_structural_tags(compile_with, backend):
    compiled = compile_with(backend, TAGS)
    good = ["", "a <a b", "<<a=1>1><a=1>1>.", 'x<a=2>{"name": "<a=", "tags": []}!<']
    bad = ["<a=", "<a=3>", "<<a=1>2>", "<a=1>1", "<a<a=x"]
    assert [text for text in good + bad if compiled.accepts(text)] == good


@pytest.mark.parametrize(
    "spec", [Grammar('root ::= "a"'), JsonSchema('{"items": {"$ref": "#"}}'), TAGS]
)
def test_outlines_refuses_what_is_not_regular(compile_with, spec):
    with pytest.raises(SchemaError, match='grammar_backend="auto"'):
        compile_with("outlines", spec)


def test_routing(compile_with):
    routes = {
        RECORD: "llguidance",
        Grammar('start: "a"'): "llguidance",
        Grammar('root ::= "a"'): "xgrammar",
        TAGS: "xgrammar",
        Regex(r"\d{4}-\d\d"): "outlines",
        Regex("[0-9a-f]{40}"): "outlines",
        Regex("[ab]*a[ab]{30}"): "llguidance",
    }
    assert {spec: compile_with("auto", spec).backend for spec in routes} == routes


def test_an_exploding_automaton_is_killed(compile_with, monkeypatch):
    monkeypatch.setattr(compiler, "COMPILE_SECONDS", 0.5)
    with pytest.raises(SchemaError, match="too long"):
        compile_with("outlines", Regex("[ab]*a[ab]{30}"))
    assert not psutil.Process().children()


def test_the_cache_is_bounded(vocabulary, monkeypatch):
    monkeypatch.setattr(compiler, "CACHE_SIZE", 2)
    cache, specs = Compiler(vocabulary), [Choice([word]) for word in "abc"]
    first = [cache.compile(spec) for spec in specs]
    assert cache.compile(specs[2]) is first[2] and cache.compile(specs[0]) is not first[0]


def test_a_stray_end_of_a_thought_is_no_part_of_the_answer():
    thinking = Thinking(ThoughtTags(), is_certain=False)
    assert thinking.split("</thi", final=False) == (None, "")
    assert thinking.split("</think>\nNo.") == ("", "No.")
    assert thinking.split("Write </think>.") == (None, "Write </think>.")
