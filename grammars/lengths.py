"""How much text a grammar demands, and how much repetition it may ask for."""

import math
import re
from collections import defaultdict

from typedraft.decoding.errors import SchemaError
from typedraft.grammars import budget
from typedraft.grammars import expr as e
from typedraft.grammars.expr import Expr, Rules

MAX_SHORTEST_CHARS = 250_000
"""Libraries work out all the text that a grammar dictates at once, and cannot be stopped."""
MAX_REPEATS = 10**9


def finite_rules(rules: Rules) -> Rules:
    """Without the alternatives that can never end. Refuses a grammar that demands too much text."""
    lengths = _Lengths(rules)
    if lengths.shortest[e.START] == math.inf:
        raise endless_error()
    if lengths.longest_demand() > MAX_SHORTEST_CHARS:
        raise SchemaError(
            f"A part of the constraint demands more than {MAX_SHORTEST_CHARS:,} characters."
        )
    endless = {name for name, length in lengths.shortest.items() if length == math.inf}
    if not endless:
        return rules
    return {name: _without(body, endless) for name, body in rules.items() if name not in endless}


def has_sentence(rules: Rules) -> bool:
    return _Lengths(rules).shortest[e.START] < math.inf


def endless_error() -> SchemaError:
    return SchemaError(
        "No text satisfies the constraint: it has no finite sentence. "
        "A rule that refers to itself needs an alternative that does not."
    )


def counted_repeats(source: str) -> int:
    """No fewer than the repeats that the counts in a pattern or a grammar can add up to."""
    product = 1
    for count in re.findall(r"([0-9]{1,12}) *,? *\}|(?:~|\.\.) *([0-9]{1,12})", source):
        product = min(product * max(int("".join(count)), 1), MAX_REPEATS)
    return product


class _Lengths:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.shortest = dict.fromkeys(rules, math.inf)
        self._lexemes: dict[int, float] = {}
        self._users: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._demand = 0.0
        stale = dict.fromkeys(reversed(rules))
        while stale:
            names, stale = stale, {}
            for name in names:
                budget.check()
                if (length := self._of(rules[name], name)) < self.shortest[name]:
                    self.shortest[name] = length
                    stale |= self._users[name]

    def longest_demand(self) -> float:
        """The shortest text of the part in which that is longest."""
        self._demand = max(self._lexemes.values(), default=0)
        for name, body in self._rules.items():
            self._of(body, name)
        return self._demand

    def _of(self, expr: Expr, rule: str) -> float:
        length: float
        match expr:
            case e.Ref(name):
                self._users[name][rule] = None
                return self.shortest[name]
            case e.Lexeme(item):
                if id(expr) not in self._lexemes:
                    self._lexemes[id(expr)] = self._of(item, rule)
                return self._lexemes[id(expr)]
            case e.Alt(items):
                return min([self._of(item, rule) for item in items], default=math.inf)
            case e.Lit(text):
                length = len(text)
            case e.Seq(items):
                length = sum([self._of(item, rule) for item in items])
            case e.Repeat(item, low):
                each = self._of(item, rule)
                length = low * each if low else 0
            case _:
                return 1
        if length < math.inf:
            length = min(length, MAX_SHORTEST_CHARS + 1)
            self._demand = max(self._demand, length)
        return length


def _without(expr: Expr, names: set[str]) -> Expr:
    match expr:
        case e.Ref(name) if name in names:
            return e.NOTHING
        case e.Seq(items):
            return e.seq(*(_without(item, names) for item in items))
        case e.Alt(items):
            return e.alt(*(_without(item, names) for item in items))
        case e.Repeat(item, low, high):
            return e.repeat(_without(item, names), low, high)
    return expr
