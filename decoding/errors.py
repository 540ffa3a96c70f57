"""Every error that typedraft raises on purpose."""

from collections.abc import Sequence
from typing import Any


class TypedraftError(Exception):
    """The base of all typedraft errors."""

    text: str = ""
    """What the model had written when the request failed."""

    results: Sequence[Any] = ()
    """From a batch `generate`: the `Result` of every item, in order."""


class ConfigError(TypedraftError, ValueError):
    """An option or argument cannot be used as given."""


class ModelError(TypedraftError):
    """The model cannot be found, loaded or run."""


class SchemaError(TypedraftError, ValueError):
    """The schema or grammar is malformed, admits no value, or is too large."""


class ContextLengthError(TypedraftError, ValueError):
    """The prompt does not fit in the context or in the KV cache."""


class TruncatedError(TypedraftError):
    """Generation ended before the value was whole."""


class OutputValidationError(TypedraftError):
    """The output broke a rule that is checked after generation."""


class RequestTimeoutError(TypedraftError, TimeoutError):
    """The request ran past its `timeout`."""


class EngineClosedError(TypedraftError, RuntimeError):
    """The `LLM` was closed, or lost its processes or its server, before the request finished."""


class ToolError(TypedraftError):
    """For a tool to raise: the message goes back to the model, and the run goes on."""
