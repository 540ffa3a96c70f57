"""Asks for several lists of verbatim strings as one, each value before the name of its list.

A small model fills the first list with whatever it sees. Once it has written a value, it is far
better at saying what kind of value that is.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from typedraft._extraction.schemas import COPIED, is_plain_list, plain_members
from typedraft.grammars.json_text import pointer_step

KEY = "mentions"


@dataclass(frozen=True)
class Mentions:
    fields: tuple[str, ...]
    order: tuple[str, ...]
    """Of all the object's members."""

    @classmethod
    def of(cls, schema: Any) -> Self | None:
        members = plain_members(schema)
        fields = tuple(name for name, member in members.items() if is_plain_list(member))
        return cls(fields, tuple(members)) if len(fields) > 1 and KEY not in members else None

    def schema(self, schema: dict[str, Any]) -> dict[str, Any]:
        parts = {"text": COPIED, "field": {"enum": [*self.fields]}}
        mention = {"type": "object", "properties": parts, "required": [*parts]}
        others = {
            name: rule for name, rule in schema["properties"].items() if name not in self.fields
        }
        required = [name for name in schema.get("required", ()) if name not in self.fields]
        return schema | {
            "properties": {**others, KEY: {"type": "array", "items": mention}},
            "required": [*required, KEY],
        }

    def write(self, value: Mapping[str, Any], text: str) -> dict[str, Any]:
        mentions = [{"text": x, "field": name} for name in self.fields for x in value.get(name, ())]
        others = {name: member for name, member in value.items() if name not in self.fields}
        return {**others, KEY: sorted(mentions, key=lambda each: text.find(each["text"]))}

    def read(
        self, written: Mapping[str, Any], confidence: Mapping[str, float]
    ) -> tuple[dict[str, Any], dict[str, float]]:
        """Both as if the model had written the lists."""
        value, chances = {**written, **{name: [] for name in self.fields}}, dict(confidence)
        for index, mention in enumerate(value.pop(KEY)):
            items, pointer = value[mention["field"]], pointer_step(mention["field"])
            chance = confidence[f"/{KEY}/{index}/text"] * confidence[f"/{KEY}/{index}/field"]
            chances[f"{pointer}/{len(items)}"] = chance
            items.append(mention["text"])
        # A list is right only if no value is missing from it, or has gone to another.
        chances |= dict.fromkeys(map(pointer_step, self.fields), confidence[f"/{KEY}"])
        return {name: value[name] for name in self.order if name in value} | value, chances
