"""Writes shapes out as a grammar for JSON text in one layout.

A layout is only a spelling, so it must not sway a choice. A model that writes ` [` may mean to
break the line, and if that is masked, `]` wins and the list is empty. So where a container opens
with a choice, the "line" layout also lets the model space it out in its own way.
"""

import functools
import json
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeAlias

from typedraft.grammars import budget
from typedraft.grammars import expr as e
from typedraft.grammars.expr import Expr, Lit, Ref, Rules
from typedraft.grammars.pattern import parse_pattern
from typedraft.grammars.schema.numbers import multiples_of_fraction, number_range
from typedraft.grammars.schema.shapes import Array, Constant, Node, Number, Object, Shape, Text
from typedraft.grammars.spellings.slots import Opening, Slot, with_an_end

Layout: TypeAlias = Literal["line", "indented", "free"]
LAYOUTS = ("line", "indented", "free")
MAX_INDENT_LEVELS = 16
MAX_BLANKS = 24
MAX_MEMBERS_TWICE = 12
"""A larger object is written once for both its layouts, since llguidance has 65,000 symbols."""
FREE_SPACE = e.repeat(e.one_of(" \t\n\r"), 0, MAX_BLANKS)
LINE_BREAK = e.seq(Lit("\n"), e.repeat(e.one_of(" \t"), 0, MAX_BLANKS))
GAP = e.alt(LINE_BREAK, Lit(" "))
SPACED_COMMA = e.lexeme(e.seq(Lit(","), GAP))

ESCAPED = [*map(chr, range(32)), '"', "\\"]
# Models spell non-ASCII text with \u too. A surrogate must come with its pair. The alternatives
# are not nested, since xgrammar caches no masks across a nested one.
ANY_SPELLING = parse_pattern(
    r'[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-cefA-CEF]HHH|\\u[dD][0-7]HH'
    r"|\\u[dD][89abAB]HH\\u[dD][c-fC-F]HH".replace("H", "[0-9a-fA-F]")
).tree


def dumps(value: Any, layout: Layout = "line") -> str:
    """`value` as the grammar of `layout` would have the model write it."""
    return json.dumps(value, ensure_ascii=False, indent=2 if layout == "indented" else None)


@functools.lru_cache(maxsize=1024)
def _spell_chars(members: e.Chars) -> Expr:
    by_stem: dict[str, str] = {}
    for escape in (json.dumps(char)[1:-1] for char in ESCAPED if char in members):
        by_stem[escape[:-1]] = by_stem.get(escape[:-1], "") + escape[-1]
    escapes = (e.seq(Lit(stem), e.one_of(lasts)) for stem, lasts in by_stem.items())
    return e.alt(members - e.one_of(ESCAPED), *escapes)


def _spell(language: Expr) -> Expr:
    """The language inside a JSON string. Each text has one spelling, so complements stay exact."""
    match language:
        case e.Chars():
            return _spell_chars(language)
        case Lit(text):
            return Lit(dumps(text)[1:-1])
        case e.Seq(items):
            return e.seq(*map(_spell, items))
        case e.Alt(items):
            return e.alt(*map(_spell, items))
        case e.Repeat(item, low, high):
            return e.repeat(_spell(item), low, high)
        case e.Stretch():
            return e.Stretch(escaped=True)
    raise AssertionError(language)


def _string(text: Text) -> Expr:
    def quoted(body: Expr) -> Expr:
        return e.seq(Lit('"'), body, Lit('"'))

    like = text.like or (e.ANY_TEXT,)
    if len(like) > 1 or text.unlike:
        spelled = (tuple(quoted(_spell(x)) for x in group) for group in (like, text.unlike))
        return e.lexeme(e.Both(*spelled))
    if isinstance(only := like[0], e.Repeat) and only.item == e.ANY_CHAR:
        return e.lexeme(quoted(e.repeat(ANY_SPELLING, only.low, only.high)))
    return e.lexeme(quoted(_spell(only)))


