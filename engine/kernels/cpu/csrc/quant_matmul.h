// Multiplies rows by one panel in a format of quants.h, with activations of 8 bits.
//
// A group's products are summed exactly, and groups are added in input order. So a row's result is
// independent of the batch and of the thread count.
#pragma once

#include "matmul.h"
#include "quants.h"

constexpr int QUANT_TILE_ROWS = REGISTERS == 32 ? 8 : 4;

struct StagedGroup {
  int8_t values[GROUP];
  float scale;
  float minus_sum;     // of the values as floats, which a minimum multiplies
  int32_t offsets[2];  // for each part, what takes the format's ZERO out of its products
  // With sums in int16s, the first holds two of them: each for two of a step's four inputs.
};

// As [block][row][group].
template <Format FORMAT>
struct Staged<Quant<FORMAT>> {
  using Q = Quant<FORMAT>;
  StagedGroup* groups;
  int rows;

  Staged(Scratch& scratch, int rows, int inputs)
      : groups(
            scratch.get<StagedGroup>(size_t(rows) * ceil_div(inputs, QUANT_BLOCK) * BLOCK_GROUPS)),
        rows(rows) {}

  StagedGroup* at(int block, int row) const {
    return groups + (int64_t{block} * rows + row) * BLOCK_GROUPS;
  }

  void fill(const NormedRow& x, int row) const {
    for (int first = 0; first < x.width(); first += GROUP) {
      alignas(64) float room[GROUP];
      const float* values = x.piece(first, room);
      Floats peaks{};
      for (int i = 0; i < GROUP; i += LANES)
        peaks = max(peaks, max(load(values + i), -load(values + i)));
      StagedGroup& group = at(first / QUANT_BLOCK, row)[first % QUANT_BLOCK / GROUP];
      group.scale = nonzero(lane_max(peaks) / 127);
      float inverse = 1 / group.scale;
      for (int part = 0, i = 0; part < Q::PARTS; part++) {
        Ints sums{};
        for (; i < (part + 1) * GROUP / Q::PARTS; i += LANES) {
          Ints rounded = round_to_ints(load(values + i) * inverse);
          store_as_bytes(group.values + i, rounded);
          sums += rounded;
        }
        float sum = lane_sum(to_floats(sums));
        group.offsets[part] = -Q::ZERO * int(sum), group.minus_sum = -sum * group.scale;
        if constexpr (SHORT_SUMS<Q::CODES>) {
          int low = -Q::ZERO * int(lane_sum(to_floats((lane_numbers() & 2) == 0 ? sums : 0)));
          group.offsets[part] = uint32_t(group.offsets[part] - low) << 16 | uint16_t(low);
        }
      }
    }
  }
};

// Adds one block's products to ROWS x TILE_COLUMNS sums. W is a `Quant` or an `Expanded`.
template <class W, int ROWS>
__attribute__((noinline)) void quant_tile(const StagedGroup* x, const char* block, int groups,
                                          int column, Ahead ahead, float* sums) {
  constexpr bool SHORT = SHORT_SUMS<W::CODES>;
  constexpr int STEPS = GROUP_STEPS / W::PARTS;
  sums += column;
  Floats totals[ROWS][2];
  UNROLL for (int row = 0; row < ROWS; row++)
    UNROLL for (int half = 0; half < 2; half++)
      totals[row][half] = load(sums + row * PANEL + half * LANES);
  for (int group = 0; group < groups; group++, x++) {
    ahead.prefetch();
    UNROLL for (int part = 0; part < W::PARTS; part++) {
      Ints products[ROWS][2];
      UNROLL for (int row = 0; row < ROWS; row++)
        products[row][0] = products[row][1] = splat(x[row * BLOCK_GROUPS].offsets[part]);
      auto codes = [&](int step, int half) {
        return W::codes(block, group, part * STEPS + step, column + half * LANES);
      };
      auto values = [&](int row) { return x[row * BLOCK_GROUPS].values + 4 * part * STEPS; };
      add_steps<W::CODES, STEPS>(codes, values, products);
      Floats scales[2], minima[2];
      UNROLL for (int half = 0; half < 2; half++) {
        scales[half] = W::scale(block, group, part, column + half * LANES);
        if constexpr (W::MINIMA)
          minima[half] = W::scale(block, group, W::PARTS, column + half * LANES);
      }
      UNROLL for (int row = 0; row < ROWS; row++) {
        const StagedGroup& own = x[row * BLOCK_GROUPS];
        Floats own_scale = splat(own.scale);
        UNROLL for (int half = 0; half < 2; half++) {
          Ints exact = products[row][half];
          if constexpr (SHORT) exact = add_pairs(exact);
          Floats& sum = totals[row][half];
          sum = multiply_add(to_floats(exact), scales[half] * own_scale, sum);
          if constexpr (W::MINIMA) sum = multiply_add(minima[half], splat(own.minus_sum), sum);
        }
      }
    }
  }
  UNROLL for (int row = 0; row < ROWS; row++)
    UNROLL for (int half = 0; half < 2; half++)
      store(sums + row * PANEL + half * LANES, totals[row][half]);
}

template <class Q>
void expand_block(const char* block, int groups, char* to) {
  using Plain = typename Q::Plain;
  for (int group = 0; group < groups; group++)
    for (int column = 0; column < PANEL; column += LANES) {
      UNROLL for (int step = 0; step < GROUP_STEPS; step++)
        store(to + Plain::offset(group, step, column), Q::codes(block, group, step, column));
      UNROLL for (int part = 0; part < Q::PARTS + Q::MINIMA; part++)
        store(to + Plain::offset(group, GROUP_STEPS + part, column),
              Q::scale(block, group, part, column));
    }
}

// One or two tiles read the weights as they are stored. For more, they are unpacked once.
template <Format FORMAT>
void multiply_panel(const Matrix& matrix, int panel, const Staged<Quant<FORMAT>>& x, int first_row,
                    int rows, float* sums) {
  using Q = Quant<FORMAT>;
  using Plain = typename Q::Plain;
  std::fill_n(sums, rows * PANEL, 0.f);
  const char* block = matrix.data + panel * Q::panel_bytes(matrix.inputs);
  int tiles = ceil_div(rows, QUANT_TILE_ROWS), short_height = rows / tiles;
  int tall_tiles = rows % tiles;
  int share = ceil_div(Q::BLOCK_BYTES, BLOCK_GROUPS * tiles * (PANEL / TILE_COLUMNS));
  bool expands = tiles > 2;
  alignas(64) char expanded[BLOCK_GROUPS * Plain::GROUP_BYTES];
  for (int index = 0; index * QUANT_BLOCK < matrix.inputs; index++, block += Q::BLOCK_BYTES) {
    int groups = std::min(BLOCK_GROUPS, ceil_div(matrix.inputs - index * QUANT_BLOCK, GROUP));
    Ahead ahead{block + PREFETCH_BYTES, share};
    if (expands) expand_block<Q>(block, groups, expanded);
    for (int t = 0, row = 0; t < tiles; t++) {
      int height = short_height + (t >= tiles - tall_tiles);
      for (int column = 0; column < PANEL; column += TILE_COLUMNS, ahead.next += groups * share)
        with_constant<QUANT_TILE_ROWS>(height, [&](auto constant) {
          auto tile = expands ? quant_tile<Plain, constant()> : quant_tile<Q, constant()>;
          tile(x.at(index, first_row + row), expands ? expanded : block, groups, column, ahead,
               sums + row * PANEL);
        });
      row += height;
    }
  }
}
