"""Counter-based Gumbel noise: a pure function of the request's key, the position and the token."""

import hashlib

import numpy as np
from numpy.typing import NDArray

LOWEST = -3.2
HIGHEST = 22.9
"""The range of the noise, which 32 random bits bound."""


def noise_key(seed: int, sample: int, attempt: int) -> bytes:
    return f"{seed}/{sample}/{attempt}".encode()


def position_key(key: bytes, position: int) -> NDArray[np.uint32]:
    digest = hashlib.blake2b(b"%s/%d" % (key, position), digest_size=8).digest()
    return np.frombuffer(digest, "<u4")


def gumbel(key: bytes, position: int, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    bits = tokens.astype(np.uint32)
    # Two keyed rounds of MurmurHash3's finaliser. The Triton sampler does the same.
    for word in position_key(key, position):
        bits ^= word
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            bits ^= bits >> shift
            bits *= np.uint32(factor)
        bits ^= bits >> 16
    noise: NDArray[np.float64] = -np.log(-np.log((bits + 0.5) * 2.0**-32))
    return noise
