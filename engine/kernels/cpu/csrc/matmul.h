// Multiplies rows by one panel of weights in a format of weights.h.
//
// Every output is summed block by block in input order, whatever tile its row falls in. That makes
// a row's result independent of the batch and of the thread count.
#pragma once

#include "rows.h"
#include "weights.h"

constexpr int TILE_ROWS = REGISTERS == 32 ? 12 : 6;
constexpr int TILE_COLUMNS = 2 * LANES;
constexpr int PREFETCH_BYTES = 8192;

// The weights to come, of which each tile prefetches a share for each of its groups.
struct Ahead {
  const char* next;
  int bytes;

  INLINE void prefetch() {
    for (int line = 0; line < bytes; line += 64) __builtin_prefetch(next + line);
    next += bytes;
  }
};

// The input rows in the weights' number format, as [block][row][BLOCK].
template <class L>
struct Staged {
  typename L::Activation* values;
  float* scales;  // [block][row], for the fixed-point formats
  int rows;

  Staged(Scratch& scratch, int rows, int inputs) : rows(rows) {
    size_t blocks = size_t(rows) * ceil_div(inputs, BLOCK);
    float* memory = scratch.get<float>(blocks * (BLOCK + 1));
    values = reinterpret_cast<typename L::Activation*>(memory), scales = memory + blocks * BLOCK;
  }

  void fill(const NormedRow& x, int row) const {
    for (int first = 0, at = row; first < x.width(); first += BLOCK, at += rows) {
      alignas(64) float room[BLOCK];
      const float* block = x.piece(first, room);
      if constexpr (L::FIXED) {
        Extent extent = measure_block(block);
        scales[at] = nonzero(std::max(extent.norm / ACTIVATION_NORM, extent.peak / INT16_MAX));
        to_fixed(block, scales[at], values + int64_t{at} * BLOCK);
      } else {
        std::copy_n(block, BLOCK, values + int64_t{at} * BLOCK);
      }
    }
  }
};

// Adds one block's products to ROWS x TILE_COLUMNS sums. Meanwhile it prefetches its share of the
// weights to come, so that memory and arithmetic overlap at every batch size. With EXPAND it reads
// compressed weights, and leaves them in `expanded` for the tiles below it.
template <class L, int ROWS, bool EXPAND>
__attribute__((noinline)) void tile(const typename L::Activation* x, const float* x_scales,
                                    const char* weights, char* expanded, int steps,
                                    const char* weight_scales, const char* ahead, int ahead_stride,
                                    float* sums) {
  using Vector = typename L::Vector;
  using Scalar = std::conditional_t<L::FIXED, int32_t, float>;
  constexpr int STEPS = EXPAND ? 2 : 1;
  Vector left[ROWS], right[ROWS];
  UNROLL for (int row = 0; row < ROWS; row++) left[row] = right[row] = Vector{};
  do {
    UNROLL for (int step = 0; step < STEPS; step++) {
      UNROLL for (int line = 0; line < L::STEP_BYTES; line += 64) __builtin_prefetch(ahead + line);
      Vector w[2];
      UNROLL for (int half = 0; half < 2; half++) {
        if constexpr (EXPAND) {
          w[half] = (Vector)expand(weights, 2 * step + half);
          store(expanded + half * sizeof(Vector), w[half]);
        } else {
          w[half] = L::widen(weights + half * LANES * L::LANE_BYTES);
        }
      }
      UNROLL for (int row = 0; row < ROWS; row++) {
        Vector value = splat(load<Scalar>(x + row * BLOCK));
        left[row] = multiply_add(value, w[0], left[row]);
        right[row] = multiply_add(value, w[1], right[row]);
      }
      x += L::STEP, expanded += L::STEP_BYTES, ahead += ahead_stride;
    }
    weights += EXPAND ? 2 * L::STORED_STEP_BYTES : L::STEP_BYTES;
  } while (steps -= STEPS);

  UNROLL for (int row = 0; row < ROWS; row++) {
    UNROLL for (int half = 0; half < 2; half++) {
      float* sum = sums + row * PANEL + half * LANES;
      Vector products = half ? right[row] : left[row];
      if constexpr (L::FIXED) {
        Floats scale = load(weight_scales + half * sizeof(Floats)) * x_scales[row];
        store(sum, multiply_add(to_floats(products), scale, load(sum)));
      } else {
        store(sum, load(sum) + products);
      }
    }
  }
}

template <class L>
void multiply_panel(const Matrix& matrix, int panel, const Staged<L>& x, int first_row, int rows,
                    float* sums) {
  std::fill_n(sums, rows * PANEL, 0.f);
  const char* block = matrix.data + panel * L::panel_bytes(matrix.inputs);
  int tiles = ceil_div(rows, TILE_ROWS), passes = tiles * (PANEL / TILE_COLUMNS);
  int short_height = rows / tiles, tall_tiles = rows % tiles;
  int share = ceil_div(L::STORED_STEP_BYTES, passes);
  alignas(64) char expanded[L::EXPANDED_BYTES];
  for (int index = 0; index * BLOCK < matrix.inputs; index++, block += L::BLOCK_BYTES) {
    int steps = L::steps(std::min<int>(BLOCK, matrix.inputs - index * BLOCK));
    const char *scales = block + steps * L::STORED_STEP_BYTES, *ahead = block + PREFETCH_BYTES;
    for (int line = 0; line < L::SCALE_BYTES; line += 64)
      __builtin_prefetch(scales + PREFETCH_BYTES + line);
    for (int t = 0, row = 0; t < tiles; t++) {
      int height = short_height + (t >= tiles - tall_tiles);
      int64_t at = int64_t{index} * x.rows + first_row + row;
      for (int column = 0; column < PANEL; column += TILE_COLUMNS, ahead += steps * share) {
        char* plain = expanded + column * L::LANE_BYTES;
        auto run = [&](auto expands, const char* weights) {
          with_constant<TILE_ROWS>(height, [&](auto constant) {
            tile<L, constant(), decltype(expands)::value>(
                x.values + at * BLOCK, x.scales + at, weights, plain, steps,
                scales + column * sizeof(float), ahead, share, sums + row * PANEL + column);
          });
        };
        if (L::COMPRESSED && t == 0)
          run(std::bool_constant<L::COMPRESSED>{}, block + column / TILE_COLUMNS * QUAD_BYTES);
        else
          run(std::false_type{}, L::COMPRESSED ? plain : block + column * L::LANE_BYTES);
      }
      row += height;
    }
  }
}
