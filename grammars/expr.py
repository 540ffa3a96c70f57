"""The grammar language that constraints are written in. Each backend prints it its own way."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from typedraft.grammars import budget

Ranges: TypeAlias = tuple[tuple[int, int], ...]
MAX_CODE_POINT = 0x10FFFF


@dataclass(frozen=True)
class Chars:
    """One character out of sorted, separate, inclusive ranges."""

    ranges: Ranges

    def __contains__(self, char: str) -> bool:
        return any(low <= ord(char) <= high for low, high in self.ranges)

    def __invert__(self) -> "Chars":
        starts = [0, *(high + 1 for _, high in self.ranges)]
        ends = [*(low - 1 for low, _ in self.ranges), MAX_CODE_POINT]
        return chars(zip(starts, ends, strict=True))

    def __or__(self, other: "Chars") -> "Chars":
        return chars(self.ranges + other.ranges)

    def __sub__(self, other: "Chars") -> "Chars":
        return ~(~self | other)


@dataclass(frozen=True)
class Lit:
    text: str


@dataclass(frozen=True)
class Seq:
    items: tuple["Expr", ...]


@dataclass(frozen=True)
class Alt:
    items: tuple["Expr", ...]


@dataclass(frozen=True)
class Repeat:
    item: "Expr"
    low: int
    high: int | None


@dataclass(frozen=True)
class Ref:
    rule: str


@dataclass(frozen=True)
class Lexeme:
    """A regular expression that a lexer can match greedily, as one piece."""

    item: "Expr"


@dataclass(frozen=True)
class Both:
    """Text that matches all of `items` and none of `but_not`. Needs `Abilities.intersection`."""

    items: tuple["Expr", ...]
    but_not: tuple["Expr", ...] = ()


@dataclass(frozen=True)
class Distinct:
    """From `low` (at least 1) to `high` different items, in any order."""

    items: tuple["Expr", ...]
    separator: "Expr"
    low: int
    high: int


@dataclass(frozen=True)
class NativeNumber:
    """An integer described by a JSON Schema. Needs `Abilities.multiples`."""

    schema: str


@dataclass(frozen=True)
class Stretch:
    """A run of whole words out of the request's text. Only llguidance can follow one."""

    escaped: bool = False
    """Whether it is spelled as inside a JSON string."""


@dataclass(frozen=True)
class WholeText:
    """The request's text, in which each word may have something `before` and `after` it. Only
    llguidance can follow one, as a term of a `Both`."""

    before: "Expr"
    after: "Expr"


@dataclass(frozen=True)
class Assertion:
    """An anchor, look-around or back-reference. These occur only in a freshly parsed pattern."""

    source: str


Expr: TypeAlias = (
    Chars
    | Lit
    | Seq
    | Alt
    | Repeat
    | Ref
    | Lexeme
    | Both
    | Distinct
    | NativeNumber
    | Stretch
    | WholeText
    | Assertion
)
Rules: TypeAlias = dict[str, Expr]
START = "start"


@dataclass(frozen=True)
class Abilities:
    """What a backend can enforce. Anything more is relaxed, and checked after generation."""

    intersection: bool
    multiples: bool
    recursion: bool
    max_repeat: int
    max_distinct: int
    lexer: bool = False
    """Whether it matches literals greedily, and never goes back to try a shorter one."""


def chars(ranges: Iterable[tuple[int, int]]) -> Chars:
    """Merges the ranges, and leaves out surrogates, which UTF-8 cannot spell."""
    merged: list[tuple[int, int]] = []
    pieces = (p for a, b in ranges for p in ((a, min(b, 0xD7FF)), (max(a, 0xE000), b)))
    for low, high in sorted(piece for piece in pieces if piece[0] <= piece[1]):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return Chars(tuple(merged))


def one_of(text: Iterable[str]) -> Chars:
    return chars((ord(char), ord(char)) for char in text)


EMPTY = Seq(())
NOTHING = Alt(())
ANY_CHAR = chars([(0, MAX_CODE_POINT)])
ANY_TEXT = Repeat(ANY_CHAR, 0, None)


def _is_nothing(expr: Expr) -> bool:
    return expr in (NOTHING, Chars(()))


