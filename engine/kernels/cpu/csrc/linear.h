// Linear layers, with the norm before them and the residual, gate or mask after them fused in.
//
// Every output is summed block by block in input order, whatever tile its row falls in. That makes
// a row's result independent of the batch and of the thread count.
#pragma once

#include "weights.h"

constexpr int TILE_ROWS = REGISTERS == 32 ? 12 : 6;
constexpr int TILE_COLUMNS = 2 * LANES;
constexpr int GROUP_ROWS = 144;  // rows whose sums stay in L1 beside a block of weights
constexpr int PREFETCH_BYTES = 8192;

INLINE float rms_factor(const float* x, int width, float epsilon) {
  Floats squares{};
  int i = 0;
  for (; i + LANES <= width; i += LANES) squares = multiply_add(load(x + i), load(x + i), squares);
  float sum = lane_sum(squares);
  for (; i < width; i++) sum += x[i] * x[i];
  return 1 / std::sqrt(sum / width + epsilon);
}

// The input rows in the weights' number format, as [block][row][BLOCK].
template <class L>
struct Staged {
  typename L::Activation* values;
  float* scales;  // [block][row], for the fixed-point formats
  int rows;

  void fill(const Op& op, int row) const {
    const float* x = op.input[row];
    int inputs = op.matrix.inputs;
    float factor = op.norm ? rms_factor(x, inputs, op.epsilon) : 1;
    for (int first = 0, at = row; first < inputs; first += BLOCK, at += rows) {
      alignas(64) float padded[BLOCK];
      const float* block = x + first;
      int count = std::min(BLOCK, inputs - first);
      if (op.norm || count < BLOCK) {
        if (op.norm)
          for (int i = 0; i < count; i++) padded[i] = block[i] * factor * op.norm[first + i];
        else
          std::copy_n(block, count, padded);
        std::fill(padded + count, padded + BLOCK, 0.f);
        block = padded;
      }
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

// Turns one row's sums into output. Rows are padded to whole panels, so no store needs a tail.
INLINE void finish(const Op& op, int panel, int row, float* sums) {
  int first = panel * PANEL;
  if (op.bias)
    for (int i = 0; i < PANEL; i++) sums[i] += op.bias[first + i];
  if (op.kind == GATED) {  // half a panel of gates, then the half that they gate
    for (int i = 0; i < PANEL / 2; i += LANES) {
      Floats gate = load(sums + i), up = load(sums + PANEL / 2 + i);
      store(op.output[row] + first / 2 + i, gate / (1.f + exp(-gate)) * up);
    }
    return;
  }
  for (int i = 0; i < PANEL; i += LANES) {
    Floats sum = load(sums + i);
    store(op.output[row] + first + i, op.extra.data ? sum + load(op.extra[row] + first + i) : sum);
  }
}

// The output head: tokens outside a row's mask get -inf, and a panel is multiplied only for the
// rows that allow one of its tokens.
template <class L>
void masked_panel(const Op& op, const Batch& batch, int panel, const Staged<L>& x, int first_row,
                  int end_row, float* sums) {
  auto word = [&](int row) { return batch.masks[row * batch.mask_words + panel]; };
  Ints lane_bits;
  for (int lane = 0; lane < LANES; lane++) lane_bits[lane] = 1 << lane;
  for (int row = first_row, run_start = row, run_end = row; row < end_row; row++) {
    if (row >= run_end && word(row)) {
      for (run_start = run_end = row; run_end < end_row && word(run_end);) run_end++;
      multiply_panel(op.matrix, panel, x, row, run_end - row, sums);
    }
    const float* logits = row < run_end ? sums + (row - run_start) * PANEL : sums;
    for (int i = 0; i < PANEL; i += LANES) {
      Ints allowed = splat(int32_t(word(row) >> i)) & lane_bits;
      store(op.output[row] + panel * PANEL + i, allowed != 0 ? load(logits + i) : splat(-INFINITY));
    }
  }
}

template <class L>
void linear(Pool& pool, Scratch& scratch, const Op& op, const Batch& batch, int rows) {
  constexpr int STAGE_ROWS = 4;
  size_t blocks = size_t(rows) * ceil_div(op.matrix.inputs, BLOCK);
  float* memory = scratch.get<float>(blocks * (BLOCK + 1));
  Staged<L> x{reinterpret_cast<typename L::Activation*>(memory), memory + blocks * BLOCK, rows};
  pool.for_each(ceil_div(rows, STAGE_ROWS), [&](int item) {
    for (int row = item * STAGE_ROWS; row < std::min(rows, (item + 1) * STAGE_ROWS); row++)
      x.fill(op, row);
  });

  int panels = ceil_div(op.matrix.outputs, PANEL), groups = ceil_div(rows, GROUP_ROWS);
  pool.for_each(groups * panels, [&](int item) {
    int group = item / panels, panel = item % panels;
    int first = rows * group / groups, end = rows * (group + 1) / groups;
    alignas(64) float sums[GROUP_ROWS * PANEL];
    if (op.kind == HEAD) return masked_panel(op, batch, panel, x, first, end, sums);
    multiply_panel(op.matrix, panel, x, first, end - first, sums);
    for (int row = first; row < end; row++) finish(op, panel, row, sums + (row - first) * PANEL);
  });
}
