"""Regular expressions in JSON Schema's dialect (ECMA-262), for masks and for validation alike.

`\\d` and `\\w` are ASCII, and `$` is the very end. A few spellings from Python are understood too.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

import regex

from typedraft.grammars import expr as e
from typedraft.grammars.expr import Alt, Assertion, Chars, Expr, Repeat, Seq

MAX_NESTING = 50
MAX_COUNT = 100_000
MATCH_SECONDS = 1.0

DIGIT = e.chars([(48, 57)])
WORD = e.chars([(48, 57), (65, 90), (95, 95), (97, 122)])
LINE_END = e.one_of("\n\r\u2028\u2029")
SPACE = LINE_END | e.one_of("\t\v\f \xa0\u1680\u202f\u205f\u3000\ufeff") | e.chars([(8192, 8202)])
CLASSES = {"d": DIGIT, "D": ~DIGIT, "w": WORD, "W": ~WORD, "s": SPACE, "S": ~SPACE}
CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "v": "\v", "f": "\f", "0": "\0", "b": "\b", "a": "\a"}
START, END = Assertion(r"\A"), Assertion(r"\Z")
ANCHORS = {"^": START, r"\A": START, "$": END, r"\Z": END, r"\z": END}


class PatternError(ValueError):
    pass


@dataclass(frozen=True)
class Pattern:
    source: str
    tree: Expr
    compiled: "regex.Pattern[str]"

    def matches(self, text: str, *, whole: bool = False) -> bool:
        """Raises `TimeoutError` rather than backtrack for long."""
        find = self.compiled.fullmatch if whole else self.compiled.search
        return find(text, timeout=MATCH_SECONDS) is not None

    def language(self, max_repeat: int, *, whole: bool = False) -> tuple[Expr, bool]:
        """The matching texts, and whether that is exact. If not, it is a superset."""
        padding = e.EMPTY if whole else e.ANY_TEXT
        tree = _pad(_pad(self.tree, START, padding), END, padding)
        widened = _widen(tree, max_repeat)
        return widened, widened == tree

    @property
    def may_backtrack(self) -> bool:
        loops = [node.item for node in e.walk(self.tree) if isinstance(node, Repeat)]
        return any(isinstance(n, Repeat | Alt | Assertion) for item in loops for n in e.walk(item))


@functools.lru_cache(maxsize=1024)
def parse_pattern(source: str) -> Pattern:
    parser = _Parser(source)
    tree, python = parser.alternatives(0)
    if parser.at < len(source):
        raise parser.error("unmatched ')'")
    try:
        return Pattern(source, tree, regex.compile(python))
    except regex.error as error:
        raise PatternError(str(error).partition(" at position")[0]) from None


def to_regex(expr: Expr, other: Callable[[Expr], str] | None = None) -> str:
    """In the syntax that Rust's and Python's engines share. `other` prints what is not regular."""
    match expr:
        case e.Lit(text):
            return "".join(map(_escape, map(ord, text)))
        case Chars(ranges):
            if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
                return _escape(ranges[0][0])
            if not ranges:
                return r"[^\s\S]"
            return f"[{''.join(f'{_escape(low)}-{_escape(high)}' for low, high in ranges)}]"
        case Seq(items):
            return "".join([to_regex(item, other) for item in items])
        case Alt(items):
            options = [to_regex(item, other) for item in items]
            return f"(?:{'|'.join(options)})" if items else r"[^\s\S]"
        case Repeat(item, low, high):
            return f"(?:{to_regex(item, other)}){{{low},{'' if high is None else high}}}"
        case e.Lexeme(item):
            return to_regex(item, other)
    assert other is not None, expr
    return other(expr)


def _escape(code: int) -> str:
    if code < 128:
        return chr(code) if chr(code).isalnum() else f"\\x{code:02x}"
    return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"


def _pad(tree: Expr, anchor: Assertion, padding: Expr) -> Expr:
    """Removes the anchor at one end of each alternative, and pads those that have none."""
    if tree == anchor:
        return e.EMPTY
    if anchor in e.walk(tree):
        if isinstance(tree, Alt):
            return e.alt(*(_pad(item, anchor, padding) for item in tree.items))
        if isinstance(tree, Seq) and anchor == START:
            return e.seq(_pad(tree.items[0], anchor, padding), *tree.items[1:])
        if isinstance(tree, Seq):
            return e.seq(*tree.items[:-1], _pad(tree.items[-1], anchor, padding))
    return e.seq(padding, tree) if anchor == START else e.seq(tree, padding)


def _widen(tree: Expr, max_repeat: int) -> Expr:
    match tree:
        case Assertion(source):
            return e.ANY_TEXT if source == "reference" else e.EMPTY
        case Seq(items):
            return e.seq(*(_widen(item, max_repeat) for item in items))
        case Alt(items):
            return e.alt(*(_widen(item, max_repeat) for item in items))
        case Repeat(item, low, high):
            high = None if high is None or high > max_repeat else high
            return e.repeat(_widen(item, max_repeat), min(low, max_repeat), high)
    return tree


@functools.lru_cache(maxsize=64)
def _unicode_property(name: str) -> Chars:
    everything = "".join(map(chr, range(e.MAX_CODE_POINT + 1)))
    runs = regex.finditer(rf"\p{{{name}}}+", everything)
    return e.chars((run.start(), run.end() - 1) for run in runs)


class _Parser:
    """Each method returns the tree, and the same in the syntax of the `regex` module."""

    def __init__(self, source: str) -> None:
        self.source, self.at = source, 0
        flags = self.take(r"\(\?([is]+)\)")
        self.flags = flags[1] if flags else ""

    def error(self, problem: str) -> PatternError:
        return PatternError(f"{problem} at position {self.at}")

    def take(self, pattern: str) -> re.Match[str] | None:
        if match := re.compile(pattern, re.DOTALL).match(self.source, self.at):
            self.at = match.end()
        return match

    def alternatives(self, depth: int) -> tuple[Expr, str]:
        if depth > MAX_NESTING:
            raise self.error(f"more than {MAX_NESTING} nested groups")
        options: list[list[tuple[Expr, str]]] = [[]]
        while self.at < len(self.source) and self.source[self.at] != ")":
            if self.take(r"\|"):
                options.append([])
            else:
                options[-1].append(self.repeated(*self.atom(depth)))
        return (
            e.alt(*(e.seq(*(tree for tree, _ in option)) for option in options)),
            "|".join("".join(python for _, python in option) for option in options),
        )

    def repeated(self, tree: Expr, python: str) -> tuple[Expr, str]:
        if not (match := self.take(r"(?:([*+?])|\{(?=,?[0-9])([0-9]*)(,?)([0-9]*)\})\??")):
            return tree, python
        if match[1]:
            low, high = {"*": (0, None), "+": (1, None), "?": (0, 1)}[match[1]]
        else:
            low = int(match[2] or 0)
            high = int(match[4]) if match[4] else None if match[3] else low
        if low > MAX_COUNT or (high is not None and high < low):
            raise self.error(f"the count {match[0]} is out of order or too large")
        return e.repeat(tree, low, high), f"(?:{python}){match[0]}"

    def atom(self, depth: int) -> tuple[Expr, str]:
        if match := self.take(r"[$^]|\\[AZz]"):
            return ANCHORS[match[0]], ANCHORS[match[0]].source
        if match := self.take(r"\\[bB]"):
            return Assertion("boundary"), f"(?a:{match[0]})"
        if match := self.take(r"\\([1-9][0-9]?)|\\k<(\w+)>|\(\?P=(\w+)\)"):
            return Assertion("reference"), rf"\g<{match[1] or match[2] or match[3]}>"
        if match := self.take(r"\((?:\?:|(\?<?[=!])|\?P?<\w+>|(?!\?))"):
            tree, python = self.alternatives(depth + 1)
            if not self.take(r"\)"):
                raise self.error("missing ')'")
            return Assertion("look-around") if match[1] else tree, f"{match[0]}{python})"
        if self.take(r"\("):
            raise self.error("unsupported kind of group")
        if self.take("[*+?]"):
            raise self.error("nothing to repeat")
        if self.take(r"\."):
            members = e.ANY_CHAR if "s" in self.flags else ~LINE_END
        elif match := self.take(r"\[(\^?)"):
            members = ~self.bracket() if match[1] else self.bracket()
        else:
            members = self.cased(self.member())
        return members, to_regex(members)

    def bracket(self) -> Chars:
        ranges: list[tuple[int, int]] = []
        while not self.take(r"\]"):
            if self.take(r"\[:\^?[a-z]+:\]"):
                raise self.error("POSIX classes are not part of this dialect")
            parts = [self.member()]
            if self.take(r"-(?!\])"):
                parts += [ord("-"), self.member()]
                if isinstance(low := parts[0], int) and isinstance(high := parts[2], int):
                    if low > high:
                        raise self.error("a range is out of order")
                    parts = [Chars(((low, high),))]
            for part in parts:
                ranges += part.ranges if isinstance(part, Chars) else [(part, part)]
        return self.cased(e.chars(ranges))

    def cased(self, member: Chars | int) -> Chars:
        members = member if isinstance(member, Chars) else e.chars([(member, member)])
        if "i" not in self.flags:
            return members
        letters = (chr(c) for a, b in members.ranges if b - a < 1024 for c in range(a, b + 1))
        return members | e.one_of(other for c in letters if len(other := c.swapcase()) == 1)

    def member(self) -> Chars | int:
        if match := self.take(r"[^\\]"):
            return ord(match[0])
        if match := self.take(r"\\u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})"):
            return ord(bytes.fromhex(match[1] + match[2]).decode("utf-16-be"))
        if match := self.take(r"(?i:\\(?:[ux]\{[0-9a-f]+\}|u[0-9a-f]{4}|x[0-9a-f]{2}))"):
            return min(int(match[0][2:].strip("{}"), 16), e.MAX_CODE_POINT)
        if match := self.take(r"\\c([A-Za-z])"):
            return ord(match[1]) % 32
        if match := self.take(r"\\([pP])(?:\{([\w= ]+)\}|([A-Z]))"):
            try:
                members = _unicode_property(match[2] or match[3])
            except regex.error:
                raise self.error(f"unknown Unicode property {match[0]}") from None
            return members if match[1] == "p" else ~members
        if match := self.take(r"\\(.)"):
            return CLASSES.get(match[1]) or ord(CONTROLS.get(match[1], match[1]))
        raise self.error("the pattern ends inside a class or an escape")
