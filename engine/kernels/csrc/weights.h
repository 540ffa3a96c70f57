// How weights are laid out in memory, and the packing that puts them so.
//
// A matrix is a run of panels, each of PANEL output columns. A panel is a run of blocks, each of
// BLOCK inputs (the last may be shorter). A kernel therefore reads a matrix front to back.
//
// The float formats hold the checkpoint's own bits. The fixed-point formats hold integers, two
// inputs to a lane, and end each block with a scale for each column. They run on the int16 dot
// product instructions, which do twice the work of a float multiply-add.
#pragma once

#include <algorithm>
#include <cmath>

#include "abi.h"
#include "pool.h"

constexpr int PANEL = 32;  // one panel of the output head is one word of a token bitmask
constexpr int BLOCK = 128;

// Blocks are scaled to these Euclidean norms. With the half unit that rounding may add to each
// element, their product stays under 2^31, so by Cauchy-Schwarz no int32 sum can overflow.
constexpr float WEIGHT_NORM = 32700, ACTIVATION_NORM = 65400;

template <Format FORMAT>
struct Layout {
  static constexpr bool FIXED = FORMAT == FIXED16 || FORMAT == FIXED8;
  static constexpr int WEIGHT_BYTES = FORMAT == FLOAT32 ? 4 : FORMAT == FIXED8 ? 1 : 2;
  static constexpr int STEP = FIXED ? 2 : 1;  // inputs that one multiply-add consumes
  static constexpr int LANE_BYTES = STEP * WEIGHT_BYTES;
  static constexpr int STEP_BYTES = PANEL * LANE_BYTES;
  static constexpr int SCALE_BYTES = FIXED ? PANEL * sizeof(float) : 0;
  static constexpr int BLOCK_BYTES = BLOCK / STEP * STEP_BYTES + SCALE_BYTES;
  using Activation = std::conditional_t<FIXED, int16_t, float>;
  using Vector = std::conditional_t<FIXED, Ints, Floats>;

  static int steps(int inputs, int block) {
    return ceil_div(std::min(BLOCK, inputs - block * BLOCK), STEP);
  }

  static int64_t panel_bytes(int inputs) {
    return int64_t{ceil_div(inputs, STEP)} * STEP_BYTES + ceil_div(inputs, BLOCK) * SCALE_BYTES;
  }

  static int offset(int input, int column) {
    return input / STEP * STEP_BYTES + column * LANE_BYTES + input % STEP * WEIGHT_BYTES;
  }

  static INLINE Vector widen(const char* from) {
    if constexpr (FORMAT == FLOAT16) return widen_float16(from);
    else if constexpr (FORMAT == BFLOAT16) return widen_bfloat16(from);
    else if constexpr (FORMAT == FIXED8) return widen_int8(from);
    else return load<Vector>(from);
  }
};

template <class Body>
void with_layout(int64_t format, Body body) {
  switch (format) {
    case FLOAT32: return body(Layout<FLOAT32>{});
    case FLOAT16: return body(Layout<FLOAT16>{});
    case BFLOAT16: return body(Layout<BFLOAT16>{});
    case FIXED16: return body(Layout<FIXED16>{});
    case FIXED8: return body(Layout<FIXED8>{});
  }
}

struct Extent {
  float norm, peak;
};

INLINE Extent measure_block(const float* block) {
  Floats squares{}, peak{};
  for (int i = 0; i < BLOCK; i += LANES) {
    Floats x = load(block + i);
    squares = multiply_add(x, x, squares);
    peak = max(peak, max(x, -x));
  }
  return {std::sqrt(lane_sum(squares)), lane_max(peak)};
}

// Keeps the reciprocal of an all-zero block's scale finite. A NaN passes through.
INLINE float nonzero(float scale) { return scale < 1e-20f ? 1e-20f : scale; }

INLINE void to_fixed(const float* block, float scale, int16_t* out) {
  float inverse = 1 / scale;
  for (int i = 0; i < BLOCK; i += LANES)
    store(out + i, __builtin_convertvector(round_to_ints(load(block + i) * inverse), NarrowShorts));
}

// Packs `count` weights of one column. `source` is in the float format `source_format`.
template <class L>
void pack_column(const char* source, int64_t source_format, int count, int column, char* block) {
  if constexpr (!L::FIXED) {
    for (int i = 0; i < count; i++)
      std::memcpy(block + L::offset(i, column), source + i * L::WEIGHT_BYTES, L::WEIGHT_BYTES);
  } else {
    float values[BLOCK];
    with_layout(source_format, [&](auto from) {
      using From = decltype(from);
      if constexpr (!From::FIXED) {
        char padded[BLOCK * From::WEIGHT_BYTES] = {};
        std::memcpy(padded, source, count * From::WEIGHT_BYTES);
        for (int i = 0; i < BLOCK; i += LANES)
          store(values + i, From::widen(padded + i * From::WEIGHT_BYTES));
      }
    });
    Extent extent = measure_block(values);
    // A power of two keeps every bfloat16 weight exact, but for those that are tiny in their block.
    float scale = L::WEIGHT_BYTES == 1
                      ? nonzero(extent.peak / 127)
                      : std::exp2(std::ceil(std::log2(nonzero(extent.norm / WEIGHT_NORM))));
    int16_t fixed[BLOCK];
    to_fixed(values, scale, fixed);
    using Stored = std::conditional_t<L::WEIGHT_BYTES == 1, int8_t, int16_t>;
    for (int i = 0; i < count; i++) store(block + L::offset(i, column), Stored(fixed[i]));
    store(block + ceil_div(count, L::STEP) * L::STEP_BYTES + column * sizeof(float), scale);
  }
}

// `source` is row-major [outputs][inputs]; `packed.data` is zeroed.
template <class L>
void pack(Pool& pool, const Matrix& source, const Matrix& packed) {
  int inputs = source.inputs, element = source.format == FLOAT32 ? 4 : 2;
  pool.for_each(ceil_div(source.outputs, PANEL), [&](int panel) {
    char* block = packed.data + panel * L::panel_bytes(inputs);
    int columns = std::min<int>(PANEL, source.outputs - panel * PANEL);
    for (int first = 0; first < inputs; first += BLOCK, block += L::BLOCK_BYTES)
      for (int column = 0; column < columns; column++) {
        int64_t index = (int64_t{panel} * PANEL + column) * inputs + first;
        pack_column<L>(source.data + index * element, source.format,
                       std::min(BLOCK, inputs - first), column, block);
      }
  });
}

// Reads one output's weights back, so that tied embeddings need no second copy.
template <class L>
void unpack_column(const Matrix& matrix, int output, float* out) {
  const char* block = matrix.data + output / PANEL * L::panel_bytes(matrix.inputs);
  int column = output % PANEL;
  for (int first = 0; first < matrix.inputs; first += BLOCK, block += L::BLOCK_BYTES) {
    int count = std::min<int>(BLOCK, matrix.inputs - first);
    const char* scales = block + ceil_div(count, L::STEP) * L::STEP_BYTES;
    for (int i = 0; i < count; i++) {
      const char* at = block + L::offset(i, column);
      if constexpr (L::FIXED) {
        int fixed = L::WEIGHT_BYTES == 1 ? load<int8_t>(at) : load<int16_t>(at);
        out[first + i] = fixed * load<float>(scales + column * sizeof(float));
      } else {
        out[first + i] = L::widen(at)[0];
      }
    }
  }
}
