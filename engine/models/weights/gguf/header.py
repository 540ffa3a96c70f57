"""Reads what a GGUF file says about itself. That takes seconds, so the result is cached."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from typedraft.decoding.errors import ModelError
from typedraft.engine.disk_cache import CacheEntry
from typedraft.engine.models.weights.files import TokenizerFiles
from typedraft.engine.models.weights.gguf.tokenizer import read_tokenizer

READER_VERSION = "2"
"""It changes with what this file or tokenizer.py makes of a header, which is cached."""


class Place(NamedTuple):
    part: int
    """Which of a split model's files."""
    offset: int
    kind: str
    shape: list[int]
    block_inputs: int
    block_bytes: int

    def split(self, rows: int) -> "tuple[Place, Place]":
        """A matrix's first rows, and the rest."""
        total, inputs = self.shape
        rest = self.offset + rows * inputs // self.block_inputs * self.block_bytes
        return self._replace(shape=[rows, inputs]), self._replace(
            offset=rest, shape=[total - rows, inputs]
        )


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Place]
    tokenizer: TokenizerFiles


def read_header(paths: list[Path]) -> Header:
    entry = CacheEntry(paths, "gguf header", READER_VERSION)
    if cached := entry.read():
        (metadata, tensors), [tokenizer] = cached
        places = {name: Place(*place) for name, place in tensors.items()}
        return Header(metadata, places, TokenizerFiles(**json.loads(tokenizer.tobytes())))
    header = _parse(paths)
    tokenizer = np.frombuffer(json.dumps(asdict(header.tokenizer)).encode(), np.uint8)
    entry.write([header.metadata, header.tensors], [tokenizer])
    return header


def _parse(paths: list[Path]) -> Header:
    import gguf

    metadata: dict[str, Any] = {}
    tensors: dict[str, Place] = {}
    for part, path in enumerate(paths):
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ModelError(f"{path} is not a GGUF file.")
        try:
            reader = gguf.GGUFReader(path)
            metadata = metadata or {key: field.contents() for key, field in reader.fields.items()}
        except (ValueError, LookupError, OverflowError, MemoryError) as error:
            raise ModelError(
                f"{path} is cut short or damaged, or has a type that llama.cpp lacks ({error})."
            ) from error
        if reader.byte_order != "I":
            raise ModelError(f"{path} is for big-endian machines.")
        for tensor in reader.tensors:
            if tensor.data_offset + tensor.n_bytes > path.stat().st_size:
                raise ModelError(f"{path} is cut short. Fetch it again.")
            kind, shape = tensor.tensor_type, tensor.shape.tolist()[::-1]
            sizes = gguf.GGML_QUANT_SIZES[kind]
            tensors[tensor.name] = Place(part, int(tensor.data_offset), kind.name, shape, *sizes)
    if metadata.get("split.count", 1) > len(paths):
        raise ModelError(f"{paths[0]} is one part of a split model, and needs its original name.")
    if "token_embd.weight" not in tensors or "tokenizer.ggml.tokens" not in metadata:
        claim = metadata.get("general.type") or metadata.get("general.architecture")
        raise ModelError(f"{paths[0]} holds no whole language model. It says that it is: {claim}.")
    others = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")}
    return Header(others, tensors, read_tokenizer(str(paths[0]), metadata))
