// Multiplies rows by one panel in a format of rotated.h, with activations of 8 bits.
//
// A block's products are summed exactly, and blocks are added in input order. So a row's result is
// independent of the batch and of the thread count.
#pragma once

#include "matmul.h"
#include "rotated.h"

// Where a group's products are summed in int16s, widening them applies its multipliers for nothing.
// Elsewhere the codes are multiplied, once for all rows.
template <class R>
constexpr bool MULTIPLIES_SUMS = R::HAS_MULTIPLIERS && SHORT_SUMS<TINY>;

constexpr int ROTATED_TILE_ROWS = REGISTERS == 16 ? 5 : LANES == 16 && !SHORT_SUMS<TINY> ? 12 : 8;

// The offsets take what was added to every weight out of the products.
struct StagedBlock {
  int8_t values[QUANT_BLOCK];
  float scale;
  int32_t offset;
  int16_t group_offsets[BLOCK_GROUPS][2];  // in its place, with MULTIPLIES_SUMS
};

// As [block][row].
template <int BITS>
struct Staged<Rotated<BITS>> {
  using R = Rotated<BITS>;
  StagedBlock* blocks;
  int rows;

  Staged(Scratch& scratch, int rows, int inputs)
      : blocks(scratch.get<StagedBlock>(size_t(rows) * ceil_div(inputs, QUANT_BLOCK))),
        rows(rows) {}

  StagedBlock* at(int block, int row) const { return blocks + int64_t{block} * rows + row; }

  void fill(const NormedRow& x, int row) const {
    for (int first = 0; first < x.width(); first += QUANT_BLOCK) {
      int count = std::min(QUANT_BLOCK, round_up(x.width() - first, GROUP));
      alignas(64) float room[GROUP], rotated[QUANT_BLOCK];
      for (int i = 0; i < count; i += GROUP) rotate_group(x.piece(first + i, room), rotated + i);
      round_block(rotated, count, *at(first / QUANT_BLOCK, row));
    }
  }

  static void round_block(const float* x, int count, StagedBlock& block) {
    Floats peaks{};
    for (int i = 0; i < count; i += LANES) peaks = max(peaks, max(load(x + i), -load(x + i)));
    block.scale = nonzero(lane_max(peaks) / 127);
    float inverse = 1 / block.scale;
    Floats total{};
    for (int first = 0; first < count; first += GROUP) {
      Floats sums{};
      UNROLL for (int i = first; i < first + GROUP; i += LANES) {
        Ints rounded = round_to_ints(load(x + i) * inverse);
        store_as_bytes(block.values + i, rounded);
        sums += to_floats(rounded);
      }
      total += sums;
      if constexpr (MULTIPLIES_SUMS<R>)
        UNROLL for (int half = 0; half < 2; half++)  // each sums two of a step's four inputs
          block.group_offsets[first / GROUP][half] =
              -R::ZERO * lane_sum((lane_numbers() & 2) == 2 * half ? sums : 0);
    }
    block.offset = -SIGNED_OFFSET * lane_sum(total);
  }
};

// The first of several tiles leaves a byte for each weight in `expanded`, for the tiles below it.
enum Reading { STORED, STORED_AND_EXPAND, EXPANDED };

// Adds one block's products to ROWS x TILE_COLUMNS sums.
template <class R, int ROWS, Reading READING>
__attribute__((noinline)) void rotated_tile(const StagedBlock* x, const char* block, char* expanded,
                                            int groups, int column, Ahead ahead, float* sums) {
  Ints totals[ROWS][2];
  UNROLL for (int row = 0; row < ROWS; row++)
    totals[row][0] = totals[row][1] = splat(MULTIPLIES_SUMS<R> ? 0 : x[row].offset);
  for (int group = 0; group < groups; group++) {
    ahead.prefetch();
    Halves multipliers[2] = {R::multipliers(block, group, column),
                             R::multipliers(block, group, column + LANES)};
    auto weights = [&](int step, int half) __attribute__((always_inline)) {
      char* kept = expanded + (group * GROUP_STEPS + step) * LINE + 4 * (column + half * LANES);
      if constexpr (READING == EXPANDED) return load<Ints>(kept);
      Words bytes = R::codes(block, group, step, column + half * LANES);
      if constexpr (!MULTIPLIES_SUMS<R>) bytes = R::multiplied(bytes, multipliers[half]);
      if constexpr (READING == STORED_AND_EXPAND) store(kept, bytes);
      return (Ints)bytes;
    };
    auto values = [&](int row) { return x[row].values + group * GROUP; };
    if constexpr (MULTIPLIES_SUMS<R>) {
      // The int16s may wrap on the way. With its offset, each ends within 16 * ZERO * 127.
      Ints products[ROWS][2];
      UNROLL for (int row = 0; row < ROWS; row++)
        products[row][0] = products[row][1] = splat(load<int32_t>(x[row].group_offsets[group]));
      add_steps<TINY, GROUP_STEPS>(weights, values, products);
      UNROLL for (int row = 0; row < ROWS; row++)
        UNROLL for (int half = 0; half < 2; half++)
          totals[row][half] =
              multiply_add(products[row][half], (Ints)multipliers[half], totals[row][half]);
    } else {
      add_steps<SIGNED, GROUP_STEPS>(weights, values, totals);
    }
  }
  UNROLL for (int half = 0; half < 2; half++) {
    Floats scales = R::scales(block, column + half * LANES);
    UNROLL for (int row = 0; row < ROWS; row++) {
      float* sum = sums + row * PANEL + column + half * LANES;
      store(sum, multiply_add(to_floats(totals[row][half]), scales * x[row].scale, load(sum)));
    }
  }
}

template <int BITS>
void multiply_panel(const Matrix& matrix, int panel, const Staged<Rotated<BITS>>& x, int first_row,
                    int rows, float* sums) {
  using R = Rotated<BITS>;
  std::fill_n(sums, rows * PANEL, 0.f);
  const char* block = matrix.data + panel * R::panel_bytes(matrix.inputs);
  int tiles = ceil_div(rows, ROTATED_TILE_ROWS), short_height = rows / tiles;
  int tall_tiles = rows % tiles;
  int share = ceil_div(R::BLOCK_BYTES, BLOCK_GROUPS * tiles * (PANEL / TILE_COLUMNS));
  alignas(64) char expanded[QUANT_BLOCK * PANEL];
  for (int index = 0; index * QUANT_BLOCK < matrix.inputs; index++, block += R::BLOCK_BYTES) {
    int groups = std::min(BLOCK_GROUPS, ceil_div(matrix.inputs - index * QUANT_BLOCK, GROUP));
    Ahead ahead{block + PREFETCH_BYTES, share};
    for (int t = 0, row = 0; t < tiles; t++) {
      int height = short_height + (t >= tiles - tall_tiles);
      for (int column = 0; column < PANEL; column += TILE_COLUMNS, ahead.next += groups * share)
        with_constant<ROTATED_TILE_ROWS>(height, [&](auto constant) {
          auto tile = rotated_tile<R, constant(), STORED>;
          if constexpr (R::HAS_MULTIPLIERS)
            if (tiles > 1)
              tile = t ? rotated_tile<R, constant(), EXPANDED>
                       : rotated_tile<R, constant(), STORED_AND_EXPAND>;
          tile(x.at(index, first_row + row), block, expanded, groups, column, ahead,
               sums + row * PANEL);
        });
      row += height;
    }
  }
}
