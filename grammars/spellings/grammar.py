"""A constraint's rules with an opening at each slot, into which a request puts its spellings."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property

from typedraft.decoding.vocabulary import byte_vocabulary
from typedraft.grammars import expr as e
from typedraft.grammars.expr import Expr, Lit, Rules
from typedraft.grammars.lengths import finite_rules
from typedraft.grammars.matcher import Backend, Matcher, MatcherFactory, PrintedGrammar
from typedraft.grammars.spellings.slots import Opening, Slot
from typedraft.grammars.spellings.table import Table

MARKER = "\x01{}\x01"


@dataclass(frozen=True)
class OpenGrammar:
    rules: Rules
    openings: Mapping[str, Opening]
    """By the name of a rule that `rules` refer to, and lack."""

    def admitting(
        self, tables: Mapping[Slot, Table], standard: PrintedGrammar, *, quotes_numbers: bool
    ) -> PrintedGrammar:
        """`standard` itself, if the prompt spells nothing in another way."""
        added: Rules = {}
        firsts: dict[object, str] = {}  # openings that admit the same texts share one rule
        for name, each in self.openings.items():
            table = tables[each.slot]
            first = firsts.setdefault((table, each.before, each.after, each.standard), name)
            if each.standard and not quotes_numbers:
                added[name] = e.NOTHING
            elif first == name:
                added[name] = _any_of([x for x in table.meanings if not each.slot.masks(x)], each)
            else:
                added[name] = e.NOTHING if added[first] == e.NOTHING else e.Ref(first)
        if all(rule == e.NOTHING for rule in added.values()):
            return standard
        printed = _by_bytes().print(finite_rules(self.rules | added))
        return replace(
            standard,
            backend=printed.backend,
            syntax=printed.syntax,
            text=printed.text,
            has_spellings=True,
        )

    @cached_property
    def new_probe(self) -> MatcherFactory:
        """Its matchers read standard output by the byte, and tell which slots are open."""
        markers = {
            name: e.lexeme(Lit(each.before + MARKER.format(name) + each.after))
            for name, each in self.openings.items()
        }
        return _by_bytes().load(_by_bytes().print(finite_rules(self.rules | markers)))

    def is_open(self, name: str, probe: Matcher) -> bool:
        """Free text takes any marker, and so is no slot."""
        return takes(probe, MARKER.format(name)) and not takes(probe, MARKER.format(""))


def takes(probe: Matcher, text: str) -> bool:
    return all(map(probe.fork().consume, text.encode(errors="replace")))


@cache
def _by_bytes() -> Backend:
    from typedraft.grammars.backends.llguidance import LLGuidance

    return LLGuidance(byte_vocabulary())


def _any_of(texts: list[str], opening: Opening) -> Expr:
    if opening.after:
        inside = e.alt(*map(Lit, texts), opening.standard or e.NOTHING)
        return e.lexeme(e.seq(Lit(opening.before), inside, Lit(opening.after)))
    # The lexer never goes back, so a comma or a blank inside one lexeme would bar `23, "next"`.
    return _tree(re.findall(r"[, ]|[^, ]+", text) for text in texts)


def _tree(sequences: Iterable[list[str]]) -> Expr:
    rests: dict[str, list[list[str]]] = {}
    may_end = False
    for pieces in sequences:
        if pieces:
            rests.setdefault(pieces[0], []).append(pieces[1:])
        may_end |= not pieces
    # Pieces that go on alike are one lexeme, since each lexeme costs the parser an item.
    firsts: dict[Expr, list[Expr]] = {}
    for first, rest in rests.items():
        firsts.setdefault(_tree(rest), []).append(Lit(first))
    onward = e.alt(*(e.seq(e.lexeme(e.alt(*heads)), rest) for rest, heads in firsts.items()))
    return e.optional(onward) if may_end else onward
