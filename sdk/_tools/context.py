"""`Context`: a tool's parameter that the caller fills, and that the model never sees."""

import contextlib
import typing
from typing import Annotated, Any, TypeAlias, TypeVar

from typedraft.decoding.errors import ConfigError

T = TypeVar("T")
FROM_THE_CALLER = object()

Context: TypeAlias = Annotated[T, FROM_THE_CALLER]
"""A tool's parameter of the type `Context[Database]` gets the run's `context`, a `Database`."""


def is_context(hint: Any) -> bool:
    return any(mark is FROM_THE_CALLER for mark in getattr(hint, "__metadata__", ()))


def check_context(tool: str, hint: Any, context: object) -> None:
    wanted = typing.get_args(hint)[0]
    fits = context is not None
    with contextlib.suppress(TypeError):  # a protocol or a generic type cannot be checked
        fits = isinstance(context, wanted)
    if not fits:
        raise ConfigError(
            f"The tool {tool} needs context= of the type {getattr(wanted, '__name__', wanted)}, "
            f"and the run has {type(context).__name__}."
        )
