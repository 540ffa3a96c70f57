"""What a request returns."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

from typedraft._calls.notebook import as_html
from typedraft._documents.document import Document
from typedraft._documents.source import Source
from typedraft._schemas.partial_values import partial_value
from typedraft._tools.call import ToolCall, as_message_part
from typedraft.decoding.errors import TypedraftError
from typedraft.decoding.sampler import TokenLogprob
from typedraft.engine.request import FinishReason, Usage

T = TypeVar("T")
SURE = 0.9
"""A value with less confidence counts as unsure."""


@dataclass(kw_only=True)
class Result(Generic[T]):
    """One output: a value or an error, and how it came about."""

    text: str = ""
    """What the model wrote in its last attempt, with numbers and dates in their standard forms.
    From `extract`, it is the final value as JSON."""
    token_ids: list[int] = field(default_factory=list, repr=False)
    finish_reason: FinishReason = "error"
    error: TypedraftError | None = None
    usage: Usage = field(default_factory=Usage)
    """Summed over all attempts."""
    attempts: int = 0
    reasoning: str | None = None
    """The model's thought, if it began with one. It is never part of the value."""
    logprobs: list[TokenLogprob] | None = field(default=None, repr=False)
    confidence: dict[str, float] = field(default_factory=dict)
    """By JSON pointer. From `extract`, it is the probability that the value is right. Otherwise it
    is that of the value's tokens, and is lower for a guess between two readings."""
    sources: dict[str, Source] = field(default_factory=dict)
    """By JSON pointer, where each verbatim value stands in the text. From `extract`, any other
    value that stands there has one too, and a boolean or a choice has its sentence."""
    origins: dict[str, str] = field(default_factory=dict)
    """By JSON pointer, what proposed each value of `extract` that the model did not write."""
    invalid: Any = None
    """If a validator has refused the answer of `extract`, that answer as JSON values."""
    probabilities: dict[Any, float] | None = None
    """For a choice, the probability of each option."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    document: Document | None = field(default=None, repr=False, compare=False)
    """What `extract` has read."""
    accepted: bool | None = None
    """In a job with a `precision`, whether the row is sure enough to go unchecked."""
    model: str | None = None
    """In a job that escalates, the one that answered."""
    _value: T | None = field(default=None, repr=False)
    _content: str = field(default="", repr=False)
    _passage: str = field(default="", repr=False, compare=False)
    """The text that `sources` are offsets into."""
    _others: "list[Result[T]]" = field(default_factory=list, repr=False)

    @property
    def value(self) -> T:
        """Raises `error`, if that is set. With a schema, None if tools were called instead."""
        if self.error is not None:
            raise self.error
        return cast(T, self._value)

    @property
    def samples(self) -> "list[Result[T]]":
        """All `n` samples, starting with this one."""
        return [self, *self._others]

    @property
    def message(self) -> dict[str, Any]:
        """The output as an assistant message in OpenAI's format, to append to a conversation."""
        if not self.tool_calls:
            return {"role": "assistant", "content": self._content}
        calls = [*map(as_message_part, self.tool_calls)]
        return {"role": "assistant", "content": self._content or None, "tool_calls": calls}

    def uncertain(self, threshold: float = SURE) -> dict[str, float]:
        """The fields whose confidence is below `threshold`, the least certain first. Raises
        `error`, if that is set."""
        if self.error is not None:
            raise self.error
        ranked = sorted(self.confidence.items(), key=lambda item: item[1])
        return {pointer: confidence for pointer, confidence in ranked if confidence < threshold}

    def _repr_html_(self) -> str | None:
        """For a notebook. With None, it shows the plain `repr`."""
        places = {pointer: (x.start, x.end) for pointer, x in self.sources.items()}
        answer = str(self.error or self._content)
        return as_html(self._passage, answer, places, self.confidence) if self._passage else None


def content_of(result: Result[Any]) -> str:
    """The text without reasoning and without calls."""
    return result.message["content"] or ""


@dataclass(frozen=True)
class Partial(Generic[T]):
    """One piece of a stream."""

    delta: str
    text: str
    """All text so far. It has the thought only where `reasoning_tokens` precede a schema."""
    data: Any = None
    """The value so far, not validated. It has no half-written number, date or choice."""
    result: Result[T] | None = None
    """On the last piece."""
    reasoning: str | None = None
    """The model's thought so far."""
    answer_delta: str = ""
    """The part of `delta` that is no thought."""
    _type: Any = field(default=None, repr=False, compare=False)

    @property
    def value(self) -> T | None:
        """`data` as an object of the schema's type, in which a field that has not begun is None.
        Only the last piece's is whole and validated."""
        if self.result and not self.result.error:
            return self.result.value
        return cast(T, self.data if self._type is None else partial_value(self._type, self.data))
