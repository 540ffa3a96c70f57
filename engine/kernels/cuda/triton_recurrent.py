"""The Triton kernels of short convolutions, delta nets and Mamba-2, as in csrc/recurrent.h.

A layer's cache is [blocks, block_size, width], with `block_stride` between blocks.
Scalar conditions are branches: Triton 3.9's interpreter cannot broadcast one into a mask.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def write_rows(x, slots, cache, block_stride, width, BLOCK_SIZE: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + token).to(tl.int64)
    to = cache + slot // BLOCK_SIZE * block_stride + slot % BLOCK_SIZE * width + columns
    used = columns < width
    if slot >= 0:
        tl.store(to, tl.load(x + token * width + columns, used), used)


@triton.jit
def _row_at(position, table, block_stride, width, BLOCK_SIZE: tl.constexpr):
    block = tl.load(table + position // BLOCK_SIZE).to(tl.int64)
    return block * block_stride + position % BLOCK_SIZE * width


@triton.jit
def _convolved(
    cache,
    table,
    position,
    columns,
    used,
    taps,
    block_stride,
    width,
    channels,
    TAPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    total = tl.zeros(columns.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        seen = position - (TAPS - 1 - tap)
        if seen >= 0:
            row = _row_at(seen, table, block_stride, width, BLOCK_SIZE)
            x = tl.load(cache + row + columns, used, other=0).to(tl.float32)
            total += x * tl.load(taps + tap * channels + columns, used, other=0)
    return total


@triton.jit
def convolve(
    cache,
    tiles,
    block_tables,
    positions,
    taps,
    out,
    block_stride,
    width,
    TAPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program for a tile of a span's tokens, and BLOCK columns."""
    tile, columns = tiles + 4 * tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first, table, used = tl.load(tile), block_tables + tl.load(tile + 2), columns < width
    for token in range(first, first + tl.load(tile + 1)):
        position = tl.load(positions + token)
        mixed = _convolved(
            cache,
            table,
            position,
            columns,
            used,
            taps,
            block_stride,
            width,
            width,
            TAPS,
            BLOCK_SIZE,
        )
        tl.store(out + token * width + columns, mixed, used)


@triton.jit
def scan_head(
    cache,
    scans,
    block_tables,
    positions,
    taps,
    bias,
    decay_rates,
    time_bias,
    norm_or_skips,
    states,
    out,
    block_stride,
    state_stride,
    epsilon,
    MAMBA: tl.constexpr,
    BIASED: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    TILED: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    """One program for each span and value head, with that head's state in registers."""
    scan, head = scans + 6 * tl.program_id(0), tl.program_id(1)
    slot, folded, kept = tl.load(scan).to(tl.int64), tl.load(scan + 1), tl.load(scan + 2)
    first, count, table = tl.load(scan + 3), tl.load(scan + 4), block_tables + tl.load(scan + 5)
    channels: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
    width: tl.constexpr = channels + (1 if MAMBA else 2) * HEADS
    key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
    rows, lanes = tl.arange(0, KEY_BLOCK), tl.arange(0, DIM_BLOCK)
    in_key, in_value = rows < KEY_DIM, lanes < DIM
    in_state = in_key[:, None] & in_value[None, :]
    saved = states + slot * state_stride + (head * KEY_DIM + rows[:, None]) * DIM + lanes[None, :]
    state = tl.zeros((KEY_BLOCK, DIM_BLOCK), tl.float32)
    if folded > 0:
        state = tl.load(saved, in_state, other=0)
    start = tl.load(positions + first)
    for position in range(folded, start + count):
        query = _convolved(
            cache, table, position, key_head * KEY_DIM + rows, in_key,
            taps, block_stride, width, channels, TAPS, BLOCK_SIZE,
        )  # fmt: skip
        key = _convolved(
            cache, table, position, (KEY_HEADS + key_head) * KEY_DIM + rows, in_key,
            taps, block_stride, width, channels, TAPS, BLOCK_SIZE,
        )  # fmt: skip
        value = _convolved(
            cache, table, position, 2 * KEY_HEADS * KEY_DIM + head * DIM + lanes, in_value,
            taps, block_stride, width, channels, TAPS, BLOCK_SIZE,
        )  # fmt: skip
        if BIASED:
            query += tl.load(bias + key_head * KEY_DIM + rows, in_key, other=0)
            key += tl.load(bias + (KEY_HEADS + key_head) * KEY_DIM + rows, in_key, other=0)
            value += tl.load(bias + 2 * KEY_HEADS * KEY_DIM + head * DIM + lanes, in_value, other=0)
        query *= tl.sigmoid(query)
        key *= tl.sigmoid(key)
        value *= tl.sigmoid(value)
        gates = cache + _row_at(position, table, block_stride, width, BLOCK_SIZE) + head
        time = tl.load(gates + width - HEADS).to(tl.float32) + tl.load(time_bias + head)
        time = tl.maximum(time, 0) + tl.log(1 + tl.exp(-tl.abs(time)))  # softplus
        state *= tl.exp(-tl.load(decay_rates + head) * time)
        if MAMBA:
            change = value * time
        else:
            query /= tl.sqrt((tl.sum(query * query, 0) + 1e-6) * KEY_DIM)
            key /= tl.sqrt(tl.sum(key * key, 0) + 1e-6)
            strength = tl.sigmoid(tl.load(gates + channels).to(tl.float32))
            change = (value - tl.sum(state * key[:, None], 0)) * strength
        state += key[:, None] * change[None, :]
        if (slot >= 0) & (position + 1 == kept):
            tl.store(saved, state, in_state)
        if position >= start:
            read = tl.sum(state * query[:, None], 0)
            if MAMBA:
                read += value * tl.load(norm_or_skips + head)
            else:
                scale = tl.load(norm_or_skips + lanes, in_value, other=0)
                read *= scale / tl.sqrt(tl.sum(read * read, 0) / DIM + epsilon)
            tl.store(
                out + ((first + position - start) * HEADS + head) * DIM + lanes, read, in_value
            )
