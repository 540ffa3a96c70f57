// How weights are laid out in memory, and the packing that puts them so.
//
// A matrix is a run of panels, each of PANEL output columns. A panel is a run of blocks, each of
// BLOCK inputs (the last may be shorter). A kernel therefore reads a matrix front to back.
//
// The float formats hold the checkpoint's own bits. The fixed-point formats hold integers, two
// inputs to a lane, and end each block with a scale for each column. They run on the int16 dot
// product instructions, which do twice the work of a float multiply-add.
//
// FIXED12 is for bfloat16 checkpoints. Such a weight has 8 significant bits, so as an int16 it is
// a 9-bit signed number shifted left by 0 to 7: 12 bits, and a quarter less memory to read.
#pragma once

#include "abi.h"
#include "pool.h"

constexpr int PANEL = 32;  // one panel of the output head is one word of a token bitmask
constexpr int BLOCK = 128;

// Blocks are scaled to these Euclidean norms. With the half unit that rounding may add to each
// element, their product stays under 2^31, so by Cauchy-Schwarz no int32 sum can overflow.
constexpr float WEIGHT_NORM = 32700, ACTIVATION_NORM = 65400;

template <Format FORMAT>
struct Layout {
  static constexpr bool COMPRESSED = FORMAT == FIXED12, FIXED = COMPRESSED || FORMAT == FIXED8;
  static constexpr int WEIGHT_BYTES = FORMAT == FLOAT32 ? 4 : FORMAT == FIXED8 ? 1 : 2;  // expanded
  static constexpr int STEP = FIXED ? 2 : 1;  // inputs that one multiply-add consumes
  static constexpr int LANE_BYTES = STEP * WEIGHT_BYTES;
  static constexpr int STEP_BYTES = PANEL * LANE_BYTES;
  static constexpr int STORED_STEP_BYTES = COMPRESSED ? STEP_BYTES / 4 * 3 : STEP_BYTES;
  static constexpr int SCALE_BYTES = FIXED ? PANEL * sizeof(float) : 0;
  static constexpr int BLOCK_BYTES = BLOCK / STEP * STORED_STEP_BYTES + SCALE_BYTES;
  static constexpr int EXPANDED_BYTES = BLOCK / STEP * STEP_BYTES;
  using Activation = std::conditional_t<FIXED, int16_t, float>;
  using Vector = std::conditional_t<FIXED, Ints, Floats>;

  static int steps(int inputs) { return round_up(ceil_div(inputs, STEP), COMPRESSED ? 2 : 1); }

