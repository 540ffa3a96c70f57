"""`Verbatim`: a string that is copied from the text."""

from typing import Annotated, Any, TypeAlias

from typedraft.grammars.verbatim import VERBATIM


class _FromTheText:
    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return {**handler(schema), "format": VERBATIM}

    def __repr__(self) -> str:
        return VERBATIM


Verbatim: TypeAlias = Annotated[str, _FromTheText()]
"""A `str` that the masks hold to a stretch of the last user message."""
