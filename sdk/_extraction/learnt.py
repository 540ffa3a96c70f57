"""The file beside a learnt adapter that says how it was prompted."""

import json
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from typedraft._schemas.compiled import CompiledSchema
from typedraft.decoding.errors import ModelError
from typedraft.engine.handle import Engine
from typedraft.grammars.specs import JsonSchema

FORMAT, VERSION = "typedraft-adapter", 1


@dataclass(frozen=True)
class Learnt:
    """In version 1, a prompt is the system message if there is one, and the text as the user's."""

    system: str | None
    schema: Any
    text_chars: int
    """The length of the longer ones of its texts."""
    mentions: bool
    """Whether its lists are written as mentions.py has them."""

    def dumps(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=2) + "\n"

    @classmethod
    def loads(cls, text: str) -> Self:
        try:
            content = json.loads(text)
            if content["format"] == FORMAT and content["version"] > VERSION:
                raise ModelError("The adapter is from a later version. Upgrade typedraft.")
            return cls(**{each.name: content[each.name] for each in fields(cls)})
        except (ValueError, LookupError, TypeError) as error:
            raise ModelError(f"The adapter's typedraft.json is damaged: {error!r}.") from None


def learnt_for(engine: Engine, schema: CompiledSchema) -> Learnt | None:
    """None unless the adapter was trained on these fields."""
    if not (engine.info.adapter_prompting and isinstance(schema.spec, JsonSchema)):
        return None
    learnt = Learnt.loads(engine.info.adapter_prompting)
    names = [
        {*each.get("properties", ())} if isinstance(each, dict) else set()
        for each in (learnt.schema, json.loads(schema.spec.text))
    ]
    return learnt if names[0] == names[1] else None
