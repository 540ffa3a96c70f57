"""Typed, validated values from a local LLM."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typedraft._agent import Agent
    from typedraft._connect import connect
    from typedraft._constraint import Constraint
    from typedraft._default import generate
    from typedraft._llm import LLM
    from typedraft._result import Partial, Result
    from typedraft._tools import Tool, ToolCall
    from typedraft._transcript import AgentEvent, AgentRun
    from typedraft.decoding.errors import (
        ConfigError,
        ContextLengthError,
        EngineClosedError,
        ModelError,
        OutputValidationError,
        RequestTimeoutError,
        SchemaError,
        ToolError,
        TruncatedError,
        TypedraftError,
    )
    from typedraft.decoding.params import SamplingParams
    from typedraft.draft_models.config import Proposer, SpeculativeConfig
    from typedraft.grammars.specs import Choice, Grammar, Regex, StructuralTags, Tag, Tagged

__all__ = [
    "LLM",
    "Agent",
    "AgentEvent",
    "AgentRun",
    "Choice",
    "ConfigError",
    "Constraint",
    "ContextLengthError",
    "EngineClosedError",
    "Grammar",
    "ModelError",
    "OutputValidationError",
    "Partial",
    "Proposer",
    "Regex",
    "RequestTimeoutError",
    "Result",
    "SamplingParams",
    "SchemaError",
    "SpeculativeConfig",
    "StructuralTags",
    "Tag",
    "Tagged",
    "Tool",
    "ToolCall",
    "ToolError",
    "TruncatedError",
    "TypedraftError",
    "connect",
    "generate",
]
__version__ = "0.1.0"

# This module is the parent of every other, so it imports none of them until a name is used.
_HOMES = {
    "_agent": ["Agent"],
    "_connect": ["connect"],
    "_constraint": ["Constraint"],
    "_default": ["generate"],
    "_llm": ["LLM"],
    "_result": ["Partial", "Result"],
    "_tools": ["Tool", "ToolCall"],
    "_transcript": ["AgentEvent", "AgentRun"],
    "decoding.errors": [name for name in __all__ if name.endswith("Error")],
    "decoding.params": ["SamplingParams"],
    "draft_models.config": ["Proposer", "SpeculativeConfig"],
    "grammars.specs": ["Choice", "Grammar", "Regex", "StructuralTags", "Tag", "Tagged"],
}

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
