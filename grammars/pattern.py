"""Regular expressions in JSON Schema's dialect (ECMA-262), for masks and for validation alike.

`\\d` and `\\w` are ASCII, and `$` is the very end. Python's escapes and inline flags are understood
too. The flag `u` gives the classes of Python's `re`, and `r` those of Rust's, which pydantic uses.
"""

import functools
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

import regex

from typedraft.grammars import budget
from typedraft.grammars import expr as e
from typedraft.grammars.expr import Alt, Assertion, Chars, Expr, Repeat, Seq

MAX_NESTING = 50
MAX_COUNT = 100_000
MAX_SIZE = 500_000
"""In ranges of characters, with each repeat written out as the `regex` module does it."""
MAX_MASKED_PRODUCT = 4096
"""Of the least counts of nested repeats."""
MATCH_SECONDS = 1.0
# Not [^\s\S], which many releases of the `regex` module take for any character.
NO_CHARACTER = r"[^\x00-\U0010ffff]"

DIGIT = e.chars([(48, 57)])
WORD = e.chars([(48, 57), (65, 90), (95, 95), (97, 122)])
LINE_END = e.one_of("\n\r\u2028\u2029")
SPACE = LINE_END | e.one_of("\t\v\f \xa0\u1680\u202f\u205f\u3000\ufeff") | e.chars([(8192, 8202)])
CLASSES = {"d": DIGIT, "D": ~DIGIT, "w": WORD, "W": ~WORD, "s": SPACE, "S": ~SPACE}
CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "v": "\v", "f": "\f", "b": "\b", "a": "\a"}
POSIX = {
    "alpha": "A-Za-z",
    "digit": "0-9",
    "alnum": "0-9A-Za-z",
    "upper": "A-Z",
    "lower": "a-z",
    "xdigit": "0-9A-Fa-f",
    "word": "0-9A-Za-z_",
    "space": r"\t-\r ",
    "blank": r"\t ",
    "punct": r"!-/:-@\[-`{-~",
    "graph": "!-~",
    "print": " -~",
    "cntrl": r"\x00-\x1f\x7f",
    "ascii": r"\x00-\x7f",
}
FOREIGN_ESCAPES = "ceghkuxCEGHKNQRUVX"
"""Malformed, or special in some other dialect. ECMA would take each for the letter."""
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


_cached_size = 0


@functools.lru_cache(maxsize=1024)
def parse_pattern(source: str) -> Pattern:
    global _cached_size
    parser = _Parser(source)
    tree, python = parser.alternatives(0)
    if parser.at < len(source):
        raise parser.error("unmatched ')'")
    if (_cached_size := _cached_size + parser.size) > 2 * MAX_SIZE:
        parse_pattern.cache_clear()
        _cached_size = parser.size
    try:
        return Pattern(source, tree, regex.compile(python, cache_pattern=False))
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
                return NO_CHARACTER
            return f"[{''.join(f'{_escape(low)}-{_escape(high)}' for low, high in ranges)}]"
        case Seq(items):
            return "".join([to_regex(item, other) for item in items])
        case Alt(items):
            options = [to_regex(item, other) for item in items]
            return f"(?:{'|'.join(options)})" if items else NO_CHARACTER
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


