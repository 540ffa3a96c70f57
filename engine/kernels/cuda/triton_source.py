"""The Triton kernels. launch.py launches them.

A layer's cache is [blocks, kv_heads, 2, block_size, head_dim], with `block_stride` between blocks.
"""

# Triton reads parameter annotations as types of its own, so pointers and numbers have none.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def rms_norm(x, weight, out, width, epsilon, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + columns
    row = tl.load(x + at, columns < width, other=0).to(tl.float32)
    scale = 1 / tl.sqrt(tl.sum(row * row, 0) / width + epsilon)
    tl.store(out + at, row * scale * tl.load(weight + columns, columns < width), columns < width)


@triton.jit
def gate_times(gate_up, out, width, GELU: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * row * width + columns, columns < width).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * width + columns, columns < width).to(tl.float32)
    steepened = 1.5957691216 * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    tl.store(out + row * width + columns, gate * tl.sigmoid(steepened) * up, columns < width)


@triton.jit
def _normed(x, weights, epsilon, DIM: tl.constexpr):
    return x * weights / tl.sqrt(tl.sum(x * x, 0) / DIM + epsilon)


@triton.jit
def rotate_and_write(
    qkv,
    angles,
    query_norm,
    key_norm,
    value_norm,
    slots,
    queries,
    cache,
    block_stride,
    epsilon,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    NORMS: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    """One program for each token and each of its query and key heads. Padding has the slot -1.

    RoPE turns dimension i with i + PAIRS.
    """
    token, head = tl.program_id(0), tl.program_id(1)
    lanes = tl.arange(0, DIM_BLOCK)
    used, turned = lanes < DIM, lanes < 2 * PAIRS
    partners = tl.where(turned, tl.where(lanes < PAIRS, lanes + PAIRS, lanes - PAIRS), lanes)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM
    own = tl.load(source + lanes, used, other=0).to(tl.float32)
    partner = tl.load(source + partners, used, other=0).to(tl.float32)
    if NORMS:
        weights = query_norm if head < HEADS else key_norm
        own = _normed(own, tl.load(weights + lanes, used), epsilon, DIM)
        partner = _normed(partner, tl.load(weights + partners, used), epsilon, DIM)
    if PAIRS > 0:
        pair = angles + token * 2 * PAIRS + tl.minimum(lanes, partners)
        cos, sin = tl.load(pair, turned, other=1), tl.load(pair + PAIRS, turned, other=0)
        own = own * cos + partner * tl.where(lanes < PAIRS, -sin, sin)
    slot = tl.load(slots + token).to(tl.int64)
    if head < HEADS:
        tl.store(queries + (token * HEADS + head) * DIM + lanes, own, used)
    elif slot >= 0:
        row = (head - HEADS) * 2 * BLOCK_SIZE + slot % BLOCK_SIZE
        key = cache + slot // BLOCK_SIZE * block_stride + row * DIM + lanes
        value = tl.load(source + KV_HEADS * DIM + lanes, used, other=0).to(tl.float32)
        if VALUE_NORM:
            value = _normed(value, tl.load(value_norm + lanes, used), epsilon, DIM)
        tl.store(key, own, used)
        tl.store(key + BLOCK_SIZE * DIM, value, used)


@triton.jit
def paged_attention(
    queries,
    cache,
    tiles,
    block_tables,
    positions,
    horizons,
    sinks,
    out,
    log_sums,
    block_stride,
    scale,
    softcap,
    window,
    chunk,
    SINKS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CAPPED: tl.constexpr,
    SPLIT: tl.constexpr,
    TILE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    """One program for up to TILE tokens of a span, TILE_HEADS query heads that share their keys,
    and one share of the keys. Prefill chunks, decodes and drafts differ only in their tiles."""
    tile = tiles + 4 * tl.program_id(0)
    first, count, table = tl.load(tile), tl.load(tile + 1), block_tables + tl.load(tile + 2)
    if count > 0:
        parts: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
        kv_head, split, splits = tl.program_id(1) // parts, tl.program_id(2), tl.num_programs(2)
        rows, lanes = tl.arange(0, TILE * TILE_HEADS), tl.arange(0, DIM_BLOCK)
        member = tl.program_id(1) % parts * TILE_HEADS + rows % TILE_HEADS
        real = (rows // TILE_HEADS < count) & (member < GROUP)
        row = (first + rows // TILE_HEADS) * HEADS + kv_head * GROUP + member
        in_row = real[:, None] & (lanes < DIM)[None, :]
        query = tl.load(queries + row[:, None] * DIM + lanes[None, :], in_row, other=0)

        start = tl.load(tile + 3)
        own = start + rows // TILE_HEADS
        position = tl.load(positions + first + rows // TILE_HEADS, real, other=start)
        horizon = tl.load(horizons + first + rows // TILE_HEADS, real, other=start)
        lowest = tl.maximum(position - window + 1, position // chunk * chunk)
        earliest, last = tl.min(lowest, 0), tl.maximum(start + count, tl.max(horizon, 0) + 1)
        share = tl.cdiv(tl.cdiv(last - earliest, splits), KEYS) * KEYS
        begin = earliest + split * share
        end = tl.minimum(begin + share, last)

        # A finite floor keeps a row that sees no key in this share free of NaN.
        peak = tl.full([TILE * TILE_HEADS], -1e30, tl.float32)
        total = tl.zeros([TILE * TILE_HEADS], tl.float32)
        summed = tl.zeros([TILE * TILE_HEADS, DIM_BLOCK], tl.float32)
        if SINKS:  # noqa: SIM102 (only the outer one is settled at compile time)
            if split == 0:
                peak = tl.load(sinks + kv_head * GROUP + member, real, other=0)
                total += 1
        for offset in range(begin, end, KEYS):
            seen = offset + tl.arange(0, KEYS)
            block = tl.load(table + seen // BLOCK_SIZE, seen < end, other=0).to(tl.int64)
            at = block * block_stride + (kv_head * 2 * BLOCK_SIZE + seen % BLOCK_SIZE) * DIM
            stored = cache + at[:, None] + lanes[None, :]
            in_key = (seen < end)[:, None] & (lanes < DIM)[None, :]
            key = tl.load(stored, in_key, other=0).to(query.dtype)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
            if CAPPED:
                scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
            visible = (seen[None, :] >= lowest[:, None]) & (seen[None, :] <= horizon[:, None])
            visible = visible & (seen[None, :] != position[:, None]) | (
                own[:, None] == seen[None, :]
            )
            scores = tl.where(visible & (seen < end)[None, :], scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, fading = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            value = tl.load(stored + BLOCK_SIZE * DIM, in_key, other=0).to(query.dtype)
            added = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
            summed = summed * fading[:, None] + added
            total, peak = total * fading + tl.sum(weights, 1), higher

        total = tl.maximum(total, 1e-30)
        place = row * splits + split
        tl.store(out + place[:, None] * DIM + lanes[None, :], summed / total[:, None], in_row)
        if SPLIT:
            tl.store(log_sums + place, peak + tl.log(total), real)


@triton.jit
def join_splits(
    parts, log_sums, out, DIM: tl.constexpr, SPLITS: tl.constexpr, DIM_BLOCK: tl.constexpr
):
    row, lanes = tl.program_id(0), tl.arange(0, DIM_BLOCK)
    places = row * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_sums + places)
    weights = tl.exp(logs - tl.max(logs, 0))
    values = tl.load(
        parts + places[:, None] * DIM + lanes[None, :], (lanes < DIM)[None, :], other=0
    )
    joined = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + row * DIM + lanes, joined, lanes < DIM)


@triton.jit
def apply_bitmask(logits, masks, out, vocab_size, words, BLOCK: tl.constexpr):
    row, tokens = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = tokens < vocab_size
    allowed = (tl.load(masks + row * words + tokens // 32, real, other=0) >> (tokens % 32)) & 1
    values = tl.load(logits + row * vocab_size + tokens, real).to(tl.float32)
    tl.store(out + row * vocab_size + tokens, tl.where(allowed == 1, values, float("-inf")), real)


@triton.jit
def _mixed(bits):
    bits = (bits ^ (bits >> 16)) * tl.full([], 0x85EBCA6B, tl.uint32)
    bits = (bits ^ (bits >> 13)) * tl.full([], 0xC2B2AE35, tl.uint32)
    return bits ^ (bits >> 16)


@triton.jit
def _exponential(bits):
    """-log(u), for u = (bits + 0.5) / 2**32. Near 1, float32 holds only 1 - u exactly enough."""
    uniform = (bits.to(tl.float32) + 0.5) * (1 / 4294967296)
    rest = ((bits ^ tl.full([], 0xFFFFFFFF, tl.uint32)).to(tl.float32) + 0.5) * (1 / 4294967296)
    series = rest * (1 + rest * (1 / 2 + rest * (1 / 3 + rest * (1 / 4 + rest / 5))))
    return tl.where(rest < 1 / 16, series, -tl.log(uniform))


@triton.jit
def sample_stretch(logits, settings, out, vocab_size, BLOCK: tl.constexpr):
    """Gumbel-max over one stretch of a row, with the noise of decoding/noise.py.

    A row's settings are its two key words, its temperature and the lowest logit that may be picked.
    Out go the best score, its token and its logit, then the highest logit, its token, and the sum
    of exp(logit - highest).
    """
    row, base = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    tokens, own = base + tl.arange(0, BLOCK), settings + 4 * row
    values = tl.load(logits + row * vocab_size + tokens, tokens < vocab_size, other=float("-inf"))
    scores, temperature = values, tl.load(own + 2).to(tl.float32)
    if temperature > 0:
        bits = _mixed(tokens.to(tl.uint32) ^ tl.load(own).to(tl.uint32))
        bits = _mixed(bits ^ tl.load(own + 1).to(tl.uint32))
        kept = tl.where(values >= tl.load(own + 3).to(tl.float32), values, float("-inf"))
        scores = kept / temperature - tl.log(_exponential(bits))
    best, highest = tl.argmax(scores, 0), tl.max(values, 0)
    found = out + (row * tl.num_programs(1) + tl.program_id(1)) * 6
    tl.store(found, tl.max(scores, 0))
    tl.store(found + 1, base + best)
    tl.store(found + 2, tl.sum(tl.where(tokens == base + best, values, 0), 0))
    tl.store(found + 3, highest)
    tl.store(found + 4, base + tl.argmax(values, 0))
    tl.store(found + 5, tl.sum(tl.exp(values - tl.maximum(highest, -1e30)), 0))
