"""From what a user calls a model to its files."""

import math
import os
import re
from pathlib import Path

from typedraft.engine.models.weights.checkpoint import Checkpoint
from typedraft.engine.models.weights.files import ModelFiles
from typedraft.engine.models.weights.gguf.file import GgufFile
from typedraft.engine.models.weights.hub import find_gguf


def find_model(
    model: str | os.PathLike[str],
    revision: str | None = None,
    *,
    trust_remote_code: bool = False,
    room: float = math.inf,
) -> ModelFiles:
    """A GGUF file of more than `room` bytes is not downloaded."""
    name, path = os.fspath(model), Path(model).expanduser()
    if not path.is_dir():
        if path.is_file() or path.suffix.lower() == ".gguf":
            return GgufFile(name, path)
        if tagged := re.fullmatch(r"([\w.-]+/[\w.-]+):([\w.-]+)", name):
            return GgufFile(name, find_gguf(tagged[1], tagged[2], revision, room))
    return Checkpoint(model, revision, trust_remote_code=trust_remote_code)
