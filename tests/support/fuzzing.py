"""Seeded checks of the readers against independent oracles. Each takes a `random.Random`.

To fuzz one for ten minutes: python tests/support/fuzzing.py pattern 600
"""

import contextlib
import csv
import functools
import io
import itertools
import json
import random
import re
import resource
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jsonschema
import lark

from typedraft import ConfigError, Grammar, OutputValidationError, Regex, SchemaError
from typedraft._jobs.inputs import Input
from typedraft.decoding.vocabulary import byte_vocabulary
from typedraft.grammars.compiler import Compiler
from typedraft.grammars.schema.keywords import KINDS
from typedraft.testing import ScriptedLLM

from random_schemas import random_schema, random_value

TEXTS = [
    "".join(letters) for count in range(4) for letters in itertools.product("ab1é", repeat=count)
]


@functools.cache
def compiler(backend):
    return Compiler(byte_vocabulary(), backend)


def damaged(chance, text, junk):
    pieces = list(text)
    for _ in range(chance.randint(1, 4)):
        at = chance.randrange(len(pieces) + 1)
        pieces[at : at + chance.randrange(3)] = chance.sample(junk, chance.randrange(2))
    return "".join(pieces) or "x"


def random_pattern(chance, depth=3):
    atoms = [
        "a",
        "b",
        "é",
        ".",
        r"\d",
        r"\w",
        r"\W",
        "[ab]",
        "[^a]",
        r"[\x61-\u00e9]",
        r"\141",
        "A",
    ]
    if depth == 0 or chance.random() < 0.25:
        return chance.choice(atoms)
    left, right = random_pattern(chance, depth - 1), random_pattern(chance, depth - 1)
    count = chance.choice(["*", "+", "?", "{2}", "{,2}", "{1,}", "{0}", "+?"])
    forms = [left + right, f"({left}|{right})", f"(?:{left}){count}", f"(?i:{left})", f"({left}|)"]
    return chance.choice(forms)


def check_pattern(chance):
    source = "(?u)" + random_pattern(chance)
    wanted = [text for text in TEXTS if re.fullmatch(source, text)]
    compiled = compiler("llguidance").compile(Regex(source))
    assert [*filter(compiled.accepts, TEXTS)] == wanted, source
    assert all(compiled.parse(text) == text for text in wanted)
    junk = [*"()[]{}\\|*+?^$-,0189<>=!:#xuUNpPk \n\ud800", "(?", "{99999}", r"\p{", "(?r)", "(?x)"]
    for _ in range(10):
        with contextlib.suppress(SchemaError, OutputValidationError):
            compiler("llguidance").compile(Regex(damaged(chance, source, junk))).parse("ab")


def random_rule(chance, depth=2):
    """In GBNF and in Lark."""
    atoms = [('"a"',) * 2, ('"ab"',) * 2, ("[b1]", "/[b1]/"), ("[^a]", "/[^a]/"), (".", "/./")]
    atoms += [(r'"\xe9"', '"é"'), ("root", "start"), ("true", "other"), ("true", "other")]
    if depth == 0 or chance.random() < 0.2:
        return chance.choice(atoms)
    parts = zip(random_rule(chance, depth - 1), random_rule(chance, depth - 1), strict=True)
    same = [(form, form) for form in ("{} {}", "({} | {})", "({})*", "({})+", "({})?", "({} | )")]
    forms = chance.choice([*same, ("({}){{1,2}}", "({}) ~ 1..2")])
    return tuple(form.format(*pair) for form, pair in zip(forms, parts, strict=True))