def _widen(tree: Expr, max_repeat: int, room: int = MAX_MASKED_PRODUCT) -> Expr:
    match tree:
        case Assertion(source):
            return e.ANY_TEXT if source == "reference" else e.EMPTY
        case Seq(items):
            return e.seq(*(_widen(item, max_repeat, room) for item in items))
        case Alt(items):
            return e.alt(*(_widen(item, max_repeat, room) for item in items))
        case Repeat(item, low, high):
            low, high = min(low, max_repeat, room), None if (high or 0) > max_repeat else high
            return e.repeat(_widen(item, max_repeat, room // max(low, 1)), low, high)
    return tree


@functools.lru_cache(maxsize=64)
def _matched_by(source: str, *, as_python: bool = False) -> Chars:
    everything = "".join(map(chr, range(e.MAX_CODE_POINT + 1)))
    runs = (re if as_python else regex).finditer(f"{source}+", everything)
    return e.chars((run.start(), run.end() - 1) for run in runs)


class _Parser:
    """Each method returns the tree, and the same in the syntax of the `regex` module."""

    def __init__(self, source: str) -> None:
        self.source, self.at = source, 0
        self.flags: set[str] = set()
        self.size = 0

    def error(self, problem: str) -> PatternError:
        return PatternError(f"{problem} at position {self.at}")

    def take(self, pattern: str) -> re.Match[str] | None:
        if match := re.compile(pattern, re.DOTALL).match(self.source, self.at):
            self.at = match.end()
        return match

    @property
    def is_ecma(self) -> bool:
        return not self.flags & {"u", "r"}

    def skip_comments(self) -> None:
        self.take(r"(?:\(\?#[^)]*\)|\s+|#[^\n]*)*+" if "x" in self.flags else r"(?:\(\?#[^)]*\))*+")

    def alternatives(self, depth: int) -> tuple[Expr, str]:
        if depth > MAX_NESTING:
            raise self.error(f"more than {MAX_NESTING} nested groups")
        options: list[list[tuple[Expr, str]]] = [[]]
        self.skip_comments()
        while self.at < len(self.source) and self.source[self.at] != ")":
            budget.check()
            if self.take(r"\|"):
                options.append([])
            elif match := self.take(r"\(\?([aimrsux]*)-?([imsux]*)\)"):
                self.flags = (self.flags | set(match[1])) - set(match[2])
            else:
                options[-1].append(self.repeated(depth))
            self.skip_comments()
        return (
            e.alt(*(e.seq(*(tree for tree, _ in option)) for option in options)),
            "|".join("".join(python for _, python in option) for option in options),
        )

    def repeated(self, depth: int) -> tuple[Expr, str]:
        before = self.size
        tree, python = self.atom(depth)
        self.size += len(tree.ranges) if isinstance(tree, Chars) and tree.ranges else 1
        self.skip_comments()
        if match := self.take(r"(?:([*+?])|\{(?=,?[0-9])([0-9]*+)(,?)([0-9]*+)\})\??"):
            low, high = self.counts(match)
            tree, python = e.repeat(tree, low, high), f"(?:{python}){match[0]}"
            self.size += (self.size - before) * low
        if self.size > MAX_SIZE:
            raise self.error(f"written out, it passes the limit of {MAX_SIZE:,} elements")
        return tree, python

    def counts(self, match: re.Match[str]) -> tuple[int, int | None]:
        if match[1]:
            return {"*": (0, None), "+": (1, None), "?": (0, 1)}[match[1]]
        if max(len(match[2]), len(match[4])) > 10 or (low := int(match[2] or 0)) > MAX_COUNT:
            raise self.error(f"a count is above the limit of {MAX_COUNT:,}")
        high = int(match[4]) if match[4] else None if match[3] else low
        if high is not None and high < low:
            raise self.error(f"the count {match[0]} is out of order")
        return low, high

    def atom(self, depth: int) -> tuple[Expr, str]:
        if "m" in self.flags and (match := self.take(r"[$^]")):
            return Assertion("line"), f"(?m:{match[0]})"
        if match := self.take(r"[$^]|\\[AZz]"):
            return ANCHORS[match[0]], ANCHORS[match[0]].source
        if match := self.take(r"\\[bB]"):
            is_ascii = self.is_ecma or "a" in self.flags
            return Assertion("boundary"), f"(?a:{match[0]})" if is_ascii else match[0]
        if match := self.take(r"\\(?![0-7]{3})([1-9][0-9]?)|\\k<(\w+)>|\(\?P=(\w+)\)"):
            reference = rf"\g<{match[1] or match[2] or match[3]}>"
            return Assertion("reference"), f"(?i:{reference})" if "i" in self.flags else reference
        if self.source[self.at] == "(":
            return self.group(depth)
        if self.take("[*+?]"):
            raise self.error("nothing to repeat")
        if self.take(r"\."):
            line_ends = LINE_END if self.is_ecma else e.one_of("\n")
            members = e.ANY_CHAR if "s" in self.flags else ~line_ends
        elif match := self.take(r"\[(\^?)"):
            members = ~self.bracket() if match[1] else self.bracket()
        else:
            members = self.cased(self.member())
        return members, to_regex(members)

    def group(self, depth: int) -> tuple[Expr, str]:
        match = self.take(r"\((?:\?([aimsux]*)-?([imsux]*):|(\?<?[=!])|(\?P?<\w+>)|(?!\?))")
        if not match:
            raise self.error("unsupported kind of group")
        outer = self.flags
        self.flags = (outer | set(match[1] or "")) - set(match[2] or "")
        tree, python = self.alternatives(depth + 1)
        self.flags = outer
        if not self.take(r"\)"):
            raise self.error("missing ')'")
        opening = match[0] if match[1] is None else "(?:"
        return Assertion("look-around") if match[3] else tree, f"{opening}{python})"

    def bracket(self) -> Chars:
        ranges: set[tuple[int, int]] = set()
        is_rust, start = "r" in self.flags, self.at
        # Outside ECMA, a class cannot be empty, so a first "]" is a member.
        while (self.at == start and not self.is_ecma) or not self.take(r"\]"):
            budget.check()
            if match := self.take(r"\[:(\^?)([a-z]+):\]"):
                if not is_rust or match[2] not in POSIX:
                    raise self.error("POSIX classes are not part of this dialect")
                ranges.update(_matched_by(f"[{match[1]}{POSIX[match[2]]}]").ranges)
            elif is_rust and self.take(r"\[|&&|--(?!\])|~~"):
                raise self.error("nested classes and operations on classes are not supported")
            elif not (is_rust and "x" in self.flags and self.take(r"\s+")):
                ranges.update(self.class_range())
        return self.cased(e.chars(ranges))

    def class_range(self) -> e.Ranges:
        parts = [self.member()]
        if self.take(r"-(?!\])"):
            parts += [ord("-"), self.member()]
            if isinstance(low := parts[0], int) and isinstance(high := parts[2], int):
                if low > high:
                    raise self.error("a range is out of order")
                return ((low, high),)
        return tuple(r for p in parts for r in (p.ranges if isinstance(p, Chars) else [(p, p)]))

    def cased(self, member: Chars | int) -> Chars:
        members = member if isinstance(member, Chars) else e.chars([(member, member)])
        return _with_other_case(members) if "i" in self.flags else members

    def member(self) -> Chars | int:
        if match := self.take(r"[^\\]"):
            return ord(match[0])
        if match := self.take(r"\\u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})"):
            return ord(bytes.fromhex(match[1] + match[2]).decode("utf-16-be"))
        if match := self.take(r"\\(?:[uUx]\{H+\}|UH{8}|uH{4}|xH{2})".replace("H", "[0-9a-fA-F]")):
            if (code := int(match[0][2:].strip("{}"), 16)) > e.MAX_CODE_POINT:
                raise self.error(f"{match[0]:.20} is past the end of Unicode")
            return code
        if match := self.take(r"\\([0-7]{1,3})"):
            return int(match[1], 8)
        if match := self.take(r"\\N\{([^}]{1,100})\}"):
            try:
                return ord(unicodedata.lookup(match[1]))
            except (KeyError, TypeError):
                raise self.error(f"no character is named {match[1]!r}") from None
        if match := self.take(r"\\c([A-Za-z])"):
            return ord(match[1]) % 32
        if match := self.take(r"\\([pP])(?:\{([\w=: ]+)\}|([A-Z]))"):
            try:
                members = _matched_by(rf"\p{{{match[2] or match[3]}}}")
            except regex.error:
                raise self.error(f"unknown Unicode property {match[0]}") from None
            return members if match[1] == "p" else ~members
        if not (match := self.take(r"\\(.)")):
            raise self.error("the pattern ends inside a class or an escape")
        if match[1] in FOREIGN_ESCAPES:
            raise self.error(f"the escape {match[0]} is malformed or not supported")
        if match[1] in CLASSES and not self.is_ecma:
            source = f"(?a:{match[0]})" if "a" in self.flags else match[0]
            return _matched_by(source, as_python="r" not in self.flags)
        return CLASSES.get(match[1]) or ord(CONTROLS.get(match[1], match[1]))


@functools.lru_cache(maxsize=256)
def _with_other_case(members: Chars) -> Chars:
    letters = (chr(c) for a, b in members.ranges if b - a < 1024 for c in range(a, b + 1))
    return members | e.one_of(other for c in letters if len(other := c.swapcase()) == 1)
