"""Typed, validated values from a local LLM."""

import importlib
import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typedraft._agents.agent import Agent
    from typedraft._agents.default_policy import DefaultPolicy
    from typedraft._agents.mcp import MCPTools
    from typedraft._agents.policy import Policy, PolicyTurn
    from typedraft._agents.run import AgentEvent, AgentRun, AgentTurn, Intervention
    from typedraft._calls.result import Partial, Result
    from typedraft._default import generate
    from typedraft._documents.document import Document
    from typedraft._documents.read import read
    from typedraft._documents.source import Source
    from typedraft._jobs.frames import to_pandas
    from typedraft._learning.learn import learn
    from typedraft._llm import LLM
    from typedraft._remote.connect import connect
    from typedraft._schemas.annotations import Seen, Verbatim
    from typedraft._schemas.constraint import Constraint
    from typedraft._tools.call import ToolCall
    from typedraft._tools.context import Context
    from typedraft._tools.tool import Tool, read_only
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
    from typedraft.decoding.sampler import TokenLogprob
    from typedraft.draft_models.config import Proposer, SpeculativeConfig
    from typedraft.engine.request import Stats, Usage
    from typedraft.grammars.specs import Choice, Grammar, Regex, StructuralTags, Tag, Tagged

__all__ = [
    "LLM",
    "Agent",
    "AgentEvent",
    "AgentRun",
    "AgentTurn",
    "Choice",
    "ConfigError",
    "Constraint",
    "Context",
    "ContextLengthError",
    "DefaultPolicy",
    "Document",
    "EngineClosedError",
    "Grammar",
    "Intervention",
    "MCPTools",
    "ModelError",
    "OutputValidationError",
    "Partial",
    "Policy",
    "PolicyTurn",
    "Proposer",
    "Regex",
    "RequestTimeoutError",
    "Result",
    "SamplingParams",
    "SchemaError",
    "Seen",
    "Source",
    "SpeculativeConfig",
    "Stats",
    "StructuralTags",
    "Tag",
    "Tagged",
    "TokenLogprob",
    "Tool",
    "ToolCall",
    "ToolError",
    "TruncatedError",
    "TypedraftError",
    "Usage",
    "Verbatim",
    "connect",
    "generate",
    "learn",
    "read",
    "read_only",
    "to_pandas",
]
__version__ = "0.1.0"

logging.getLogger(__name__).addHandler(logging.NullHandler())  # quiet, until the program says so

# This module is the parent of every other, so it imports none of them until a name is used.
_HOMES = {
    "_agents.agent": ["Agent"],
    "_agents.mcp": ["MCPTools"],
    "_tools.context": ["Context"],
    "_remote.connect": ["connect"],
    "_schemas.constraint": ["Constraint"],
    "_default": ["generate"],
    "_learning.learn": ["learn"],
    "_jobs.frames": ["to_pandas"],
    "_documents.document": ["Document"],
    "_documents.read": ["read"],
    "_llm": ["LLM"],
    "_calls.result": ["Partial", "Result"],
    "_documents.source": ["Source"],
    "_schemas.annotations": ["Seen", "Verbatim"],
    "_tools.call": ["ToolCall"],
    "_tools.tool": ["Tool", "read_only"],
    "_agents.policy": ["Policy", "PolicyTurn"],
    "_agents.default_policy": ["DefaultPolicy"],
    "decoding.sampler": ["TokenLogprob"],
    "engine.request": ["Stats", "Usage"],
    "_agents.run": ["AgentEvent", "AgentRun", "AgentTurn", "Intervention"],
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
