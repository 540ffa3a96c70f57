// Operations on each row by itself.
#pragma once

#include <numeric>

#include "abi.h"
#include "simd.h"

INLINE float rms_factor(const float* x, int width, float epsilon) {
  Floats squares{};
  int i = 0;
  for (; i + LANES <= width; i += LANES) squares = multiply_add(load(x + i), load(x + i), squares);
  float sum = lane_sum(squares);
  for (; i < width; i++) sum += x[i] * x[i];
  return 1 / std::sqrt(sum / width + epsilon);
}

// A row as a linear layer reads it: normed if the operation has a norm, and padded with zeros.
class NormedRow {
 public:
  NormedRow(const float* x, int width, const float* norm, float epsilon, float scale = 1)
      : x_(x), norm_(norm), width_(width),
        factor_(norm ? rms_factor(x, width, epsilon) * scale : 1) {}

  template <int SIZE>
  INLINE const float* piece(int first, float (&room)[SIZE]) const {
    int count = std::min(SIZE, width_ - first);
    if (!norm_ && count == SIZE) return x_ + first;
    if (norm_ && count == SIZE)
      for (int i = 0; i < SIZE; i += LANES)
        store(room + i, load(x_ + first + i) * factor_ * load(norm_ + first + i));
    else if (norm_)
      for (int i = 0; i < count; i++) room[i] = x_[first + i] * factor_ * norm_[first + i];
    else
      std::copy_n(x_ + first, count, room);
    std::fill(room + count, room + SIZE, 0.f);
    return room;
  }

  int width() const { return width_; }

 private:
  const float *x_, *norm_;
  int width_;
  float factor_;
};

__attribute__((noinline)) inline Floats exact_gelu(Floats x) {
  for (int i = 0; i < LANES; i++) x[i] *= 0.5f + 0.5f * std::erf(x[i] * 0.70710678f);
  return x;
}

INLINE Floats activate(Floats x, int64_t activation) {
  switch (activation) {
    case SILU: return x / (1.f + exp(-x));
    case GELU: return x / (1.f + exp(-1.5957691216f * (x + 0.044715f * x * x * x)));  // by tanh
    case SIGMOID: return 1.f / (1.f + exp(-x));
    case EXACT_GELU: return exact_gelu(x);
    case SQUARED_RELU: return x < 0 ? Floats{} : x * x;
    default: return x;
  }
}

INLINE Floats gate_times(Floats gate, Floats up, const Op& op) {
  if (op.activation != CLAMPED) return activate(gate, op.activation) * up;
  Floats limit = splat(float(op.scale));
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return gate / (1.f + exp(-1.702f * gate)) * (up + 1.f);
}

inline void rotary(const Op& op, const Batch& batch, int row) {
  for (int i = 0, half = op.output.width / 2; i < half; i++) {
    int position = op.axes && batch.rope_positions ? batch.rope_positions[3 * row + int(op.axes[i])]
                                                   : batch.positions[row];
    float angle = float(position) * op.frequencies[i];
    op.output[row][i] = std::cos(angle) * float(op.scale);
    op.output[row][half + i] = std::sin(angle) * float(op.scale);
  }
}

inline void add(const Op& op, int row) {
  const float* x = op.input[row];
  int width = op.input.width / std::max<int>(op.groups, 1);
  for (int first = 0; first < op.input.width; first += width) {
    float factor = op.scale * (op.norm ? rms_factor(x + first, width, op.epsilon) : 1);
    for (int i = first; i < first + width; i++)
      op.output[row][i] =
          x[i] * factor * (op.norm ? op.norm[i] : 1) + (op.extra.data ? op.extra[row][i] : 0);
  }
}

inline void layer_norm(const Op& op, int row) {
  const float* x = op.input[row];
  float* out = op.output[row];
  int width = op.input.width, i = 0;
  Floats sums{};
  for (; i + LANES <= width; i += LANES) sums += load(x + i);
  float mean = std::accumulate(x + i, x + width, lane_sum(sums)) / width;
  for (i = 0; i < width; i++) out[i] = x[i] - mean;
  float factor = rms_factor(out, width, op.epsilon);
  for (i = 0; i < width; i++) out[i] = out[i] * factor * op.norm[i] + op.bias[i];
}

// In place. The first part of a picture's row replaces the embedding, and later ones are added.
inline void add_picture(const Op& op, const Batch& batch, int row) {
  int64_t index = batch.picture_indices[op.selected ? batch.logit_rows[row] : row];
  if (index < 0) return;
  const float* from = batch.picture_rows + (index * op.parts + op.part) * op.input.width;
  float* x = op.input[row];
  for (int i = 0; i < op.input.width; i++) x[i] = op.part ? x[i] + from[i] : from[i];
}

// A gate of one column holds for the whole row.
inline void multiply(const Op& op, int row) {
  for (int i = 0; i < op.input.width; i += LANES) {
    Floats gate = op.extra.width == 1 ? splat(op.extra[row][0]) : load(op.extra[row] + i);
    store(op.output[row] + i, load(op.input[row] + i) * activate(gate, op.activation));
  }
}
