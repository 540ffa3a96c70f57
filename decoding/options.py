"""Declares an option once. Its check, its flag, its help and its row in the manual follow."""

from dataclasses import Field, field, fields
from typing import Any, Literal, TypeVar, get_args, get_origin

from typedraft.decoding.checks import check_choice

T = TypeVar("T")


def option(default: T, meaning: str) -> T:
    return field(default=default, metadata={"meaning": meaning})


def declared(options: Any) -> dict[str, Field[Any]]:
    """The fields of a dataclass that were made with `option`."""
    return {each.name: each for each in fields(options) if "meaning" in each.metadata}


def choices_of(kind: Any) -> list[Any]:
    """All values of a bool, or of a `Literal` that may be optional. Empty for other types."""
    if kind is bool:
        return [True, False]
    if get_origin(kind) is Literal:
        return [*get_args(kind)]
    match get_args(kind):
        case [literal, other] if get_origin(literal) is Literal and other is type(None):
            return [None, *get_args(literal)]
    return []


def check_choices(options: Any) -> None:
    for name, each in declared(options).items():
        if choices := choices_of(each.type):
            check_choice(name, getattr(options, name), choices)
