"""Reads GBNF as llama.cpp does, with the few further spellings of xgrammar's EBNF."""

import re
from collections.abc import Iterator

from typedraft.decoding.errors import SchemaError
from typedraft.grammars import budget
from typedraft.grammars import expr as e
from typedraft.grammars.expr import Expr, Rules

ROOT = "g0"
MAX_NESTING = 100
MAX_COUNT = 100_000
ESCAPES = dict(zip("tnrabfve0", "\t\n\r\a\b\f\v\x1b\0", strict=True))
QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_BLANKS = re.compile(r"(?:\s+|#[^\r\n]*)*+")
_HEAD = re.compile(r"([\w-]++)\s*+::=")
_NAME = re.compile(r"[\w-]+")
_LITERAL = re.compile(r'"((?:[^"\\]++|\\.)*+)"', re.DOTALL)
_CLASS = re.compile(r"\[(\^?)((?:[^\]\\]++|\\.)*+)\]", re.DOTALL)
_CHAR = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_QUANTIFIER = re.compile(r"[*+?]|\{\s*+(?=,?\s*+[0-9])([0-9]*+)\s*+(,?)\s*+([0-9]*+)\s*+\}")


def read_gbnf(source: str, *, for_lexer: bool = False) -> Rules:
    """GBNF has no lexer, so a backend that has one gets each character by itself."""
    return _Reader(source, for_lexer).grammar()


class _Reader:
    def __init__(self, source: str, for_lexer: bool) -> None:
        self.for_lexer = for_lexer
        self.source, self.at = source.removeprefix("\ufeff"), 0
        self.names = {"root": ROOT}
        """Rules are renamed, since each backend reserves some names."""
        self.skip_blanks()

    def grammar(self) -> Rules:
        rules: Rules = {}
        while self.at < len(self.source):
            if not (head := self.take(_HEAD)):
                raise self.error("a rule should begin here")
            if (name := self.ref(head[1]).rule) in rules:
                raise self.error(f"the rule {head[1]} is defined twice")
            rules[name] = self.alternatives(0)
        for written, name in self.names.items():
            if name not in rules:
                raise SchemaError(f"The grammar is invalid: the rule {written} is not defined.")
        return rules

    def alternatives(self, depth: int) -> Expr:
        if depth > MAX_NESTING:
            raise self.error(f"more than {MAX_NESTING} groups are nested")
        options: list[list[Expr]] = [[]]
        while self.source[self.at : self.at + 1] not in ")" and not _HEAD.match(
            self.source, self.at
        ):
            budget.check()
            if self.take_text("|"):
                options.append([])
            else:
                options[-1].append(self.repeated(self.atom(depth)))
        return e.alt(*(e.seq(*option) for option in options))

    def repeated(self, item: Expr) -> Expr:
        while match := self.take(_QUANTIFIER):
            if match[0] in QUANTIFIERS:
                item = e.repeat(item, *QUANTIFIERS[match[0]])
                continue
            low = self.count(match[1] or "0")
            high = self.count(match[3]) if match[3] else None if match[2] else low
            if high is not None and high < low:
                raise self.error(f"the count {match[0]} is out of order")
            item = e.repeat(item, low, high)
        return item

    def count(self, digits: str) -> int:
        if len(digits) > 9 or int(digits) > MAX_COUNT:
            raise self.error(f"a count is above the limit of {MAX_COUNT:,}")
        return int(digits)

    def atom(self, depth: int) -> Expr:
        if match := self.take(_LITERAL):
            text = "".join(map(self.char, _CHAR.findall(match[1])))
            text.encode()  # refuses a lone surrogate
            return e.seq(*map(e.Lit, text if self.for_lexer else [text]))
        if match := self.take(_CLASS):
            members = e.chars(self.ranges(_CHAR.findall(match[2])))
            return e.seq(~members if match[1] else members)
        if match := self.take(_NAME):
            return self.ref(match[0])
        if self.take_text("."):
            return e.ANY_CHAR
        if self.take_text("("):
            is_hint = self.take_text("=")  # xgrammar's look-ahead only speeds up its masks
            inner = self.alternatives(depth + 1)
            if not self.take_text(")"):
                raise self.error("a ')' is missing")
            return e.EMPTY if is_hint else inner
        if self.source.startswith(("<", "!<"), self.at):
            raise self.error("tokens cannot be named, so write their text in quotes")
        raise self.error("this begins no string, class, group or rule name")

    def ranges(self, spelled: list[str]) -> Iterator[tuple[int, int]]:
        index = 0
        while index < len(spelled):
            is_range = index + 2 < len(spelled) and spelled[index + 1] == "-"
            last = index + 2 if is_range else index
            yield ord(self.char(spelled[index])), ord(self.char(spelled[last]))
            index = last + 1

    def char(self, spelled: str) -> str:
        if len(spelled) == 1:
            return spelled
        if len(spelled) > 2 and (code := int(spelled[2:], 16)) <= e.MAX_CODE_POINT:
            return chr(code)
        if spelled[1].isalnum() and spelled[1] not in ESCAPES:
            raise self.error(f"the escape {spelled} before this is unknown or malformed")
        return ESCAPES.get(spelled[1], spelled[1])

    def ref(self, written: str) -> e.Ref:
        return e.Ref(self.names.setdefault(written, f"g{len(self.names)}"))

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.source, self.at):
            self.at = match.end()
            self.skip_blanks()
        return match

    def take_text(self, text: str) -> bool:
        if found := self.source.startswith(text, self.at):
            self.at += len(text)
            self.skip_blanks()
        return found

    def skip_blanks(self) -> None:
        if blanks := _BLANKS.match(self.source, self.at):
            self.at = blanks.end()

    def error(self, problem: str) -> SchemaError:
        line, rest = self.source.count("\n", 0, self.at) + 1, self.source[self.at : self.at + 20]
        return SchemaError(f"The grammar is invalid in line {line}, at {rest!r}: {problem}.")
