"""The number format of a matrix, by its role in the model."""

from typing import Literal, TypeAlias

from typedraft.engine.kernels.interface import Precision

Role: TypeAlias = Literal["body", "sensitive", "gate"]
"""A sensitive matrix is one of the few whose errors cost the most perplexity. A gate is a small
one that routes or decays other values."""

PRECISIONS: dict[Precision, dict[Role, Precision]] = {
    "exact": {"body": "exact", "sensitive": "exact", "gate": "exact"},
    "fast": {"body": "fast", "sensitive": "fast", "gate": "fast"},
    "int8": {"body": "int8", "sensitive": "int8", "gate": "fast"},
    "int4": {"body": "int4", "sensitive": "int5", "gate": "fast"},
}
"""By the precision that was asked for."""