def check_gbnf(chance):
    root, other = random_rule(chance), random_rule(chance)
    source = f"root ::= {root[0]} # first\ntrue ::= {other[0]}\n"
    try:
        oracle = lark.Lark(f"start: {root[1]}\nother: {other[1]}\n", ambiguity="forest")
    except lark.GrammarError:  # it refuses a rule with two equal alternatives
        return

    def parses(text):
        with contextlib.suppress(lark.LarkError):
            return oracle.parse(text) is not None

    wanted, backend = [*filter(parses, TEXTS)], chance.choice(["xgrammar", "llguidance"])
    try:
        compiled = compiler(backend).compile(Grammar(source))
    except SchemaError as error:
        assert "no finite sentence" in str(error) and not wanted, source
    else:
        assert [*filter(compiled.accepts, TEXTS)] == wanted, (backend, source)
    junk = [*'()[]{}\\|*+?"^-,019<=#xu. \n\ud800', "::=", "{99999}", "root"]
    for _ in range(10):
        if (grammar := Grammar(damaged(chance, source, junk))).syntax == "ebnf":
            with contextlib.suppress(SchemaError):
                matcher = compiler(backend).compile(grammar).new_matcher()
                matcher.forced_tokens(), matcher.mask()


def check_schema(chance):
    def passes(schema, value):
        llm = ScriptedLLM([json.dumps(value)])
        return not llm.complete("x", schema=schema, retries=0).error

    schema, values = random_schema(chance), [random_value(chance) for _ in range(4)]
    oracle = jsonschema.Draft202012Validator(schema)
    try:
        constraint = ScriptedLLM([]).compile(schema)
    except SchemaError:
        assert not any(map(oracle.is_valid, values)), schema
    else:
        assert passes(constraint, values[0]) == oracle.is_valid(values[0]), (schema, values[0])

    levels = [schema]
    for level in levels:
        for value in level.values():
            levels += [
                x for x in (value if isinstance(value, list) else [value]) if type(x) is dict
            ]
    keywords = [*KINDS, "id", "$schema", "$defs", "nullable", "const", "title", "schema"]
    odd = [
        "#",
        "#/not",
        "#a",
        "http://[",
        "draft-04",
        "draft-07",
        10**400,
        -1,
        [{}],
        {"a": {}},
        "date",
    ]
    for _ in range(3):
        odd_value = chance.choice([random_value(chance), chance.choice(odd)])
        chance.choice(levels)[chance.choice(keywords)] = odd_value
    with contextlib.suppress(SchemaError):
        error = ScriptedLLM([json.dumps(values[1])]).complete("x", schema=schema, retries=0).error
        assert "A validator raised" not in str(error), (schema, values[1], error)


def check_table(chance):
    words = [
        "text",
        "id",
        "a b",
        "x, y",
        "x; text",
        'a "b"',
        "two\nlines",
        "7",
        "é山",
        "p|q",
        "t\tu",
    ]
    header = ["text", "id", "note"][: chance.randint(1, 3)]
    chance.shuffle(header)
    rows = [[chance.choice(words) for _ in header] for _ in range(chance.randint(1, 6))]
    file = io.StringIO()
    quoting = csv.QUOTE_ALL if len(header) == 1 else csv.QUOTE_MINIMAL
    form = {"delimiter": chance.choice(",;\t|"), "lineterminator": chance.choice(["\n", "\r\n"])}
    titles = chance.choice([[], [], [["Export"], []], [["Sheet 1"]]]) if len(header) > 1 else []
    csv.writer(file, quoting=quoting, **form).writerows([*titles, header, *rows])

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "in.csv")

        def read(data):
            path.write_bytes(data)
            return [record.text for record in Input([path], ["text"]).records()]

        data = file.getvalue().encode(chance.choice(["utf-8", "utf-8-sig", "utf-16"]))
        assert read(data) == [row[header.index("text")] for row in rows], file.getvalue()
        junk = [*'",;\n\r\0{\xff\x81', "\xff\xfe", "PAR1", "sep="]
        for _ in range(5):
            with contextlib.suppress(ConfigError):
                read(damaged(chance, data.decode("latin-1"), junk).encode("latin-1"))


CHECKS = {
    "pattern": check_pattern,
    "gbnf": check_gbnf,
    "schema": check_schema,
    "table": check_table,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    end, failures = time.monotonic() + float(sys.argv[2]), 0
    for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(1000)):
        print(seed, end="\r", flush=True)
        signal.alarm(60)  # a hang kills the process, with its seed on the screen
        try:
            CHECKS[sys.argv[1]](random.Random(seed))
        except Exception as error:
            failures += 1
            print(f"Seed {seed}: {error!a:.500}")
    print(f"{seed - 999} seeds, {failures} failures")
