"""The outline of a Lark grammar, since a backend finds no fault in an endless one."""

import re

from typedraft.decoding.errors import SchemaError
from typedraft.grammars.expr import START, Ref
from typedraft.grammars.gbnf import ROOT, read_gbnf
from typedraft.grammars.lengths import endless_error, has_sentence

_PIECE = re.compile(
    r"""(?P<skipped>//.*|\#.*|^[ \t]*+%(?:import|ignore|declare|llguidance).*|->[ \t]*+\w+)
    |^[ \t]*+[?!]?(?P<head>[\w-]++)(?:\.-?\d+|\[[^\]\n]{0,200}\])?[ \t]*+:(?!:)
    |(?P<terminal>"(?:[^"\\\n]++|\\.)*+"?i?|/(?:[^/\\\n]++|\\.)*+/?[a-z]*+|<[^<>\s]*+>|\.\.|&)
    |~[ \t]*+(?P<count>\d*+)(?:[ \t]*+\.\.[ \t]*+\d+)?
    |(?P<name>[\w-]++)
    |[\[\]]""",
    re.MULTILINE | re.VERBOSE,
)


def check_lark_ends(source: str) -> None:
    """Says nothing of a grammar that it cannot outline, such as one with `%json` or parameters."""
    try:
        rules = read_gbnf(_PIECE.sub(_as_gbnf, source))
    except SchemaError:
        return
    if not has_sentence({START: Ref(ROOT), **rules}):
        raise endless_error()


def _as_gbnf(piece: re.Match[str]) -> str:
    """Whatever the lexer matches becomes an empty string."""
    match piece.lastgroup:
        case "head":
            return f"{_renamed(piece['head'])} ::="
        case "name" if piece[0].isdigit():
            return piece[0]
        case "name" if not piece[0].isupper():
            return _renamed(piece[0])
        case "name" | "terminal":
            return ' "" '
        case "count":
            return f"{{{piece['count']}}}" if piece["count"] else ""
    return {"[": "(", "]": ")?"}.get(piece[0], "")


def _renamed(rule: str) -> str:
    return "root" if rule == "start" else f"lark-{rule}"