def _number(number: Number, limited: Callable[[Expr], Expr]) -> Expr:
    in_range = limited(number_range(number.low, number.high, integer=number.integer))
    if number.multiple is None:
        return e.lexeme(in_range)
    if not number.integer:
        return e.lexeme(e.Both((in_range, multiples_of_fraction(number.multiple))))
    bounds = {"minimum": number.low, "maximum": number.high}
    schema = {keyword: int(bound.value) for keyword, bound in bounds.items() if bound}
    schema["multipleOf"] = int(number.multiple)
    return e.NativeNumber(json.dumps({"type": "integer", **schema}))


class _Entries(NamedTuple):
    """A run of members or items. Runs are joined as a balanced tree, since a library compiles a
    chain of rules by recursion, and thousands of them overflow its stack."""

    opening: Expr
    """At least one, with no comma before the first."""
    following: Expr
    """Each after a comma."""
    skippable: bool


class Renderer:
    """`run` adds the rules that its result needs. Subclasses write the syntaxes of tool calls."""

    distinct_depths = 0
    """So many of the outer levels are written in ways of their own."""

    def __init__(self, layout: Layout, rules: Rules) -> None:
        self.layout, self.rules = layout, rules
        self.openings: dict[Opening, str] = {}
        """The name of the rule for each one's spellings, which is left to the caller."""
        self.limits_digits = True
        self.names: dict[tuple[Node, int], Ref] = {}
        self.todo: deque[tuple[Node, int]] = deque()
        space = FREE_SPACE if layout == "free" else e.EMPTY
        self.colon = e.lexeme(e.seq(Lit(":"), space) if layout == "free" else Lit(": "))

    def run(self, root: Node) -> Expr:
        start = self.value(root, 0)
        while self.todo:
            node, depth = self.todo.popleft()
            self.rules[self.names[node, depth].rule] = self.options(node.shapes, depth)
        return start

    def rule(self, body: Expr) -> Ref:
        budget.check()
        self.rules[name := f"r{len(self.rules)}"] = body
        return Ref(name)

    def value(self, node: Node, depth: int) -> Expr:
        if not node.shapes:
            return e.NOTHING
        key = (
            node,
            min(depth, MAX_INDENT_LEVELS if self.layout == "indented" else self.distinct_depths),
        )
        if key not in self.names:
            self.names[key] = self.rule(e.NOTHING)
            self.todo.append(key)
        return self.names[key]

    def space(self, depth: int, on_one_line: str = "") -> Expr:
        if self.layout == "free":
            return FREE_SPACE
        return e.seq(Lit("\n" + "  " * depth if self.layout == "indented" else on_one_line))

    def may_space_out(self, depth: int) -> bool:
        return self.layout == "line"

    def comma(self, depth: int) -> Expr:
        return e.lexeme(e.seq(Lit(","), self.space(depth + 1, " ")))

    def enclose(self, brackets: str, body: Expr, may_be_empty: bool, depth: int) -> Expr:
        opening, closing = Lit(brackets[0]), Lit(brackets[1])
        first = e.lexeme(e.seq(opening, self.space(depth + 1)))
        full = e.seq(first, body, e.lexeme(e.seq(self.space(depth), closing)))
        empty = e.seq(e.lexeme(opening), e.lexeme(closing))
        return e.alt(full, empty) if may_be_empty else full

    def container(self, shape: Array | Object, depth: int, *, is_chosen: bool) -> Expr:
        """`is_chosen` if the value could also be something else."""
        body: Callable[[Expr], Expr]
        if isinstance(shape, Array):
            brackets, body = "[]", functools.partial(self.items, shape, depth)
            may_be_empty, opens_with_a_choice = shape.low == 0, shape.high != 0
        else:
            brackets, body = "{}", functools.partial(self.members, shape, depth)
            may_be_empty = not (shape.required or shape.nonempty)
            first = next((key for key, node in shape.members.items() if node.shapes), None)
            opens_with_a_choice = is_chosen or first not in shape.required
        if not (opens_with_a_choice and self.may_space_out(depth)):
            return self.enclose(brackets, body(self.comma(depth)), may_be_empty, depth)
        spaced = compact = body(SPACED_COMMA)
        if isinstance(shape, Object) and len(shape.members) > MAX_MEMBERS_TWICE:
            spaced = compact = self.rule(spaced)
        else:  # a comma with one spelling lets more be forced
            compact = body(self.comma(depth))
        laid_out = self.enclose(brackets, compact, may_be_empty, depth)
        return e.alt(laid_out, _spaced_out(brackets, spaced, may_be_empty))

    def options(self, shapes: list[Shape], depth: int) -> Expr:
        written = dict.fromkeys(self.shape(shape, depth, len(shapes) > 1) for shape in shapes)
        # As one lexeme, since each costs the parser an item.
        words = [x.item for x in written if isinstance(x, e.Lexeme) and isinstance(x.item, Lit)]
        others = [x for x in written if not (isinstance(x, e.Lexeme) and isinstance(x.item, Lit))]
        slots = [(x, x.slot) for x in shapes if isinstance(x, Text | Number) and x.slot]
        spelled = dict.fromkeys(self.spelled(shape, slot, depth) for shape, slot in slots)
        quoted = (self.quoted(shape, slot) for shape, slot in slots if isinstance(shape, Number))
        is_alone = self.quotes(depth) == ('"', '"') and not any(isinstance(x, Text) for x in shapes)
        return e.alt(e.lexeme(e.alt(*words)), *others, *spelled, *(quoted if is_alone else ()))

    def quoted(self, number: Number, slot: Slot) -> Expr:
        """For a request that asks for its numbers as strings."""
        standard = with_an_end(number_range(number.low, number.high, integer=number.integer))
        opening = Opening(slot, '"', '"', '"', standard)
        return Ref(self.openings.setdefault(opening, f"spelled{len(self.openings)}"))

    def spelled(self, shape: Text | Number, slot: Slot, depth: int) -> Expr:
        """The value as a prompt spells it."""
        before, after = self.quotes(depth)
        opening = Opening(slot, before, after)
        if isinstance(shape, Number):
            opening = Opening(slot, "", "", before)
        return Ref(self.openings.setdefault(opening, f"spelled{len(self.openings)}"))

    def quotes(self, depth: int) -> tuple[str, str]:
        return '"', '"'

    def limited(self, language: Expr) -> Expr:
        return with_an_end(language) if self.limits_digits else language

    def shape(self, shape: Shape, depth: int, is_chosen: bool = False) -> Expr:
        budget.check()
        match shape:
            case Constant(value):
                return self.constant(value, depth, is_chosen=is_chosen)
            case Text([language], slot=Slot()):
                return self.string(replace(shape, like=(self.limited(language),)))
            case Text():
                return self.string(shape)
            case Number():
                return _number(shape, self.limited)
        return self.container(shape, depth, is_chosen=is_chosen)

    def constant(self, value: Any, depth: int, *, is_chosen: bool = False) -> Expr:
        if isinstance(value, list):
            brackets, entries = "[]", [self.shape(Constant(item), depth + 1) for item in value]
        elif isinstance(value, dict):
            brackets = "{}"
            entries = [
                e.seq(self.key(k, depth), self.shape(Constant(v), depth + 1))
                for k, v in value.items()
            ]
        else:
            return self.literal(value)
        laid_out = self.enclose(brackets, _joined(entries, self.comma(depth)), not value, depth)
        if not (is_chosen and self.may_space_out(depth)):
            return laid_out
        return e.alt(laid_out, _spaced_out(brackets, _joined(entries, SPACED_COMMA), not value))

    def literal(self, value: Any) -> Expr:
        return e.lexeme(Lit(dumps(value)))

    def string(self, text: Text) -> Expr:
        return _string(text)

    def key(self, name: str, depth: int) -> Expr:
        """With what stands between it and its value."""
        return e.seq(e.lexeme(Lit(dumps(name))), self.colon)

    def other_key(self, text: Text, depth: int) -> Expr:
        return e.seq(_string(text), self.colon)

    def items(self, array: Array, depth: int, comma: Expr) -> Expr:
        """At least one item."""
        if array.high == 0:
            return e.NOTHING
        if array.distinct:
            options = tuple(self.shape(shape, depth + 1) for shape in array.rest.shapes)
            most = min(array.high or len(options), len(options))
            return e.Distinct(options, comma, max(array.low, 1), most)
        prefix = [self.value(node, depth + 1) for node in array.prefix[: array.high]]
        high = None if array.high is None else array.high - len(prefix)
        rest = _separated(self.value(array.rest, depth + 1), comma, array.low - len(prefix), high)
        first, *later = [*prefix, rest]
        later = [e.seq(comma, item) for item in later]
        needed = max(array.low - 1, 0)
        return e.seq(first, *later[:needed], self.some_leading(later[needed:]))

    def some_leading(self, items: Sequence[Expr]) -> Expr:
        """The first few of the items, in a tree for the same reason as `_Entries`."""
        if len(items) < 2:
            return e.optional(e.seq(*items))
        half = len(items) // 2
        fewer, more = self.some_leading(items[: half - 1]), self.some_leading(items[half:])
        return self.rule(e.alt(fewer, e.seq(*items[:half], more)))

    def members(self, shape: Object, depth: int, comma: Expr) -> Expr:
        """At least one member."""
        runs = []
        for key, node in shape.members.items():
            if node.shapes:
                own, is_optional = (
                    e.seq(self.key(key, depth), self.value(node, depth + 1)),
                    key not in shape.required,
                )
                following = e.repeat(e.seq(comma, own), 0 if is_optional else 1, 1)
                runs.append(_Entries(own, following, is_optional))
        other = e.alt(
            *(e.seq(self.other_key(k, depth), self.value(v, depth + 1)) for k, v in shape.others)
        )
        opening = _separated(other, comma, shape.low, shape.high)
        runs.append(_Entries(opening, e.repeat(e.seq(comma, other), shape.low, shape.high), False))
        return self.joined(runs).opening

    def joined(self, runs: Sequence[_Entries]) -> _Entries:
        if len(runs) == 1:
            return runs[0]
        left, right = self.joined(runs[: len(runs) // 2]), self.joined(runs[len(runs) // 2 :])
        # It is written twice, so it gets a name unless it is short.
        after = self.rule(right.following) if len(runs) > 2 else right.following
        opening = e.alt(e.seq(left.opening, after), right.opening if left.skippable else e.NOTHING)
        return _Entries(opening, e.seq(left.following, after), left.skippable and right.skippable)


def _spaced_out(brackets: str, entries: Expr, may_be_empty: bool) -> Expr:
    opening, closing = Lit(brackets[0]), Lit(brackets[1])
    full = e.seq(entries, e.lexeme(e.seq(e.optional(GAP), closing)))
    empty = e.lexeme(closing) if may_be_empty else e.NOTHING
    return e.seq(e.lexeme(e.seq(opening, GAP)), e.alt(full, empty))


def _joined(entries: Sequence[Expr], comma: Expr) -> Expr:
    """At least one entry."""
    pieces = [piece for entry in entries for piece in (comma, entry)]
    return e.seq(*pieces[1:]) if entries else e.NOTHING


def _separated(item: Expr, comma: Expr, low: int, high: int | None) -> Expr:
    """At least one item."""
    more = e.repeat(e.seq(comma, item), max(low - 1, 0), high and high - 1)
    return e.NOTHING if high == 0 else e.seq(item, more)
