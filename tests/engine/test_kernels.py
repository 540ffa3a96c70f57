"""Every instruction set that runs here, against plain torch and against itself."""

import ctypes
import platform
from dataclasses import replace

import gguf
import numpy as np
import pytest
from tiny_gguf import KEPT_TYPES, random_blocks

from typedraft import ModelError
from typedraft.decoding import bitmask
from typedraft.decoding.spans import Leaf, Row, Span
from typedraft.engine.executors.local import flatten
from typedraft.engine.kernels.cpu import abi
from typedraft.engine.kernels.cpu.native import NativeKernels
from typedraft.engine.kernels.interface import Attention, Linear, Norm, Outputs
from typedraft.engine.kernels.reference import TorchKernels
from typedraft.engine.kernels.stored import FLOAT_TYPES, Quantized

ISAS = abi.usable_instruction_sets()
FORMATS = [
    ("float32", "fast", 2e-6),
    ("float16", "fast", 2e-6),
    ("bfloat16", "exact", 2e-6),
    ("bfloat16", "fast", 3e-4),
    ("bfloat16", "int8", 2e-2),
    ("bfloat16", "int5", 0.08),
    ("bfloat16", "int4", 0.16),
]


def randn(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def quantized(kind, outputs, inputs):
    """With the weights that the `gguf` package reads from it."""
    blocks = random_blocks(kind, outputs, inputs)
    weights = gguf.dequantize(blocks.reshape(outputs, -1), gguf.GGMLQuantizationType[kind])
    return Quantized(kind, blocks, inputs // blocks.shape[1]), weights


def batch_of(tokens, masks=None):
    rows = [Row(i + 1, mask) for i, mask in enumerate([] if masks is None else masks)]
    batch = flatten([Span(tokens, 0, len(tokens), range(64), None, rows)], 16)
    return replace(batch, masks=np.array(masks)) if rows else batch


def compiled(kernels, model, max_tokens):
    forward = kernels.compile(lambda: Outputs(model()), max_tokens)
    return lambda batch: forward(batch).logits


def relative_error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def test_the_native_kernels_were_built():
    is_x86 = platform.machine() == "x86_64"
    wanted = [name for name in abi.INSTRUCTION_SETS if name.startswith("avx" if is_x86 else "neon")]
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
    table = kernels.pack([randn(400, width)], "exact")
    gate, up, down = (
        (randn(*shape, seed=seed) / 10).astype(FLOAT_TYPES[dtype])
        for seed, shape in enumerate([(inner, width), (inner, width), (width, inner)], 1)
    )
    gated = Linear(kernels.pack_gated(gate, up, precision))
    layer = Linear(kernels.pack([down], precision), kernels.vector(randn(width, seed=4)))
    norm = Norm(kernels.vector(1 + randn(width, seed=5) / 10), 1e-5)

    def model():
        x = kernels.embed(table)
        return kernels.linear(kernels.gated(x, gated, norm), layer, residual=x)

    forward = compiled(kernels, model, 400)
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


def product(kernels, rows, weights, precision):
    table, layer = kernels.pack([rows], "exact"), Linear(kernels.pack(weights, precision))
    forward = compiled(kernels, lambda: kernels.linear(kernels.embed(table), layer), len(rows))
    return lambda tokens=None: forward(batch_of(tokens or range(len(rows)))).copy()


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fast", 5e-3), ("int8", 5e-3), ("int4", 0.05)]
)
def test_integer_sums_cannot_overflow(isa, precision, tolerance):
    """Parallel vectors are the worst case. Their size and spikiness must not matter."""
    rows = np.vstack([np.ones(256), np.eye(256)[0], randn(30, 256), np.zeros(256)])
    scales = (1, -1.41, 1e-2, 1e4, 1.9921875)
    rows = np.vstack([rows * scale for scale in scales]).astype(FLOAT_TYPES["bfloat16"])
    got, exact = product(NativeKernels(isa, 1), rows, [rows], precision)(), rows.astype(float)
    norms = np.linalg.norm(exact, axis=1)
    assert (abs(got - exact @ exact.T) <= tolerance * np.outer(norms, norms)).all()


def read_back(isa, weights, precision):
    kernels, count = NativeKernels(isa, 2), weights.shape[0]
    table = kernels.pack([weights], precision)
    return compiled(kernels, lambda: kernels.embed(table), count)(batch_of(range(count))).copy()


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_float_weights_lose_no_bit(isa, dtype):
    weights = (randn(50, 150) * np.logspace(-8, 3, 150)).astype(FLOAT_TYPES[dtype])
    assert np.array_equal(read_back(isa, weights, "exact"), weights.astype(np.float32))


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("kind", KEPT_TYPES)
def test_a_gguf_type_keeps_its_weights_and_its_size_and_is_batch_invariant(isa, kind):
    stored, weights = quantized(kind, 96, 768)
    assert np.array_equal(read_back(isa, stored, "fast"), weights)
    [packed] = NativeKernels(isa, 1).pack([stored], "fast").parts
    assert packed.memory.nbytes < 1.05 * stored.blocks.nbytes
    rows = randn(150, 768)
    whole = product(NativeKernels(isa, 3), rows, [stored], "fast")()
    assert relative_error(whole, rows @ weights.T) < 0.008
    one_thread = product(NativeKernels(isa, 1), rows, [stored], "fast")
    for count in range(1, 27):
        assert np.array_equal(one_thread(range(7, 7 + count)), whole[7 : 7 + count])


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(("outputs", "tolerance"), [(64, 0.008), (40, 0.012)])
def test_one_layer_may_have_several_gguf_types(isa, outputs, tolerance):
    """Parts that do not fill their panels are stacked, and rounded once more to 8 bits."""
    stored, weights = zip(*(quantized(k, outputs, 256) for k in ("Q4_K", "Q6_K")), strict=True)
    got = product(NativeKernels(isa, 2), randn(9, 256), stored, "fast")()
    assert relative_error(got, randn(9, 256) @ np.vstack(weights).T) < tolerance


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("precision", ["int4", "int5", "int8"])
def test_a_product_uses_the_weights_that_were_stored_and_an_outlier_spoils_no_other_input(
    isa, precision
):
    """The outlier meets weights of zero, so all error is that of the inputs beside it."""
    weights, rows = randn(64, 600), randn(30, 600, seed=1)
    weights[:, :32], rows[:, 5] = 0, 40
    got = product(NativeKernels(isa, 2), rows, [weights], precision)()
    assert relative_error(got, rows @ read_back(isa, weights, precision).T) < 0.02


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("precision", ["int4", "int5", "int8"])
def test_the_largest_rotated_sums_are_exact(isa, precision):
    """One value in a group rotates to 32 of one size, which all get the most extreme code."""
    rows = np.zeros((64, 256), np.float32)
    rows[np.arange(32), np.arange(32)] = 1
    rows[32:] = -rows[:32]
    rows = np.tile(rows[:, :32], 8)
    got = product(NativeKernels(isa, 1), rows, [rows], precision)()
    np.testing.assert_allclose(got, rows @ read_back(isa, rows, precision).T, atol=1e-4)


def test_int4_rounds_better_than_llama_cpp():
    weights, kind = randn(64, 256), gguf.GGMLQuantizationType.Q4_0
    theirs = gguf.dequantize(gguf.quantize(weights, kind), kind)
    ours = read_back(ISAS[0], weights, "int4")
    assert relative_error(ours, weights) < relative_error(theirs, weights)


@pytest.mark.parametrize("isa", ISAS)
def test_the_head_masks_and_is_unchanged_by_the_mask(isa):
    vocab, chance = 333, np.random.default_rng(0)
    sizes = [1, vocab, 3, 40, 1, vocab, 2] * 4
    masks = [bitmask.from_ids(chance.choice(vocab, size, replace=False), vocab) for size in sizes]

    def logits(kernels, masks):
        table = kernels.pack([randn(vocab, 96)], "exact")
        norm = Norm(kernels.vector(np.ones(96)), 1e-6)
        model = lambda: kernels.head(kernels.select(kernels.embed(table)), Linear(table), norm)  # noqa: E731
        return compiled(kernels, model, 64)(batch_of(range(len(masks)), masks)).copy()

    masked = logits(NativeKernels(isa, 2), masks)
    np.testing.assert_allclose(masked, logits(TorchKernels(), masks), atol=1e-4)
    full = logits(NativeKernels(isa, 2), [masks[1]] * len(masks))
    allowed = bitmask.to_flags(np.array(masks))[:, :vocab]
    assert np.array_equal(masked, np.where(allowed, full, -np.inf))


def attention(kernels, spec, block_size):
    """Returns a function from a step's (tokens, start, end, blocks) to its output."""
    width = (spec.heads + 2 * spec.kv_heads) * spec.head_dim
    table = kernels.pack([randn(300, width)], "exact")
    shape = (400, spec.kv_heads * 2 * block_size * spec.head_dim)
    cache = kernels.pages(shape, kernels.cache_dtype)
    cache[:] = np.nan  # stale content must never reach a result
    frequencies = kernels.vector(0.8 ** np.arange(spec.head_dim // 2))
    if norm := spec.query_norm:
        norm = replace(norm, weight=kernels.vector(norm.weight))
        spec = replace(spec, query_norm=norm, key_norm=norm)
    forward = compiled(
        kernels,
        lambda: kernels.attention(kernels.embed(table), kernels.rotary(frequencies), cache, spec),
        300,
    )

    def step(*spans, leaves=()):
        return forward(flatten([Span(*s, None, leaves=leaves) for s in spans], block_size)).copy()

    return step


@pytest.mark.parametrize("isa", [*ISAS, "torch"])
@pytest.mark.parametrize("spec", [Attention(6, 2, 64), Attention(7, 1, 80, window=5, softcap=2)])
def test_a_leaf_is_computed_as_if_it_stood_in_the_draft(isa, spec):
    step = attention(TorchKernels() if isa == "torch" else NativeKernels(isa, 2), spec, 4)
    tokens, blocks = list(range(50)), list(range(20))
    leaves = [Leaf(200 + n, Row(at + 1, None)) for n, at in enumerate([31, 49, 31, 40, 32, 35])]
    step((tokens, 0, 30, blocks))
    found = step((tokens, 30, 50, blocks), leaves=leaves)
    wanted = [*step((tokens, 30, 50, blocks))]
    for leaf in leaves:
        path = [*tokens[: leaf.position], leaf.token]
        wanted.append(step((path, 30, len(path), blocks))[-1])
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5 * (isa == "torch"))


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    ("spec", "block_size"),
    [
        (Attention(6, 2, 64), 16),
        (Attention(2, 2, 12), 4),
        (Attention(2, 2, 12, scale=0.9, softcap=2), 4),
        (Attention(7, 1, 80, window=37), 24),
        (Attention(4, 2, 128, query_norm=Norm(1 + randn(128) / 9, 1e-6)), 32),
    ],
)
@pytest.mark.parametrize(
    ("cache", "tolerance"), [("float32", 2e-5), ("float16", 4e-3), ("bfloat16", 3e-2)]
)
def test_attention_is_right_and_the_same_in_any_chunks(isa, spec, block_size, cache, tolerance):
    blocks = np.random.default_rng(0).permutation(400).tolist()
    long, short = (
        (list(range(150)), 0, 150, blocks[:40]),
        (list(range(200, 221)), 0, 21, blocks[40:50]),
    )
    whole = attention(NativeKernels(isa, 3, cache), spec, block_size)(long, short)
    wanted = attention(TorchKernels(cache), spec, block_size)(long, short)
    np.testing.assert_allclose(whole, wanted, atol=tolerance)
    for size in (1, 5, 16, 67):
        step = attention(NativeKernels(isa, 1, cache), spec, block_size)
        pieces = [
            step((long[0], at, min(at + size, 150), blocks[99:140])) for at in range(0, 150, size)
        ]
        assert np.array_equal(np.concatenate(pieces), whole[:150])
