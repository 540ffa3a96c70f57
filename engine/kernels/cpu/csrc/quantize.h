// Rounds float weights to the formats of rotated.h. Throughout, a lane is a column.
#pragma once

#include "rotated.h"

using GroupWeights = Floats[GROUP];

INLINE Floats nearest(Floats x, float lowest, float highest) {
  return to_floats(round_to_ints(-max(-max(x, splat(lowest)), splat(-highest))));
}

INLINE Floats inverse_or_zero(Floats x) { return x == 0 ? x : 1.f / x; }

// The value of the largest size, with its sign.
template <int COUNT>
Floats extreme_of(const Floats (&values)[COUNT]) {
  Floats extreme{};
  for (const Floats& x : values) extreme = max(x, -x) > max(extreme, -extreme) ? x : extreme;
  return extreme;
}

inline void read_rotated(const Matrix& source, int first_row, int first, GroupWeights& x) {
  float by_input[GROUP][LANES];
  for (int lane = 0; lane < LANES; lane++) {
    int64_t row = std::min<int64_t>(first_row + lane, source.outputs - 1);
    float group[GROUP] = {};
    read_floats<GROUP>(source, row * source.inputs + first,
                       std::min<int>(GROUP, source.inputs - first), group);
    rotate_group(group, group);
    for (int i = 0; i < GROUP; i++) by_input[i][lane] = group[i];
  }
  std::memcpy(x, by_input, sizeof x);
}

// Tries those near the one that gives the group's extreme the lowest code, and keeps the one with
// the least squared error. A few of the other sign give the extreme the highest code.
template <class R>
Floats best_multiplier(const GroupWeights& x, Floats extreme, Floats scale) {
  constexpr std::pair<float, float> TRIES[] = {{1, 0}, {1, -1}, {1, 1}, {1, -2}, {-1, 0}, {-1, 1}};
  Floats fitting = extreme * inverse_or_zero(scale) / float(-R::ZERO);
  Floats signs = fitting < 0 ? splat(-1.f) : splat(1.f), best{}, least = splat(INFINITY);
  for (auto [factor, shift] : TRIES) {
    Floats multiplier =
        nearest(factor * (fitting + shift * signs), 1 - R::MAX_MULTIPLIER, R::MAX_MULTIPLIER);
    Floats spacing = multiplier * scale, inverse = inverse_or_zero(spacing), squares{};
    for (const Floats& value : x) {
      Floats error = multiply_add(nearest(value * inverse, -R::ZERO, R::ZERO - 1), spacing, -value);
      squares = multiply_add(error, error, squares);
    }
    best = squares < least ? multiplier : best;
    least = squares < least ? squares : least;
  }
  return best;
}

template <class R>
void round_block(const Matrix& source, int panel, int first, char* block) {
  int groups = std::min(BLOCK_GROUPS, ceil_div(source.inputs - first, GROUP));
  uint32_t words[BLOCK_GROUPS][GROUP_STEPS][PANEL] = {};
  for (int column = 0; column < PANEL; column += LANES) {
    GroupWeights x[BLOCK_GROUPS];
    Floats extremes[BLOCK_GROUPS] = {};
    for (int group = 0; group < groups; group++) {
      read_rotated(source, panel * PANEL + column, first + group * GROUP, x[group]);
      extremes[group] = extreme_of(x[group]);
    }
    Floats scale = extreme_of(extremes) / -128.f;
    for (int lane = 0; lane < LANES; lane++)
      store(block + 2 * (column + lane), to_bfloat16(scale[lane]));
    scale = R::scales(block, column);
    for (int group = 0; group < groups; group++) {
      Floats multiplier = splat(1.f);
      if constexpr (R::HAS_MULTIPLIERS) {
        multiplier = best_multiplier<R>(x[group], extremes[group], scale);
        store_as_bytes(reinterpret_cast<int8_t*>(block) + R::multiplier_offset(group) + column,
                       round_to_ints(multiplier));
      }
      Floats inverse = inverse_or_zero(multiplier * scale);
      for (int i = 0; i < GROUP; i++) {
        Ints code = round_to_ints(nearest(x[group][i] * inverse, -R::ZERO, R::ZERO - 1)) + R::ZERO;
        uint32_t* word = &words[group][i / 4][column];
        store(word, load<Words>(word) | (Words)code << i % 4 * 8);
      }
    }
  }
  for (int group = 0; group < groups; group++)
    store_codes<R::BITS>(words[group], block + R::group_offset(group));
}

template <int BITS>
void pack(Rotated<BITS>, Pool& pool, const Matrix& source, const Matrix& packed) {
  using R = Rotated<BITS>;
  pool.for_each(ceil_div(source.outputs, PANEL), [&](int panel) {
    char* block = packed.data + panel * R::panel_bytes(source.inputs);
    for (int first = 0; first < source.inputs; first += QUANT_BLOCK, block += R::BLOCK_BYTES)
      round_block<R>(source, panel, first, block);
  });
}
