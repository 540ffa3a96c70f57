"""Every instruction set that runs here, against plain torch and against itself."""

import ctypes
import platform
from dataclasses import replace

import numpy as np
import pytest
import torch

from typedraft import ModelError
from typedraft.decoding import bitmask
from typedraft.decoding.spans import Row, Span
from typedraft.engine.executors.local import flatten
from typedraft.engine.kernels.cpu import abi
from typedraft.engine.kernels.cpu.native import NativeKernels
from typedraft.engine.kernels.interface import Attention, Linear, Norm
from typedraft.engine.kernels.reference import TorchKernels
from typedraft.engine.memory import untouched_zeros

ISAS = abi.usable_instruction_sets()
FORMATS = [
    (torch.float32, "fast", 2e-6),
    (torch.float16, "fast", 2e-6),
    (torch.bfloat16, "exact", 2e-6),
    (torch.bfloat16, "fast", 3e-4),
    (torch.bfloat16, "int8", 2e-2),
]


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def batch_of(tokens, masks=None):
    rows = [Row(i + 1, mask) for i, mask in enumerate([] if masks is None else masks)]
    batch = flatten([Span(tokens, 0, len(tokens), range(64), None, rows)], 16)
    return replace(batch, masks=np.array(masks)) if rows else batch


def relative_error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def test_the_native_kernels_were_built():
    wanted = abi.INSTRUCTION_SETS if platform.machine() == "x86_64" else ["portable"]
    assert [name for name in wanted if abi._path(name) is None] == []
    assert "portable" in ISAS


def test_a_structure_that_differs_from_the_builds_is_refused(monkeypatch):
    class Op(ctypes.Structure):
        _fields_ = (*abi.Op._fields_, ("added", ctypes.c_int64))

    monkeypatch.setattr(abi, "STRUCTURES", [Op])
    with pytest.raises(ModelError, match="built from other sources"):
        abi.load.__wrapped__("portable")


def test_what_the_native_kernels_lack_is_an_error():
    with pytest.raises(ModelError, match="head_dim 1024 is above"):
        attention(NativeKernels("portable", 1), Attention(1, 1, 1024), 4)


def mlp(kernels, dtype, precision, width, inner):
    """Embedding, a gated layer with its norm, and a linear one with bias and residual."""
    table = kernels.pack(randn(400, width), "exact")
    gate, up, down = (
        (randn(*shape, seed=seed) / 10).to(dtype)
        for seed, shape in enumerate([(inner, width), (inner, width), (width, inner)], 1)
    )
    gated = kernels.pack_gated(gate, up, precision)
    layer = Linear(kernels.pack(down, precision), randn(width, seed=4))
    norm = Norm(1 + randn(width, seed=5) / 10, 1e-5)

    def model():
        x = kernels.embed(table)
        return kernels.linear(kernels.gated(x, gated, norm), layer, residual=x)

    forward = kernels.compile(model, 400)
    return lambda tokens: forward(batch_of(tokens)).copy()


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(("dtype", "precision", "tolerance"), FORMATS)
@pytest.mark.parametrize(("width", "inner"), [(256, 384), (131, 77)])
def test_linear_layers_are_right_and_batch_invariant(
    isa, dtype, precision, tolerance, width, inner
):
    native = mlp(NativeKernels(isa, 3), dtype, precision, width, inner)
    tokens = list(range(333))
    whole = native(tokens)
    assert (
        relative_error(whole, mlp(TorchKernels(), dtype, "exact", width, inner)(tokens)) < tolerance
    )
    one_thread = mlp(NativeKernels(isa, 1), dtype, precision, width, inner)
    for count in [*range(1, 27), 145]:
        assert np.array_equal(one_thread(tokens[7 : 7 + count]), whole[7 : 7 + count])


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("precision", ["fast", "int8"])
def test_fixed_point_sums_cannot_overflow(isa, precision):
    """Parallel vectors are the worst case. Their size and spikiness must not matter."""
    rows = torch.cat([torch.ones(1, 256), torch.eye(256)[:1], randn(30, 256), torch.zeros(1, 256)])
    rows = torch.cat([rows * scale for scale in (1, -1.41, 1e-6, 1e6, 1.9921875)]).bfloat16()
    kernels = NativeKernels(isa, 1)
    table, layer = kernels.pack(rows, "exact"), Linear(kernels.pack(rows, precision))
    forward = kernels.compile(lambda: kernels.linear(kernels.embed(table), layer), len(rows))
    got, exact = forward(batch_of(range(len(rows)))), rows.double()
    norms = exact.norm(dim=1).numpy()
    assert (abs(got - (exact @ exact.T).numpy()) <= 5e-3 * np.outer(norms, norms)).all()


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_float_weights_lose_no_bit(isa, dtype):
    weights = (randn(50, 150) * torch.logspace(-8, 3, 150)).to(dtype)
    kernels = NativeKernels(isa, 2)
    table = kernels.pack(weights, "exact")
    forward = kernels.compile(lambda: kernels.embed(table), 50)
    assert np.array_equal(forward(batch_of(range(50))), weights.float().numpy())


