"""Makes more rows out of few, so that a model learns where a value stands, and not the value."""

import json
import random
from collections import defaultdict
from collections.abc import Sequence

from typedraft._extraction.findings import Finding, read_findings
from typedraft._extraction.labelled import Labelled
from typedraft.grammars.schema.document import SchemaDocument
from typedraft.grammars.schema.render import dumps
from typedraft.grammars.verbatim import Passage

SWAP_CHANCE, JOIN_CHANCE, JOINED_CHARS = 0.5, 0.3, 200


class Swaps:
    """Puts another row's value of the same field in a value's place, in the text and the label.
    Short rows that fill different fields are also joined."""

    def __init__(
        self, document: SchemaDocument, rows: Sequence[Labelled], chance: random.Random
    ) -> None:
        self._document, self._chance = document, chance
        self._values: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
        self._rows = rows
        for row in rows:
            for _, node in self._read(row).walk():
                if node.is_verbatim:
                    self._values[node.kind].append(node.content)

    @property
    def may_vary(self) -> bool:
        return any(map(self._is_all_verbatim, self._rows))

    def varied(self, row: Labelled) -> Labelled:
        """Only a row with nothing but verbatim values varies: any other might follow from them."""
        if not self._is_all_verbatim(row):
            return row
        if self._chance.random() < JOIN_CHANCE:
            row = self._joined(row, self._chance.choice(self._rows))
        finding, passage = self._read(row), Passage(row.text)
        nodes = [node for _, node in finding.walk() if node.is_verbatim]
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

    def _joined(self, first: Labelled, second: Labelled) -> Labelled:
        text, values = (
            f"{first.text} {second.text}",
            [json.loads(x.answer) for x in (first, second)],
        )
        if len(text) > JOINED_CHARS or not self._is_all_verbatim(second):
            return first
        if not all(isinstance(value, dict) for value in values) or [*values[0]] != [*values[1]]:
            return first
        if any(one and values[1][name] for name, one in values[0].items()):
            return first
        return Labelled(
            text, dumps({name: one or values[1][name] for name, one in values[0].items()})
        )

    def _is_all_verbatim(self, row: Labelled) -> bool:
        scalars = (node for _, node in self._read(row).walk() if node.is_scalar)
        return all(node.is_verbatim or node.content is None for node in scalars)

    def _read(self, row: Labelled) -> Finding:
        return read_findings(self._document, json.loads(row.answer), {})
