// How quantized weights are laid out. Each format holds exactly the weights of GGUF's type of that
// name, in about as many bytes, but a panel's columns lie side by side.
//
// A panel is a run of blocks, and a block is a header and up to eight groups of 32 inputs. A group
// is a line for each bit of its codes, then its scales. A line has four bytes for each column.
//
//     weight = scale * (code - ZERO) - minimum
//
// In the K formats a group's scale and minimum are small integers, times float16s in the header.
#pragma once

#include "bytes.h"
#include "weights.h"

constexpr int GROUP = 32, GROUP_STEPS = GROUP / 4, BLOCK_GROUPS = 8;
constexpr int QUANT_BLOCK = GROUP * BLOCK_GROUPS, LINE = 4 * PANEL;
constexpr int8_t IQ4_VALUES[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                   1,    13,   25,  38,  53,  69,  89,  113};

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
  static constexpr Codes CODES = LOOKUP || BITS == 8 ? SIGNED : BITS == 4 ? NIBBLES : SMALL;
  static constexpr int ZERO = CODES == SIGNED ? SIGNED_OFFSET : MINIMA ? 0 : 1 << (BITS - 1);
  static constexpr int HEADER_BYTES = HAS_HEADER ? 2 * PANEL * (1 + MINIMA) : 0;
  static constexpr int GROUP_BYTES = BITS * LINE + PANEL * (HAS_HEADER ? PARTS + MINIMA : 2);
  static constexpr int BLOCK_BYTES = HEADER_BYTES + BLOCK_GROUPS * GROUP_BYTES;
  using Plain = Expanded<CODES, PARTS, MINIMA>;

  static int64_t panel_bytes(int inputs) {
    return ceil_div(inputs, QUANT_BLOCK) * HEADER_BYTES + ceil_div(inputs, GROUP) * GROUP_BYTES;
  }

  static INLINE int offset(int group, int line) {
    return HEADER_BYTES + group * GROUP_BYTES + line * LINE;
  }

  // Of a step's four inputs. Low nibbles come first, two steps to a line, then the higher bits.
  static INLINE Ints codes(const char* block, int group, int step, int column) {
    auto line = [&](int index) { return load<Words>(block + offset(group, index) + 4 * column); };
    Words bytes = BITS == 8 ? line(step) : line(step / 2) >> step % 2 * 4 & 0x0f0f0f0f;
    if constexpr (BITS == 5) bytes |= (line(4) >> step & 0x01010101) << 4;
    if constexpr (BITS == 6) bytes |= (line(4 + step / 4) >> step % 4 * 2 & 0x03030303) << 4;
    if constexpr (LOOKUP) bytes = look_up(IQ4_VALUES, bytes);
    if constexpr (CODES == SIGNED) bytes ^= SIGNED_OFFSET * 0x01010101u;
    return (Ints)bytes;
  }

  // The part after the last is the minimum.
  static INLINE Floats scale(const char* block, int group, int part, int column) {
    const char* scales = block + offset(group, BITS);
    if constexpr (!HAS_HEADER) return widen_float16(scales + 2 * column);
    return widen_float16(block + 2 * (part / PARTS * PANEL + column)) *
           bytes_to_floats(scales + part * PANEL + column);
  }

  // `words` has each step's four codes for each column, a byte each.
  static void store_codes(const uint32_t (&words)[GROUP_STEPS][PANEL], char* block, int group) {
    uint32_t lines[BITS][PANEL] = {};
    for (int step = 0; step < GROUP_STEPS; step++)
      for (int column = 0; column < PANEL; column++) {
        uint32_t word = words[step][column], high = word >> 4 & 0x0f0f0f0f;
        if constexpr (BITS == 8) lines[step][column] = word;
        else lines[step / 2][column] |= (word & 0x0f0f0f0f) << step % 2 * 4;
        if constexpr (BITS == 5) lines[4][column] |= high << step;
        if constexpr (BITS == 6) lines[4 + step / 4][column] |= high << step % 4 * 2;
      }
    std::memcpy(block + offset(group, 0), lines, sizeof lines);
  }
};

template <class Body>
void with_format(int64_t format, Body body) {
  switch (format) {
    case Q4_0: return body(Quant<Q4_0>{});
    case Q4_K: return body(Quant<Q4_K>{});
    case Q5_0: return body(Quant<Q5_0>{});
    case Q5_K: return body(Quant<Q5_K>{});
    case Q6_K: return body(Quant<Q6_K>{});
    case Q8_0: return body(Quant<Q8_0>{});
    case IQ4_NL: return body(Quant<IQ4_NL>{});
    case IQ4_XS: return body(Quant<IQ4_XS>{});
    default: return with_layout(format, body);
  }
}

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
