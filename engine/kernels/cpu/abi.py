"""Loads the native libraries, and mirrors csrc/abi.h."""

import ctypes
import functools
import importlib.util
from ctypes import POINTER, Structure, c_char_p, c_double, c_int, c_int64, c_void_p
from enum import IntEnum
from typing import Any

from typedraft.decoding.errors import ModelError

INSTRUCTION_SETS = ("avx512_vnni", "avx512", "avx_vnni", "avx2", "portable")
"""Fastest first."""
PANEL = 32
MAX_HEAD_DIM = 256

Format = IntEnum("Format", ["FLOAT32", "FLOAT16", "BFLOAT16", "FIXED12", "FIXED8"], start=0)
Kind = IntEnum(
    "Kind", ["EMBED", "ROTARY", "SELECT", "LINEAR", "GATED", "HEAD", "ATTENTION"], start=0
)


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, ctype) for ctype, names in groups for name in names.split()]


class Matrix(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "format outputs inputs"))


class Batch(Structure):
    _fields_ = _fields(
        (c_int64, "tokens spans logit_count table_width mask_words"),
        (c_void_p, "token_ids positions slots query_starts block_tables logit_rows masks"),
    )


class Attention(Structure):
    _fields_ = _fields(
        (c_void_p, "cache"),
        (c_int64, "block_stride block_size heads kv_heads head_dim window"),
        (c_double, "scale softcap"),
        (c_void_p, "query_norm key_norm"),
    )


class Rows(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "stride"))


class Op(Structure):
    _fields_ = _fields(
        (c_int64, "kind selected"),
        (Rows, "input output extra"),
        (Matrix, "matrix"),
        (c_void_p, "norm bias"),
        (c_double, "epsilon"),
        (c_void_p, "frequencies"),
        (Attention, "attention"),
    )


STRUCTURES = (Matrix, Batch, Attention, Rows, Op)
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "td_size_of": (c_int64, [c_char_p]),
    "td_supports": (c_int, [c_char_p]),
    "td_open": (c_void_p, [c_int]),
    "td_close": (None, [c_void_p]),
    "td_packed_bytes": (c_int64, [POINTER(Matrix)]),
    "td_pack": (None, [c_void_p, POINTER(Matrix), POINTER(Matrix)]),
    "td_run": (None, [c_void_p, POINTER(Op), c_int64, POINTER(Batch)]),
}


def _path(instruction_set: str) -> str | None:
    spec = importlib.util.find_spec(f"{__package__}._{instruction_set}")
    return spec.origin if spec else None


@functools.cache
def load(instruction_set: str) -> ctypes.CDLL:
    library = ctypes.CDLL(_path(instruction_set))
    stale = ModelError(
        f"The {instruction_set} kernels were built from other sources. Install typedraft again."
    )
    for name, (result, arguments) in _SIGNATURES.items():
        if (function := getattr(library, name, None)) is None:
            raise stale
        function.restype, function.argtypes = result, arguments
    if any(library.td_size_of(s.__name__.encode()) != ctypes.sizeof(s) for s in STRUCTURES):
        raise stale
    return library


def usable_instruction_sets() -> list[str]:
    """Those that were built and that this processor runs, fastest first."""
    built = [name for name in INSTRUCTION_SETS if _path(name)]
    if "portable" not in built:
        return []
    return [name for name in built if load("portable").td_supports(name.encode())]
