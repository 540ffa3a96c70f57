// The formats of GGUF files. Each holds exactly the weights of GGUF's type of that name, in about
// as many bytes, but a panel's columns lie side by side. A block is a header and its groups, and a
// group is the lines of codes.h, then its scales.
//
//     weight = scale * (code - ZERO) - minimum
//
// In the K formats a group's scale and minimum are small integers, times float16s in the header.
#pragma once

#include "codes.h"

constexpr int8_t IQ4_VALUES[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                   1,    13,   25,  38,  53,  69,  89,  113};
// Twice the values of a 4-bit float, and raised by 12, so that they are small and unsigned.
constexpr int8_t FP4_VALUES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// A block with a byte for each code and float scales: unpacked once, for many rows to read.
template <Codes CODES_, int PARTS_, bool MINIMA_>
struct Expanded {
  static constexpr Codes CODES = CODES_;
  static constexpr int PARTS = PARTS_;
  static constexpr bool MINIMA = MINIMA_;
  static constexpr int GROUP_BYTES = (GROUP_STEPS + PARTS + MINIMA) * LINE;

  static INLINE int offset(int group, int line, int column) {
    return group * GROUP_BYTES + line * LINE + 4 * column;
  }
  static INLINE Ints codes(const char* block, int group, int step, int column) {
    return load<Ints>(block + offset(group, step, column));
  }
  static INLINE Floats scale(const char* block, int group, int part, int column) {
    return load(block + offset(group, GROUP_STEPS + part, column));
  }
};

template <Format FORMAT_>
struct Quant {
  static constexpr Format FORMAT = FORMAT_;
  static constexpr int BITS = FORMAT == Q8_0                     ? 8
                              : FORMAT == Q6_K                   ? 6
                              : FORMAT == Q5_0 || FORMAT == Q5_K ? 5
                                                                 : 4;
  static constexpr bool LOOKUP = FORMAT == IQ4_NL || FORMAT == IQ4_XS;
  static constexpr bool MINIMA = FORMAT == Q4_K || FORMAT == Q5_K;
  static constexpr bool HAS_HEADER = MINIMA || FORMAT == Q6_K || FORMAT == IQ4_XS;
  static constexpr int PARTS = FORMAT == Q6_K ? 2 : 1;  // of a group, each with a scale
  static constexpr Codes CODES = LOOKUP || BITS == 8 ? SIGNED : BITS == 4 ? TINY : SMALL;
  static constexpr int ZERO = FORMAT == MXFP4    ? FP4_VALUES[0]
                              : CODES == SIGNED ? SIGNED_OFFSET
                              : MINIMA          ? 0
                                                : 1 << (BITS - 1);
  static constexpr int HEADER_BYTES = HAS_HEADER ? 2 * PANEL * (1 + MINIMA) : 0;
  static constexpr int SCALE_BYTES = HAS_HEADER ? PARTS + MINIMA : FORMAT == MXFP4 ? 1 : 2;
  static constexpr int GROUP_BYTES = BITS * LINE + PANEL * SCALE_BYTES;
  static constexpr int BLOCK_BYTES = HEADER_BYTES + BLOCK_GROUPS * GROUP_BYTES;
  using Plain = Expanded<CODES, PARTS, MINIMA>;

  static int64_t panel_bytes(int inputs) {
    return ceil_div(inputs, QUANT_BLOCK) * HEADER_BYTES + ceil_div(inputs, GROUP) * GROUP_BYTES;
  }

  static INLINE int offset(int group, int line) {
    return HEADER_BYTES + group * GROUP_BYTES + line * LINE;
  }

  static INLINE Ints codes(const char* block, int group, int step, int column) {
    Words bytes = load_codes<BITS>(block + offset(group, 0), step, column);
    if constexpr (LOOKUP) bytes = look_up(IQ4_VALUES, bytes);
    if constexpr (FORMAT == MXFP4) bytes = look_up(FP4_VALUES, bytes);
    if constexpr (CODES == SIGNED) bytes ^= SIGNED_OFFSET * 0x01010101u;
    return (Ints)bytes;
  }

  // The part after the last is the minimum.
  static INLINE Floats scale(const char* block, int group, int part, int column) {
    const char* scales = block + offset(group, BITS);
    if constexpr (FORMAT == MXFP4)  // an exponent alone
      return (Floats)((bytes_to_ints(scales + column) & 0xff) << 23);
    if constexpr (!HAS_HEADER) return widen_float16(scales + 2 * column);
    return widen_float16(block + 2 * (part / PARTS * PANEL + column)) *
           to_floats(bytes_to_ints(scales + part * PANEL + column));
  }
};

template <Format FORMAT>
void unpack_column(Quant<FORMAT>, const Matrix& matrix, int output, float* out) {
  using Q = Quant<FORMAT>;
  const char* panel = matrix.data + output / PANEL * Q::panel_bytes(matrix.inputs);
  int lane = output % LANES, column = output % PANEL - lane;
  for (int first = 0; first < matrix.inputs; first += 4) {
    const char* block = panel + first / QUANT_BLOCK * Q::BLOCK_BYTES;
    int group = first % QUANT_BLOCK / GROUP, step = first % GROUP / 4;
    int32_t word = Q::codes(block, group, step, column)[lane];
    float scale = Q::scale(block, group, step * Q::PARTS / GROUP_STEPS, column)[lane];
    float minimum = Q::MINIMA ? Q::scale(block, group, Q::PARTS, column)[lane] : 0;
    for (int i = 0; i < 4; i++)  // a row has room for a whole group
      out[first + i] = scale * int8_t((word >> 8 * i) - Q::ZERO) - minimum;
  }
}