@pytest.mark.parametrize("isa", ISAS)
def test_the_head_masks_and_is_unchanged_by_the_mask(isa):
    vocab, chance = 333, np.random.default_rng(0)
    sizes = [1, vocab, 3, 40, 1, vocab, 2] * 4
    masks = [bitmask.from_ids(chance.choice(vocab, size, replace=False), vocab) for size in sizes]

    def logits(kernels, masks):
        table = kernels.pack(randn(vocab, 96).bfloat16(), "exact")
        norm = Norm(torch.ones(96), 1e-6)
        model = lambda: kernels.head(kernels.select(kernels.embed(table)), table, norm)  # noqa: E731
        return kernels.compile(model, 64)(batch_of(range(len(masks)), masks)).copy()

    masked = logits(NativeKernels(isa, 2), masks)
    np.testing.assert_allclose(masked, logits(TorchKernels(), masks), atol=1e-4)
    full = logits(NativeKernels(isa, 2), [masks[1]] * len(masks))
    allowed = bitmask.to_flags(np.array(masks))[:, :vocab]
    assert np.array_equal(masked, np.where(allowed, full, -np.inf))


def attention(kernels, spec, block_size):
    """Returns a function from a step's (tokens, start, end, blocks) to its output."""
    width = (spec.heads + 2 * spec.kv_heads) * spec.head_dim
    table = kernels.pack(randn(300, width), "exact")
    shape = (400, spec.kv_heads * 2 * block_size * spec.head_dim)
    cache = torch.from_numpy(untouched_zeros(shape, np.float32))
    cache.fill_(torch.nan)  # stale content must never reach a result
    frequencies = 0.8 ** torch.arange(spec.head_dim // 2).float()
    forward = kernels.compile(
        lambda: kernels.attention(kernels.embed(table), kernels.rotary(frequencies), cache, spec),
        300,
    )
    return lambda *spans: forward(flatten([Span(*s, None) for s in spans], block_size)).copy()


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    ("spec", "block_size"),
    [
        (Attention(6, 2, 64), 16),
        (Attention(2, 2, 12), 4),
        (Attention(2, 2, 12, scale=0.9, softcap=2), 4),
        (Attention(7, 1, 80, window=37), 24),
        (Attention(4, 2, 128, None, *(Norm(1 + randn(128, seed=s) / 9, 1e-6) for s in (1, 2))), 32),
    ],
)
def test_attention_is_right_and_the_same_in_any_chunks(isa, spec, block_size):
    blocks = np.random.default_rng(0).permutation(400).tolist()
    long, short = (
        (list(range(150)), 0, 150, blocks[:40]),
        (list(range(200, 221)), 0, 21, blocks[40:50]),
    )
    whole = attention(NativeKernels(isa, 3), spec, block_size)(long, short)
    wanted = attention(TorchKernels(), spec, block_size)(long, short)
    np.testing.assert_allclose(whole, wanted, atol=2e-5)
    for size in (1, 5, 16, 67):
        step = attention(NativeKernels(isa, 1), spec, block_size)
        pieces = [
            step((long[0], at, min(at + size, 150), blocks[99:140])) for at in range(0, 150, size)
        ]
        assert np.array_equal(np.concatenate(pieces), whole[:150])
