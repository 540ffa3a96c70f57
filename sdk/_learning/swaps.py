"""Makes more rows out of few, so that a model learns where a value stands, and not the value."""

import json
import random
from collections import defaultdict
from collections.abc import Sequence

from typedraft._extraction.findings import Finding, read_findings
from typedraft._extraction.labelled import Labelled
from typedraft.grammars.schema.document import Document
from typedraft.grammars.schema.render import dumps
from typedraft.grammars.verbatim import Passage

SWAP_CHANCE = 0.5


class Swaps:
    """Puts another row's value of the same field in a value's place, in the text and the label."""

    def __init__(self, document: Document, rows: Sequence[Labelled], chance: random.Random) -> None:
        self._document, self._chance = document, chance
        self._values: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
        for row in rows:
            for _, node in self._read(row).walk():
                if node.is_verbatim:
                    self._values[node.kind].append(node.content)

    def varied(self, row: Labelled) -> Labelled:
        """Only a row with nothing but verbatim values varies: any other might follow from them."""
        finding, passage = self._read(row), Passage(row.text)
        nodes = [node for _, node in finding.walk() if node.is_scalar and node.content is not None]
        if not all(node.is_verbatim for node in nodes):
            return row
        places = sorted(
            {
                (at, at + len(n.content), n.content)
                for n in nodes
                for at in passage.starts_of(n.content)
            }
        )
        entangled = {
            value
            for index, (_, end, own) in enumerate(places)
            for start, _, other in places[index + 1 :]
            if start < end
            for value in (own, other)
        }
        new = {
            node.content: self._chance.choice(self._values[node.kind])
            for node in nodes
            if node.content not in entangled and self._chance.random() < SWAP_CHANCE
        }
        text = row.text
        for start, end, value in reversed(places):
            text = text[:start] + new.get(value, value) + text[end:]
        for node in nodes:
            node.content = new.get(node.content, node.content)
        return Labelled(text, dumps(finding.value))

    def _read(self, row: Labelled) -> Finding:
        return read_findings(self._document, json.loads(row.answer), {})
