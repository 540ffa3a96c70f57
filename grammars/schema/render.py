"""Writes shapes out as a grammar for JSON text in one layout."""

import functools
import json
from collections import deque
from typing import Any, Literal, TypeAlias

from typedraft.grammars import expr as e
from typedraft.grammars.expr import Expr, Lit, Ref, Rules
from typedraft.grammars.pattern import parse_pattern
from typedraft.grammars.schema.numbers import multiples_of_fraction, number_range
from typedraft.grammars.schema.shapes import Array, Constant, Node, Number, Object, Shape, Text

Layout: TypeAlias = Literal["line", "indented", "free"]
LAYOUTS = ("line", "indented", "free")
MAX_INDENT_LEVELS = 16
FREE_SPACE = e.repeat(e.one_of(" \t\n\r"), 0, 24)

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


def render(root: Node, layout: Layout, rules: Rules) -> Expr:
    """Adds the rules that the returned expression needs."""
    return _Renderer(layout, rules).run(root)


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


def _number(number: Number) -> Expr:
    in_range = number_range(number.low, number.high, integer=number.integer)
    if number.multiple is None:
        return e.lexeme(in_range)
    if not number.integer:
        return e.lexeme(e.Both((in_range, multiples_of_fraction(number.multiple))))
    bounds = {"minimum": number.low, "maximum": number.high}
    schema = {keyword: int(bound.value) for keyword, bound in bounds.items() if bound}
    schema["multipleOf"] = int(number.multiple)
    return e.NativeNumber(json.dumps({"type": "integer", **schema}))


class _Renderer:
    def __init__(self, layout: Layout, rules: Rules) -> None:
        self.layout, self.rules = layout, rules
        self.names: dict[tuple[Node, int], Ref] = {}
        self.todo: deque[tuple[Node, int]] = deque()
        space = FREE_SPACE if layout == "free" else e.EMPTY
        self.colon = e.lexeme(e.seq(Lit(":"), space) if layout == "free" else Lit(": "))

    def run(self, root: Node) -> Expr:
        start = self.value(root, 0)
        while self.todo:
            node, depth = self.todo.popleft()
            options = dict.fromkeys(self.shape(shape, depth) for shape in node.shapes)
            self.rules[self.names[node, depth].rule] = e.alt(*options)
        return start

    def rule(self, body: Expr) -> Ref:
        self.rules[name := f"r{len(self.rules)}"] = body
        return Ref(name)

    def value(self, node: Node, depth: int) -> Expr:
        if not node.shapes:
            return e.NOTHING
        key = node, min(depth, MAX_INDENT_LEVELS) if self.layout == "indented" else 0
        if key not in self.names:
            self.names[key] = self.rule(e.NOTHING)
            self.todo.append(key)
        return self.names[key]

    def space(self, depth: int, on_one_line: str = "") -> Expr:
        if self.layout == "free":
            return FREE_SPACE
        return e.seq(Lit("\n" + "  " * depth if self.layout == "indented" else on_one_line))

    def comma(self, depth: int) -> Expr:
        return e.lexeme(e.seq(Lit(","), self.space(depth + 1, " ")))

    def enclose(self, brackets: str, body: Expr, may_be_empty: bool, depth: int) -> Expr:
        opening, closing = Lit(brackets[0]), Lit(brackets[1])
        first = e.lexeme(e.seq(opening, self.space(depth + 1)))
        full = e.seq(first, body, e.lexeme(e.seq(self.space(depth), closing)))
        empty = e.seq(e.lexeme(opening), e.lexeme(closing))
        return e.alt(full, empty) if may_be_empty else full

    def separated(self, item: Expr, low: int, high: int | None, depth: int) -> Expr:
        """At least one item."""
        more = e.repeat(e.seq(self.comma(depth), item), max(low - 1, 0), high and high - 1)
        return e.NOTHING if high == 0 else e.seq(item, more)

    def shape(self, shape: Shape, depth: int) -> Expr:
        match shape:
            case Constant(value):
                return self.constant(value, depth)
            case Text():
                return _string(shape)
            case Number():
                return _number(shape)
            case Array():
                return self.enclose("[]", self.items(shape, depth), shape.low == 0, depth)
            case Object():
                may_be_empty = not (shape.required or shape.nonempty)
                return self.enclose("{}", self.members(shape, depth), may_be_empty, depth)

    def constant(self, value: Any, depth: int) -> Expr:
        if isinstance(value, list):
            brackets, entries = "[]", [self.constant(item, depth + 1) for item in value]
        elif isinstance(value, dict):
            brackets = "{}"
            entries = [self.member(k, self.constant(v, depth + 1)) for k, v in value.items()]
        else:
            return e.lexeme(Lit(dumps(value)))
        pieces = [piece for entry in entries for piece in (self.comma(depth), entry)]
        return self.enclose(brackets, e.seq(*pieces[1:]) if value else e.NOTHING, not value, depth)

    def member(self, key: str, value: Expr) -> Expr:
        return e.seq(e.lexeme(Lit(dumps(key))), self.colon, value)

    def items(self, array: Array, depth: int) -> Expr:
        if array.high == 0:
            return e.NOTHING
        if array.distinct:
            options = tuple(self.shape(shape, depth + 1) for shape in array.rest.shapes)
            most = min(array.high or len(options), len(options))
            return e.Distinct(options, self.comma(depth), max(array.low, 1), most)
        prefix = array.prefix[: array.high]
        high = None if array.high is None else array.high - len(prefix)
        tail = self.separated(
            self.value(array.rest, depth + 1), array.low - len(prefix), high, depth
        )
        for index in reversed(range(len(prefix))):
            more = e.seq(self.comma(depth), tail)
            more = more if index + 1 < array.low else e.optional(more)
            tail = e.seq(self.value(prefix[index], depth + 1), more)
            tail = tail if tail == e.NOTHING else self.rule(tail)
        return tail

    def members(self, shape: Object, depth: int) -> Expr:
        """At least one member. Built from the back: `first` starts a list, `rest` continues one."""
        other = e.alt(
            *(e.seq(_string(k), self.colon, self.value(v, depth + 1)) for k, v in shape.others)
        )
        first = self.separated(other, shape.low, shape.high, depth)
        rest = e.repeat(e.seq(self.comma(depth), other), shape.low, shape.high)
        for key, node in reversed(shape.members.items()):
            if not node.shapes:
                continue
            own = self.rule(e.seq(self.member(key, self.value(node, depth + 1)), rest))
            continued = e.seq(self.comma(depth), own)
            if key in shape.required:
                first, rest = own, continued
            else:
                first, rest = e.alt(own, first), self.rule(e.alt(continued, rest))
        return first
