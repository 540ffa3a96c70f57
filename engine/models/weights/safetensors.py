"""Maps the tensors of a safetensors file. Its library would copy each one whole, or need torch."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from typedraft.decoding.errors import ModelError
from typedraft.engine.kernels.stored import FLOAT_TYPES, Array

TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_TEXT_MODEL = re.compile(
    r"(?<![^.])(?:language_model\.(?=model\.|lm_head)|(?<=model\.)(?:language|text)_model\.)"
)


class Place(NamedTuple):
    name: str
    path: Path
    offset: int
    kind: str
    shape: tuple[int, ...]

    def read(self) -> Array:
        if self.kind == "U8" and self.name.endswith(("_blocks", "_scales")):  # of MXFP4
            return np.asarray(np.memmap(self.path, np.uint8, "r", self.offset, self.shape))
        if self.kind not in TYPES and self.name != "d2t":  # a draft head's token ids
            raise ModelError(f"{self.name} is {self.kind}. Use the model's unquantized checkpoint.")
        dtype = (
            FLOAT_TYPES[TYPES[self.kind]] if self.kind in TYPES else f"<i{int(self.kind[1:]) // 8}"
        )
        return np.asarray(np.memmap(self.path, dtype, "r", self.offset, self.shape or (1,)))


def find_tensors(path: Path) -> dict[str, Place]:
    """A multimodal model's text weights get the names that they have in a text model."""
    try:
        with safe_open(path, "np"), path.open("rb") as file:  # which checks the header
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{path} is damaged ({error}). Fetch it again.") from error
    header.pop("__metadata__", None)
    return {
        _TEXT_MODEL.sub("", name): Place(
            name, path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"])
        )
        for name, entry in header.items()
    }
