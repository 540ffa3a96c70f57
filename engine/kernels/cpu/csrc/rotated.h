// The formats that weights are quantized to at load. Unlike GGUF's, they let a product stay in
// integers for a whole block of 256 inputs, so that nearly every instruction is a dot product.
//
//     rotated weight = block's scale * group's multiplier * (code - ZERO)
//
// A multiplier is so small that the last two terms fit in a byte. Activations too have one scale
// for a block, which an outlier would ruin. So each group of 32 inputs is rotated, in weights and
// in activations alike: that keeps their products, and spreads an outlier over its group.
//
// A block is a bfloat16 scale for each column, each group's multipliers, and then each group's
// codes in the lines of codes.h.
#pragma once

#include "codes.h"

// The Walsh-Hadamard transform of a group, which is its own inverse.
INLINE void rotate_group(const float* from, float* to) {
  constexpr int VECTORS = GROUP / LANES;
  Floats x[VECTORS];
  UNROLL for (int v = 0; v < VECTORS; v++) {
    x[v] = load(from + v * LANES) * (1 / std::sqrt(float(GROUP)));
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
      Floats signs = (lane_numbers() & distance) != 0 ? splat(-1.f) : splat(1.f);
      x[v] = multiply_add(x[v], signs, exchange_lanes(x[v], distance));
    }
  }
  UNROLL for (int distance = 1; distance < VECTORS; distance *= 2)
    UNROLL for (int v = 0; v < VECTORS; v++)
      if (!(v & distance)) {
        Floats low = x[v], high = x[v + distance];
        x[v] = low + high, x[v + distance] = low - high;
      }
  std::memcpy(to, x, sizeof x);
}

template <int BITS_>
struct Rotated {
  static constexpr int BITS = BITS_, ZERO = 1 << (BITS - 1);
  static constexpr int MAX_MULTIPLIER = 128 / ZERO;  // and the least is 1 - MAX_MULTIPLIER
  static constexpr bool HAS_MULTIPLIERS = MAX_MULTIPLIER > 1;
  static constexpr int SCALE_BYTES = 2 * PANEL;
  static constexpr int HEADER_BYTES = SCALE_BYTES + HAS_MULTIPLIERS * BLOCK_GROUPS * PANEL;
  static constexpr int GROUP_BYTES = BITS * LINE;
  static constexpr int BLOCK_BYTES = HEADER_BYTES + BLOCK_GROUPS * GROUP_BYTES;

  static int64_t panel_bytes(int inputs) {
    return ceil_div(inputs, QUANT_BLOCK) * HEADER_BYTES + ceil_div(inputs, GROUP) * GROUP_BYTES;
  }

  static INLINE int group_offset(int group) { return HEADER_BYTES + group * GROUP_BYTES; }
  static INLINE int multiplier_offset(int group) { return SCALE_BYTES + group * PANEL; }

  static INLINE Floats scales(const char* block, int column) {
    return widen_bfloat16(block + 2 * column);
  }

  // In both halves of each lane.
  static INLINE Halves multipliers(const char* block, int group, int column) {
    if constexpr (!HAS_MULTIPLIERS) return 1 + Halves{};
    return bytes_to_halves(block + multiplier_offset(group) + column);
  }

  static INLINE Words codes(const char* block, int group, int step, int column) {
    return load_codes<BITS>(block + group_offset(group), step, column);
  }

  // Each byte becomes multiplier * (code - ZERO) + SIGNED_OFFSET. Two are multiplied as one uint16:
  // with 128 added, both results are from 0 to 255, so what one carries into the other cancels.
  static INLINE Words multiplied(Words codes, Halves multipliers) {
    Halves offsets = 0x8080 - multipliers * uint16_t{ZERO * 0x101};
    return (Words)((Halves)codes * multipliers + offsets) ^ (128 - SIGNED_OFFSET) * 0x01010101u;
  }
};

template <int BITS>
void unpack_column(Rotated<BITS>, const Matrix& matrix, int output, float* out) {
  using R = Rotated<BITS>;
  const char* panel = matrix.data + output / PANEL * R::panel_bytes(matrix.inputs);
  int lane = output % LANES, column = output % PANEL - lane;
  for (int first = 0; first < matrix.inputs; first += GROUP) {  // a row has room for a whole group
    const char* block = panel + first / QUANT_BLOCK * R::BLOCK_BYTES;
    int group = first % QUANT_BLOCK / GROUP;
    int16_t multiplier = R::multipliers(block, group, column)[2 * lane];
    float scale = R::scales(block, column)[lane] * multiplier;
    for (int step = 0; step < GROUP_STEPS; step++) {
      uint32_t word = R::codes(block, group, step, column)[lane];
      for (int i = 0; i < 4; i++)
        out[first + 4 * step + i] = scale * (int(word >> 8 * i & 0xff) - R::ZERO);
    }
    rotate_group(out + first, out + first);
  }
}
