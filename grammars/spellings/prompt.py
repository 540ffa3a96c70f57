"""One prompt's spellings, as they fit one constraint."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from typedraft.grammars.compiler import Compiled
from typedraft.grammars.matcher import PrintedGrammar
from typedraft.grammars.spellings.calendars import foreign_years
from typedraft.grammars.spellings.conversion import Conversion
from typedraft.grammars.spellings.found import Kind
from typedraft.grammars.spellings.numbers import MINUS, negated
from typedraft.grammars.spellings.scan import InContext, scan
from typedraft.grammars.spellings.slots import Slot
from typedraft.grammars.spellings.table import Table


@dataclass(frozen=True)
class Spellings:
    grammar: Compiled
    tables: Mapping[Slot, Table]
    quotes_numbers: bool
    _sources: dict[PrintedGrammar, PrintedGrammar] = field(default_factory=dict)

    def source(self, grammar: Compiled) -> PrintedGrammar:
        """`grammar` is the same constraint, and may begin with a space."""
        assert grammar.opened
        if grammar.source not in self._sources:
            self._sources[grammar.source] = grammar.opened().admitting(
                self.tables, grammar.source, quotes_numbers=self.quotes_numbers
            )
        return self._sources[grammar.source]

    def conversion(self) -> Conversion:
        assert self.grammar.opened
        return Conversion(self.grammar.opened(), self.tables, self.quotes_numbers)


@lru_cache(maxsize=4)  # each of a prompt's samples asks, and each attempt
def spellings_in(
    texts: tuple[str, ...], grammar: Compiled, locale: str | None, quotes_numbers: bool
) -> Spellings | None:
    """With `quotes_numbers`, the model has been asked to write its numbers as strings."""
    kinds = frozenset(slot.kind for slot in grammar.slots)
    found = [each for text in dict.fromkeys(texts) for each in scan(text, kinds, locale)]
    years = foreign_years("\n".join(texts), locale)
    tables = _tables(grammar.slots, [*found, *_negatives(found)], years)
    has_decimals = any(slot.decimality != "no" for slot in tables)
    if (
        quotes_numbers
        or has_decimals
        or any(table.meanings or table.years for table in tables.values())
    ):
        return Spellings(grammar, tables, quotes_numbers)
    return None


def spelled_kinds(text: str, grammar: Compiled, locale: str | None) -> frozenset[Kind]:
    """Those of the constraint's slots that the text writes otherwise than JSON would."""
    kinds = frozenset(slot.kind for slot in grammar.slots)
    return kinds & {
        spelling.kind
        for spelling, readings, is_whole, _ in (scan(text, kinds, locale) if kinds else ())
        if is_whole or spelling.kind in ("date-time", "duration")
        if any(each.forms and spelling.texts[0] not in each.forms for each in readings)
    }


def _tables(
    slots: frozenset[Slot], found: Sequence[InContext], years: Mapping[int, int | None]
) -> dict[Slot, Table]:
    """Numbers whose bounds leave the same values of the text share one."""
    tables: dict[Slot, Table] = {}
    shared: dict[object, Table] = {}
    numbers = {
        text
        for each in found
        if each.spelling.kind == "number"
        for spelling in filter(None, (each.spelling, each.spelling.digits))
        for text in (*spelling.stumps, *(x for own in spelling.readings for x in own.forms))
    }
    for slot in slots:
        key = (slot.json_type, *map(slot.admits, numbers)) if slot.kind == "number" else slot
        if key not in shared:
            is_integer = slot.json_type == "integer"
            own = (x for x in found if x.spelling.kind == slot.kind)
            wanted = (x for x in own if is_integer or not x.spelling.is_for_integers)
            shared[key] = Table(slot, wanted, years)
        tables[slot] = shared[key]
    return tables


def _negatives(found: Sequence[InContext]) -> Iterator[InContext]:
    """A model may put a sign of its own before a copy, as for a debit."""
    for spelling, readings, _, _ in found:
        is_standard = len(readings) == 1 and spelling.texts[0] in readings[0].forms
        if spelling.kind == "number" and not (spelling.digits or is_standard):
            digits = (text for text in spelling.texts if text[0].isdigit() and text[-1].isdigit())
            texts = tuple(sign + text for text in digits for sign in ("-", MINUS))
            own = tuple(map(negated, readings))
            signed = spelling._replace(texts=texts, readings=own, stumps=())
            yield InContext(signed, own, is_whole=False, is_fragment=True)
