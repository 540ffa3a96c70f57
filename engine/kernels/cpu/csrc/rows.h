// Operations on each row by itself.
#pragma once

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
  NormedRow(const float* x, int width, const float* norm, float epsilon)
      : x_(x), norm_(norm), width_(width), factor_(norm ? rms_factor(x, width, epsilon) : 1) {}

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

INLINE Floats activate(Floats x, int64_t activation) {
  switch (activation) {
    case SILU: return x / (1.f + exp(-x));
    case GELU: return x / (1.f + exp(-1.5957691216f * (x + 0.044715f * x * x * x)));  // by tanh
    case SIGMOID: return 1.f / (1.f + exp(-x));
    default: return x;
  }
}

inline void rotary(const Op& op, int position, int row) {
  for (int i = 0, half = op.output.width / 2; i < half; i++) {
    float angle = float(position) * op.frequencies[i];
    op.output[row][i] = std::cos(angle) * float(op.scale);
    op.output[row][half + i] = std::sin(angle) * float(op.scale);
  }
}

inline void add(const Op& op, int row) {
  const float* x = op.input[row];
  int width = op.input.width;
  float factor = op.scale * (op.norm ? rms_factor(x, width, op.epsilon) : 1);
  for (int i = 0; i < width; i++)
    op.output[row][i] =
        x[i] * factor * (op.norm ? op.norm[i] : 1) + (op.extra.data ? op.extra[row][i] : 0);
}

// A gate of one column holds for the whole row.
inline void multiply(const Op& op, int row) {
  for (int i = 0; i < op.input.width; i += LANES) {
    Floats gate = op.extra.width == 1 ? splat(op.extra[row][0]) : load(op.extra[row] + i);
    store(op.output[row] + i, load(op.input[row] + i) * activate(gate, op.activation));
  }
}