  static int64_t panel_bytes(int inputs) {
    return int64_t{steps(inputs)} * STORED_STEP_BYTES + ceil_div(inputs, BLOCK) * SCALE_BYTES;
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
    case FIXED12: return body(Layout<FIXED12>{});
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

// A quad is two steps of a tile's two vectors: four vectors of int16 weights, stored in three. Each
// stored word is [number:9][spare:4][shift:3], and the spare bits hold the fourth vector.
constexpr int QUAD_BYTES = 3 * sizeof(Shorts);

INLINE void compress_quad(const Shorts (&weights)[4], char* to) {
  Shorts words[4];
  for (int v = 0; v < 4; v++) {
    Shorts x = weights[v], size = x < 0 ? -x : x, shift{};
    UNROLL for (int bit = 8; bit < 15; bit++) {
      Shorts over = size >> bit != 0;
      shift -= over;
      x = over ? x >> 1 : x;
    }
    words[v] = x << 7 | shift;
  }
  Shorts fourth = words[3];
  Shorts spare[3] = {fourth >> 9, fourth >> 5, (fourth >> 1 & 0x40) | (fourth & 7) << 3};
  for (int v = 0; v < 3; v++) store(to + v * sizeof(Shorts), words[v] | (spare[v] & 0x78));
}

INLINE Shorts expand(const char* quad, int vector) {
  auto word = [&](int v) { return load<Shorts>(quad + v * sizeof(Shorts)); };
  if (vector < 3) return shift_left(word(vector) >> 7, word(vector) & 7);
  Shorts number = (word(0) << 9 & -0x1000) | (word(1) << 5 & 0x0f00) | (word(2) << 1 & 0x0080);
  return shift_left(number >> 7, word(2) >> 3 & 7);
}

// Calls `body` with each quad's offset in a compressed block, and its vectors' in an expanded one.
template <class L, class Body>
INLINE void for_each_quad(int steps, Body body) {
  constexpr int VECTOR = sizeof(Shorts), NEXT = L::STEP_BYTES;
  for (int step = 0, quad = 0; step < steps; step += 2)
    for (int at = step * NEXT; at < (step + 1) * NEXT; at += 2 * VECTOR, quad += QUAD_BYTES) {
      int vectors[4] = {at, at + VECTOR, at + NEXT, at + NEXT + VECTOR};
      body(quad, vectors);
    }
}

// `count` values of a matrix in a float format, then zeros up to SIZE.
template <int SIZE>
INLINE void read_floats(const Matrix& source, int64_t index, int count, float* values) {
  with_layout(source.format, [&](auto from) {
    using From = decltype(from);
    if constexpr (!From::FIXED) {
      const char* at = source.data + index * From::WEIGHT_BYTES;
      char padded[SIZE * From::WEIGHT_BYTES];
      if (count < SIZE) {
        std::memset(padded, 0, sizeof padded);
        at = static_cast<char*>(std::memcpy(padded, at, count * From::WEIGHT_BYTES));
      }
      for (int i = 0; i < SIZE; i += LANES)
        store(values + i, From::widen(at + i * From::WEIGHT_BYTES));
    }
  });
}

// Writes `count` weights of one column, and returns their scale. `source` is in a float format.
template <class L>
float pack_column(const Matrix& source, int64_t index, int count, int column, char* block) {
  if constexpr (!L::FIXED) {
    for (int i = 0; i < count; i++)
      std::memcpy(block + L::offset(i, column), source.data + (index + i) * L::WEIGHT_BYTES,
                  L::WEIGHT_BYTES);
    return 1;
  } else {
    float values[BLOCK] = {};
    read_floats<BLOCK>(source, index, count, values);
    Extent extent = measure_block(values);
    // A power of two keeps every bfloat16 weight exact, but for those that are tiny in their block.
    float scale = L::COMPRESSED
                      ? std::exp2(std::ceil(std::log2(nonzero(extent.norm / WEIGHT_NORM))))
                      : nonzero(extent.peak / 127);
    int16_t fixed[BLOCK];
    to_fixed(values, scale, fixed);
    using Stored = std::conditional_t<L::COMPRESSED, int16_t, int8_t>;
    for (int i = 0; i < count; i++) store(block + L::offset(i, column), Stored(fixed[i]));
    return scale;
  }
}

// `source` is row-major [outputs][inputs].
template <Format FORMAT>
void pack(Layout<FORMAT>, Pool& pool, const Matrix& source, const Matrix& packed) {
  using L = Layout<FORMAT>;
  int inputs = source.inputs;
  pool.for_each(ceil_div(source.outputs, PANEL), [&](int panel) {
    char* block = packed.data + panel * L::panel_bytes(inputs);
    int columns = std::min<int>(PANEL, source.outputs - panel * PANEL);
    for (int first = 0; first < inputs; first += BLOCK, block += L::BLOCK_BYTES) {
      char weights[L::EXPANDED_BYTES] = {};
      float scales[PANEL] = {};
      int count = std::min(BLOCK, inputs - first), steps = L::steps(count);
      for (int column = 0; column < columns; column++) {
        int64_t index = (int64_t{panel} * PANEL + column) * inputs + first;
        scales[column] = pack_column<L>(source, index, count, column, weights);
      }
      if constexpr (L::COMPRESSED)
        for_each_quad<L>(steps, [&](int quad, const int* vectors) {
          auto read = [&](int v) { return load<Shorts>(weights + vectors[v]); };
          compress_quad({read(0), read(1), read(2), read(3)}, block + quad);
        });
      else
        std::memcpy(block, weights, steps * L::STEP_BYTES);
      std::memcpy(block + steps * L::STORED_STEP_BYTES, scales, L::SCALE_BYTES);
    }
  });
}

// Reads one output's weights back, so that tied embeddings need no second copy.
template <Format FORMAT>
void unpack_column(Layout<FORMAT>, const Matrix& matrix, int output, float* out) {
  using L = Layout<FORMAT>;
  const char* block = matrix.data + output / PANEL * L::panel_bytes(matrix.inputs);
  int column = output % PANEL;
  alignas(64) char expanded[L::EXPANDED_BYTES];
  for (int first = 0; first < matrix.inputs; first += BLOCK, block += L::BLOCK_BYTES) {
    int count = std::min<int>(BLOCK, matrix.inputs - first), steps = L::steps(count);
    const char* scales = block + steps * L::STORED_STEP_BYTES;
    if constexpr (L::COMPRESSED)
      for_each_quad<L>(steps, [&](int quad, const int* vectors) {
        UNROLL for (int v = 0; v < 4; v++) store(expanded + vectors[v], expand(block + quad, v));
      });
    for (int i = 0; i < count; i++) {
      const char* at = (L::COMPRESSED ? expanded : block) + L::offset(i, column);
      if constexpr (L::FIXED) {
        int fixed = L::COMPRESSED ? load<int16_t>(at) : load<int8_t>(at);
        out[first + i] = fixed * load<float>(scales + column * sizeof(float));
      } else {
        out[first + i] = L::widen(at)[0];
      }
    }
  }
}
