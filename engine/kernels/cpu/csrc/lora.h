// Adapters that are not merged. Each row adds up(down(x)) of its own adapter to a layer's sums,
// before any activation. A sum's order depends on neither the batch nor the threads.
#pragma once

#include <vector>

#include "cache.h"
#include "rows.h"

constexpr int LORA_STRIP = 16;  // columns of `up` that read the same ranks
constexpr int RANK_TILE = 4;    // a rank is a multiple of this

// Neighbouring rows that have one adapter.
struct LoraRun {
  const LowRank* factors;
  int first, end;
};

template <class C, int ROWS>
void down_tile(const Op& op, const LowRank& factors, int first_row, int first_rank, float* low,
               int stride) {
  const int width = op.input.width;
  const auto* down = static_cast<const typename C::Value*>(factors.down) +
                     int64_t{first_rank} * round_up(width, LORA_STRIP);
  Floats sums[ROWS][RANK_TILE] = {};
  auto add = [&](int i, auto read) {
    Floats x[ROWS];
    UNROLL for (int row = 0; row < ROWS; row++) x[row] = read(op.input[first_row + row] + i);
    if (op.norm) UNROLL for (int row = 0; row < ROWS; row++) x[row] *= load(op.norm + i);
    UNROLL for (int rank = 0; rank < RANK_TILE; rank++) {
      Floats weights = C::read(down + rank * round_up(width, LORA_STRIP) + i);
      UNROLL for (int row = 0; row < ROWS; row++)
        sums[row][rank] = multiply_add(x[row], weights, sums[row][rank]);
    }
  };
  int i = 0;
  for (; i + LANES <= width; i += LANES) add(i, [](const float* x) { return load(x); });
  if (i < width)  // a row's padding may hold anything
    add(i, [&](const float* x) { return lane_numbers() < width - i ? load(x) : Floats{}; });
  UNROLL for (int row = 0; row < ROWS; row++)
    UNROLL for (int rank = 0; rank < RANK_TILE; rank++)
      low[(first_row + row) * stride + first_rank + rank] = lane_sum(sums[row][rank]);
}

template <class C, int ROWS>
void up_tile(const typename C::Value* up, int ranks, const float* low, int stride, float* sums,
             int sums_stride) {
  constexpr int VECTORS = LORA_STRIP / LANES;
  Floats added[ROWS][VECTORS] = {};
  for (int rank = 0; rank < ranks; rank++, up += LORA_STRIP) {
    Floats weights[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) weights[v] = C::read(up + v * LANES);
    UNROLL for (int row = 0; row < ROWS; row++)
      UNROLL for (int v = 0; v < VECTORS; v++)
        added[row][v] = multiply_add(splat(low[row * stride + rank]), weights[v], added[row][v]);
  }
  UNROLL for (int row = 0; row < ROWS; row++)
    UNROLL for (int v = 0; v < VECTORS; v++) {
      float* sum = sums + row * sums_stride + v * LANES;
      store(sum, load(sum) + added[row][v]);
    }
}

// One operation's share of the adapters in a batch.
class Lora {
 public:
  Lora(const Op& op, const Batch& batch, int rows) : op_(op) {
    for (int row = 0; op.loras && row < rows; row++) {
      int adapter = batch.adapters[op.selected ? batch.logit_rows[row] : row];
      if (adapter < 0 || !op.loras[adapter].rank) continue;
      const LowRank* factors = op.loras + adapter;
      if (runs_.empty() || runs_.back().factors != factors || runs_.back().end < row)
        runs_.push_back({factors, row, row});
      runs_.back().end++;
      stride_ = std::max<int>(stride_, factors->rank);
    }
    for (auto [factors, first, end] : runs_)
      for (int row = first; row < end; row += ITEM_ROWS)
        for (int rank = 0; rank < factors->rank; rank += ITEM_RANKS)
          items_.push_back({{factors, row, std::min(end, row + ITEM_ROWS)}, rank});
    low_.resize(size_t(rows) * stride_);
  }

  // The pieces of work that `project` has, all of which come before any `add`.
  int items() const { return items_.size(); }

  void project(int item) {
    auto [run, first_rank] = items_[item];
    int end_rank = std::min<int>(run.factors->rank, first_rank + ITEM_RANKS);
    with_floats(run.factors->format, [&](auto format) {
      for (int row = run.first; row < run.end; row += DOWN_ROWS)
        for (int rank = first_rank; rank < end_rank; rank += RANK_TILE)
          with_constant<DOWN_ROWS>(run.end - row, [&](auto height) {
            down_tile<decltype(format), height()>(op_, *run.factors, row, rank, low_.data(),
                                                  stride_);
          });
    });
    for (int row = run.first; row < run.end; row++) {
      float factor = op_.norm ? rms_factor(op_.input[row], op_.input.width, op_.epsilon) : 1;
      for (int rank = first_rank; rank < end_rank; rank++)
        low_[row * stride_ + rank] *= factor * run.factors->scales[rank];
    }
  }

  // Starts to fetch what `add` will read, which the product before it leaves time for.
  void prefetch(int first_column, int columns) const {
    for (const LoraRun& run : runs_) {
      const LowRank& f = *run.factors;
      int64_t bytes = (f.format == FLOAT32 ? 4 : 2) * LORA_STRIP;
      const char* up = static_cast<const char*>(f.up);
      for (int64_t at = f.offsets[first_column / LORA_STRIP] * bytes;
           at < f.offsets[(first_column + columns) / LORA_STRIP] * bytes; at += 64)
        __builtin_prefetch(up + at);
    }
  }

  // `sums` has `columns` for each of the rows from `first` to `end`.
  void add(int first_column, int columns, int first, int end, float* sums) const {
    for (const LoraRun& run : runs_) {
      const LowRank& f = *run.factors;
      int from = std::max(first, run.first), to = std::min(end, run.end);
      if (from >= to) continue;
      with_floats(f.format, [&](auto format) {
        using C = decltype(format);
        for (int column = 0; column < columns; column += LORA_STRIP) {
          int strip = (first_column + column) / LORA_STRIP;
          const auto* up = static_cast<const typename C::Value*>(f.up) +
                           int64_t{f.offsets[strip]} * LORA_STRIP;
          for (int row = from; row < to; row += UP_ROWS)
            with_constant<UP_ROWS>(to - row, [&](auto height) {
              up_tile<C, height()>(up, f.offsets[strip + 1] - f.offsets[strip],
                                   low_.data() + row * stride_ + f.first_ranks[strip], stride_,
                                   sums + (row - first) * columns + column, columns);
            });
        }
      });
    }
  }

 private:
  static constexpr int DOWN_ROWS = 3, UP_ROWS = 6, ITEM_ROWS = 12, ITEM_RANKS = 8;
  const Op& op_;
  std::vector<LoraRun> runs_;
  std::vector<std::pair<LoraRun, int>> items_;
  std::vector<float> low_;  // [row][stride_]: each row after `down`
  int stride_ = 0;
};
