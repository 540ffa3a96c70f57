"""`Verbatim` and `Seen`: values that the model may only copy."""

from typing import Annotated, Any, TypeAlias, TypeVar

from typedraft.grammars.seen import SEEN
from typedraft.grammars.verbatim import VERBATIM

T = TypeVar("T")


class _FromTheText:
    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return {**handler(schema), "format": VERBATIM}

    def __repr__(self) -> str:
        return VERBATIM


class _FromTheConversation:
    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return {**handler(schema), SEEN: True}

    def __repr__(self) -> str:
        return "seen"


Seen: TypeAlias = Annotated[T, _FromTheConversation()]
"""A `str` or an `int` that the masks hold to what the user wrote or a tool returned."""

Verbatim: TypeAlias = Annotated[str, _FromTheText()]
"""A `str` that the masks hold to a stretch of the last user message."""
