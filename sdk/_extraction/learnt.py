"""The file beside a learnt adapter that says how it was prompted."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self

from typedraft.decoding.errors import ModelError

FORMAT, VERSION = "typedraft-adapter", 1


@dataclass(frozen=True)
class Learnt:
    """In version 1, a prompt is the system message if there is one, and the text as the user's."""

    system: str | None
    schema: Any
    text_chars: int
    """The length of the longer ones of its texts."""

    def dumps(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=2) + "\n"

    @classmethod
    def loads(cls, text: str) -> Self:
        try:
            content = json.loads(text)
            if content["format"] == FORMAT and content["version"] > VERSION:
                raise ModelError("The adapter is from a later version. Upgrade typedraft.")
            return cls(content["system"], content["schema"], int(content["text_chars"]))
        except (ValueError, LookupError, TypeError) as error:
            raise ModelError(f"The adapter's typedraft.json is damaged: {error!r}.") from None
