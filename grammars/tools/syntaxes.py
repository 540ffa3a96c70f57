"""Grammars for arguments that are not written as JSON. arguments.py reads them back."""

import re
from dataclasses import replace
from typing import Any

from typedraft.grammars import expr as e
from typedraft.grammars.expr import Abilities, Expr, Lit, Rules
from typedraft.grammars.schema.render import Layout, Renderer, dumps
from typedraft.grammars.schema.shapes import Constant, Number, Object, Shape, Text
from typedraft.grammars.spellings.slots import Slot
from typedraft.grammars.tools.formats import Syntax

QUOTE = '<|"|>'
PARAMETER, PARAMETER_END, FUNCTION_END = "<parameter=", "\n</parameter>\n", "</function>"
NOT_IN_BARE_KEYS = ' \t\r\n"<>=:,()[]{}'
BARE_KEY = re.compile(f"[^{re.escape(NOT_IN_BARE_KEYS)}]+")


def renderer(syntax: Syntax, layout: Layout, abilities: Abilities, rules: Rules) -> Renderer:
    if syntax in ("json", "loose json"):
        return Renderer(layout if syntax == "json" else "free", rules)
    return {"python": _Python, "gemma": _Gemma, "xml": _Xml}[syntax](abilities, rules)


class _Arguments(Renderer):
    """These models learnt their calls through Python's `str`, so they may write True and None."""

    def __init__(self, abilities: Abilities, rules: Rules) -> None:
        super().__init__("line", rules)
        self.abilities = abilities

    def literal(self, value: Any) -> Expr:
        is_word = value is None or isinstance(value, bool)
        return e.lexeme(e.alt(Lit(dumps(value)), Lit(str(value)) if is_word else e.NOTHING))

    def unescaped(self, text: Text, allowed: Expr, before: str, after: str) -> Expr:
        """A string as it is, which `allowed` keeps from ending early."""

        def enclosed(languages: tuple[Expr, ...]) -> tuple[Expr, ...]:
            return tuple(e.seq(Lit(before), each, Lit(after)) for each in languages)

        like = (*text.like, allowed)
        if self.abilities.intersection and (text.like or text.unlike):
            return e.lexeme(e.Both(enclosed(like), enclosed(text.unlike)))
        return e.lexeme(enclosed(like)[0])

    def bare_key(self, text: Text, before: str, after: str) -> Expr:
        return self.unescaped(text, e.repeat(~e.one_of(NOT_IN_BARE_KEYS), 1), before, after)


class _Python(_Arguments):
    """(city="Oslo", days=[1, 2], metric=True)"""

    distinct_depths = 1

    def may_space_out(self, depth: int) -> bool:
        return depth > 0

    def enclose(self, brackets: str, body: Expr, may_be_empty: bool, depth: int) -> Expr:
        return super().enclose(brackets if depth else "()", body, may_be_empty, depth)

    def key(self, name: str, depth: int) -> Expr:
        if depth:
            return super().key(name, depth)
        return e.lexeme(Lit(f"{name if BARE_KEY.fullmatch(name) else dumps(name)}="))

    def other_key(self, text: Text, depth: int) -> Expr:
        return super().other_key(text, depth) if depth else self.bare_key(text, "", "=")


class _Gemma(_Arguments):
    """{city:<|"|>Oslo<|"|>,days:[1,2]}, with the keys in alphabetical order."""

    def may_space_out(self, depth: int) -> bool:
        return False

    def comma(self, depth: int) -> Expr:
        return e.lexeme(Lit(","))

    def literal(self, value: Any) -> Expr:
        if isinstance(value, str):
            return e.lexeme(Lit(QUOTE + value + QUOTE))
        return super().literal(value)

    def quotes(self, depth: int) -> tuple[str, str]:
        return QUOTE, QUOTE

    def string(self, text: Text) -> Expr:
        return self.unescaped(text, e.avoiding(QUOTE), QUOTE, QUOTE)

    def key(self, name: str, depth: int) -> Expr:
        return e.lexeme(Lit(f"{name if BARE_KEY.fullmatch(name) else QUOTE + name + QUOTE}:"))

    def other_key(self, text: Text, depth: int) -> Expr:
        return self.bare_key(text, "", ":")

    def members(self, shape: Object, depth: int, comma: Expr) -> Expr:
        ordered = dict(sorted(shape.members.items(), key=lambda member: member[0].lower()))
        return super().members(replace(shape, members=ordered), depth, comma)


class _Xml(_Arguments):
    """A <parameter=name> element for each argument. A string stands bare, and all else is JSON."""

    distinct_depths = 2

    def may_space_out(self, depth: int) -> bool:
        return depth > 0

    def comma(self, depth: int) -> Expr:
        return super().comma(depth) if depth else e.EMPTY

    def enclose(self, brackets: str, body: Expr, may_be_empty: bool, depth: int) -> Expr:
        if depth:
            return super().enclose(brackets, body, may_be_empty, depth)
        return e.seq(e.optional(body) if may_be_empty else body, e.lexeme(Lit(FUNCTION_END)))

    def key(self, name: str, depth: int) -> Expr:
        return super().key(name, depth) if depth else e.lexeme(Lit(f"{PARAMETER}{name}>\n"))

    def other_key(self, text: Text, depth: int) -> Expr:
        return super().other_key(text, depth) if depth else self.bare_key(text, PARAMETER, ">\n")

    def quotes(self, depth: int) -> tuple[str, str]:
        return ("", PARAMETER_END) if depth == 1 else super().quotes(depth)

    def spelled(self, shape: Text | Number, slot: Slot, depth: int) -> Expr:
        is_bare = depth == 1 and isinstance(shape, Number)
        end = e.lexeme(Lit(PARAMETER_END)) if is_bare else e.EMPTY
        return e.seq(super().spelled(shape, slot, depth), end)

    def shape(self, shape: Shape, depth: int, is_chosen: bool = False) -> Expr:
        if depth != 1:
            return super().shape(shape, depth, is_chosen)
        if isinstance(shape, Text):
            return self.unescaped(shape, e.avoiding(PARAMETER_END.strip()), "", PARAMETER_END)
        if isinstance(shape, Constant) and isinstance(shape.value, str):
            return e.lexeme(Lit(shape.value + PARAMETER_END))
        value = super().shape(shape, depth, is_chosen)
        if isinstance(value, e.Lexeme) and not isinstance(value.item, e.Both):
            return e.lexeme(e.seq(value.item, Lit(PARAMETER_END)))  # or a string's would outlast it
        return e.seq(value, e.lexeme(Lit(PARAMETER_END)))
