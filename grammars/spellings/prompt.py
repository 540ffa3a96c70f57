"""One prompt's spellings, as they fit one constraint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from typedraft.grammars.compiler import Compiled
from typedraft.grammars.matcher import PrintedGrammar
from typedraft.grammars.spellings.conversion import Conversion
from typedraft.grammars.spellings.scan import scan
from typedraft.grammars.spellings.slots import Slot
from typedraft.grammars.spellings.table import Table


@dataclass(frozen=True)
class Spellings:
    grammar: Compiled
    tables: Mapping[Slot, Table]
    plain_texts: Mapping[str, str]
    """Each text of the prompt, with standard forms in place of its spellings."""

    def source(self, grammar: Compiled) -> PrintedGrammar:
        """`grammar` is the same constraint, and may begin with a space."""
        assert grammar.opened
        return grammar.opened().admitting(self.tables, grammar.source)

    def conversion(self) -> Conversion:
        assert self.grammar.opened
        return Conversion(self.grammar.opened(), self.tables)


def spellings_in(texts: Sequence[str], grammar: Compiled, locale: str | None) -> Spellings | None:
    scans = scan(texts, frozenset(slot.kind for slot in grammar.slots), locale)
    found = [spelling for each in scans.values() for spelling in each.spellings]
    tables = {slot: Table(slot, found) for slot in grammar.slots}
    if not any(table.meanings for table in tables.values()):
        return None
    return Spellings(grammar, tables, {text: each.plain_text for text, each in scans.items()})
