"""The kinds of constraint that a caller can name, besides Python types and JSON Schema."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from typedraft.decoding.errors import SchemaError

MAX_TAGS, MAX_TAG_CHARS = 1000, 1000
_GBNF_RULE = re.compile(r"^[ \t\ufeff]*+[\w-]++\s*+::=", re.MULTILINE)


def _check_text(what: str, value: object) -> None:
    if not isinstance(value, str) or not value:
        raise SchemaError(f"{what} must be a non-empty string, not {value!r}.")


def _strings(what: str, values: Iterable[str]) -> tuple[str, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise SchemaError(f"{what} must be a list of strings, not {values!r}.")
    for value in (listed := tuple(values)):
        _check_text(f"Each of {what}", value)
    return tuple(dict.fromkeys(listed))


@dataclass(frozen=True)
class Regex:
    """The whole output matches `pattern`, in JSON Schema's dialect: `\\d` and `\\w` are ASCII."""

    pattern: str

    def __post_init__(self) -> None:
        _check_text("A Regex's pattern", self.pattern)


@dataclass(frozen=True, init=False)
class Choice:
    """The output is one of `options`, as plain text."""

    options: tuple[str, ...]

    def __init__(self, options: Iterable[str]) -> None:
        object.__setattr__(self, "options", _strings("a Choice's options", options))
        if not self.options:
            raise SchemaError("A Choice needs at least one option.")


@dataclass(frozen=True)
class Grammar:
    """The output follows a grammar in EBNF/GBNF (from `root ::=`) or in Lark (from `start:`)."""

    source: str

    def __post_init__(self) -> None:
        _check_text("A Grammar's source", self.source)

    @property
    def syntax(self) -> Literal["ebnf", "lark"]:
        """Told from the source."""
        return "ebnf" if _GBNF_RULE.search(self.source) else "lark"


@dataclass(frozen=True)
class Tag:
    """`begin`, then JSON that fits `schema` (a type or a JSON Schema), then `end`."""

    begin: str
    schema: Any
    end: str

    def __post_init__(self) -> None:
        _check_text("A Tag's begin", self.begin)
        _check_text("A Tag's end", self.end)


class Tagged(NamedTuple):
    """The validated value that the model wrote inside a tag."""

    begin: str
    value: Any


@dataclass(frozen=True, init=False)
class StructuralTags:
    """Free text in which a trigger, once written, must go on to be a whole tag.

    Each tag begins with a trigger. By default, the triggers are the tags' whole `begin` texts.
    """

    tags: tuple[Tag, ...]
    triggers: tuple[str, ...]

    def __init__(self, tags: Iterable[Tag], triggers: Iterable[str] = ()) -> None:
        object.__setattr__(self, "tags", tuple(tags))
        if not self.tags or not all(isinstance(tag, Tag) for tag in self.tags):
            raise SchemaError(f"StructuralTags needs a list of Tag objects, not {self.tags!r}.")
        begins = [tag.begin for tag in self.tags]
        object.__setattr__(self, "triggers", _strings("triggers", triggers) or tuple(begins))
        if max(len(begins), len(self.triggers)) > MAX_TAGS or max(map(len, begins)) > MAX_TAG_CHARS:
            raise SchemaError(
                f"The limit is {MAX_TAGS:,} tags, and {MAX_TAG_CHARS:,} characters for a begin."
            )
        for index, begin in enumerate(begins):
            if not begin.startswith(self.triggers):
                raise SchemaError(f"The tag {begin!r} begins with none of the triggers.")
            if any(other.startswith(begin) for other in begins[:index] + begins[index + 1 :]):
                raise SchemaError(f"The tag {begin!r} is also the start of another tag.")
        for trigger in self.triggers:
            if not any(begin.startswith(trigger) for begin in begins):
                raise SchemaError(f"No tag begins with the trigger {trigger!r}.")
            if any(trigger in other for other in self.triggers if other != trigger):
                raise SchemaError(f"The trigger {trigger!r} is part of another trigger.")


@dataclass(frozen=True)
class JsonSchema:
    """A schema as JSON text, which keeps the order of its properties and can key a cache."""

    text: str


@dataclass(frozen=True)
class ToolTurn:
    """Calls to some of `tools`, or unless they are `required`, an answer."""

    format: str
    tools: tuple[tuple[str, JsonSchema], ...]
    required: bool
    max_calls: int
    answer: JsonSchema | Regex | Choice | None
    """None for free text."""


@dataclass(frozen=True)
class MarkedText:
    """The request's text, with any of its stretches marked as one of `labels`."""

    labels: tuple[str, ...]


Spec = JsonSchema | Regex | Choice | Grammar | StructuralTags | ToolTurn | MarkedText
"""Inside a `StructuralTags` spec, each tag's schema is a `JsonSchema`."""
