"""Loads the native libraries, and mirrors csrc/abi.h."""

import ctypes
import functools
import hashlib
import importlib.util
from ctypes import POINTER, Structure, c_char_p, c_double, c_int, c_int64, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any

from typedraft.decoding.errors import ModelError

INSTRUCTION_SETS = (
    "avx512_vnni",
    "avx512",
    "avx_vnni",
    "avx2",
    "neon_i8mm",
    "neon_dot",
    "portable",
)
"""Fastest first."""
PANEL = 32
MAX_HEAD_DIM = 512

Format = IntEnum(
    "Format",
    "FLOAT32 FLOAT16 BFLOAT16 FIXED12 FIXED8 ROTATED4 ROTATED5 ROTATED8"
    " Q4_0 Q4_K Q5_0 Q5_K Q6_K Q8_0 IQ4_NL IQ4_XS MXFP4",
    start=0,
)
Kind = IntEnum(
    "Kind",
    "EMBED ROTARY SELECT LINEAR GATED HEAD ATTENTION ADD MULTIPLY EXPERTS CONVOLVE SCAN"
    " LAYER_NORM PICTURES",
    start=0,
)
ACTIVATIONS = ("identity", "silu", "gelu", "sigmoid", "exact_gelu", "squared_relu", "clamped")


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, ctype) for ctype, names in groups for name in names.split()]


class Matrix(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "format outputs inputs"))


class Batch(Structure):
    _fields_ = _fields(
        (c_int64, "tokens spans logit_count table_width mask_words"),
        (c_void_p, "token_ids positions slots query_starts block_tables logit_rows masks"),
        (c_void_p, "scans adapters horizons rope_positions picture_indices picture_rows"),
    )


class Cache(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "format block_stride block_size"))


class Attention(Structure):
    _fields_ = _fields(
        (c_int64, "heads kv_heads head_dim window chunk shares_keys"),
        (c_double, "scale softcap growth"),
        (c_int64, "growth_period growth_offset"),
        (c_void_p, "query_norm key_norm value_norm sinks"),
    )


class Recurrence(Structure):
    _fields_ = _fields(
        (c_void_p, "taps"),
        (c_int64, "tap_count key_heads value_heads key_dim value_dim tiled"),
        (c_void_p, "decay_rates time_bias skips states"),
        (c_int64, "state_stride"),
    )


class Experts(Structure):
    _fields_ = _fields(
        (POINTER(Matrix), "gate_up down"),
        (c_int64, "count chosen gated sigmoid renormalise weighs_inputs"),
        (c_double, "epsilon"),
        (c_void_p, "scales choice_bias"),
        (POINTER(c_void_p), "gate_up_biases down_biases"),
    )


class LowRank(Structure):
    _fields_ = _fields((c_int64, "format rank"), (c_void_p, "down up scales first_ranks offsets"))


class Rows(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "stride width"))


class Op(Structure):
    _fields_ = _fields(
        (c_int64, "kind selected"),
        (Rows, "input output extra"),
        (Matrix, "matrix"),
        (POINTER(LowRank), "loras"),
        (c_void_p, "norm bias"),
        (c_double, "epsilon"),
        (c_int64, "activation"),
        (c_double, "scale"),
        (c_int64, "groups part parts"),
        (c_void_p, "frequencies axes"),
        (Cache, "cache"),
        (Attention, "attention"),
        (Recurrence, "recurrence"),
        (Experts, "experts"),
    )


STRUCTURES = (Matrix, Batch, Cache, Attention, Recurrence, Experts, LowRank, Rows, Op)
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "td_size_of": (c_int64, [c_char_p]),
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


def build_digest(instruction_set: str) -> str:
    return hashlib.sha256(Path(_path(instruction_set) or "").read_bytes()).hexdigest()


def lacks_a_build() -> bool:
    """Whether this processor runs an instruction set whose library is missing."""
    return any(not _path(name) and _is_supported(name) for name in INSTRUCTION_SETS)


def usable_instruction_sets() -> list[str]:
    """Those that were built and that this processor runs, fastest first."""
    return [name for name in INSTRUCTION_SETS if _path(name) and _is_supported(name)]


@functools.cache
def _is_supported(instruction_set: str) -> bool:
    probe = _path("processor")
    return bool(probe and ctypes.CDLL(probe).td_supports(instruction_set.encode()))