def seq(*items: Expr) -> Expr:
    flat: list[Expr] = []
    for item in items:
        if _is_nothing(item):
            return NOTHING
        flat += item.items if isinstance(item, Seq) else [] if item == Lit("") else [item]
    return flat[0] if len(flat) == 1 else Seq(tuple(flat))


def alt(*items: Expr) -> Expr:
    flat: list[Expr] = []
    for item in items:
        flat += item.items if isinstance(item, Alt) else [] if _is_nothing(item) else [item]
    return flat[0] if len(flat) == 1 else Alt(tuple(flat))


def repeat(item: Expr, low: int = 0, high: int | None = None) -> Expr:
    if high is not None and high < low:
        return NOTHING
    if _is_nothing(item):
        return NOTHING if low else EMPTY
    if high == 0 or item == EMPTY:
        return EMPTY
    return item if low == high == 1 else Repeat(item, low, high)


def optional(item: Expr) -> Expr:
    return repeat(item, 0, 1)


def lexeme(item: Expr) -> Expr:
    return item if item in (EMPTY, NOTHING) else Lexeme(item)


def walk(expr: Expr) -> Iterator[Expr]:
    """The expression and all inside it, without following references."""
    stack = [expr]
    while stack:
        yield (expr := stack.pop())
        match expr:
            case Seq(items) | Alt(items):
                stack += items
            case Repeat(item) | Lexeme(item):
                stack.append(item)
            case Both(items, but_not):
                stack += items + but_not
            case Distinct(items, separator):
                stack += (*items, separator)


def length_range(expr: Expr) -> tuple[int, float]:
    """The fewest and the most characters that a plain regular expression matches."""
    match expr:
        case Lit(text):
            return len(text), len(text)
        case Seq(items):
            ranges = [*map(length_range, items)]
            return sum(low for low, _ in ranges), sum(high for _, high in ranges)
        case Alt(items):
            ranges = [*map(length_range, items)] or [(0, 0)]
            return min(low for low, _ in ranges), max(high for _, high in ranges)
        case Repeat(item, low, high):
            shortest, longest = length_range(item)
            return shortest * low, longest and longest * (float("inf") if high is None else high)
    return 1, 1


def other_than(words: Iterable[str]) -> Expr:
    """Any text but these words, written without a complement."""
    words = list(words)
    budget.check()
    firsts = sorted({word[0] for word in words if word})
    return alt(
        NOTHING if "" in words else EMPTY,
        seq(~one_of(firsts), ANY_TEXT),
        *(seq(Lit(c), other_than(w[1:] for w in words if w.startswith(c))) for c in firsts),
    )


def not_starting_with(words: Iterable[str]) -> Expr:
    """Any text that begins with none of these words, written without a complement."""
    words = list(words)
    budget.check()
    if "" in words:
        return NOTHING
    firsts = sorted({word[0] for word in words})
    onward = (seq(Lit(c), not_starting_with(w[1:] for w in words if w[0] == c)) for c in firsts)
    return alt(EMPTY, seq(~one_of(firsts), ANY_TEXT), *onward)


def avoiding(word: str) -> Expr:
    """Any text without this word, whose first character must not come again in it."""
    starts = alt(*(Lit(word[:n]) for n in range(1, len(word))))
    exits = alt(*(seq(Lit(word[:n]), ~one_of(word[n] + word[0])) for n in range(1, len(word))))
    return seq(repeat(alt(~one_of(word[0]), seq(repeat(starts), exits))), repeat(starts))


def expand_distinct(distinct: Distinct, rules: Rules) -> Ref:
    """Adds a rule for each set of items used so far, for backends that have nothing better."""
    prefix = f"distinct{len(rules)}"

    def after(used: frozenset[int]) -> Ref:
        name = "_".join([prefix, *map(str, sorted(used))])
        if name not in rules:
            rules[name] = NOTHING
            unused = [] if len(used) == distinct.high else [*enumerate(distinct.items)]
            more = alt(*(seq(item, after(used | {i})) for i, item in unused if i not in used))
            more = seq(distinct.separator, more) if used else more
            rules[name] = optional(more) if len(used) >= distinct.low else more
        return Ref(name)

    return after(frozenset())
