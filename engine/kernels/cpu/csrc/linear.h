// Linear layers, with the norm before them and the residual, gate or mask after them fused in.
#pragma once

#include "lora.h"
#include "quant_matmul.h"
#include "rotated_matmul.h"

constexpr int RUN_ROWS = 144;  // rows whose sums stay in L1 beside a block of weights

template <class Body>
void with_format(int64_t format, Body body) {
  switch (format) {
    case ROTATED4: return body(Rotated<4>{});
    case ROTATED5: return body(Rotated<5>{});
    case ROTATED8: return body(Rotated<8>{});
    case Q4_0: return body(Quant<Q4_0>{});
    case Q4_K: return body(Quant<Q4_K>{});
    case Q5_0: return body(Quant<Q5_0>{});
    case Q5_K: return body(Quant<Q5_K>{});
    case Q6_K: return body(Quant<Q6_K>{});
    case Q8_0: return body(Quant<Q8_0>{});
    case IQ4_NL: return body(Quant<IQ4_NL>{});
    case IQ4_XS: return body(Quant<IQ4_XS>{});
    case MXFP4: return body(Quant<MXFP4>{});
    default: return with_layout(format, body);
  }
}

// Rows that one matrix multiplies. A plain layer has one for all of them, and each expert its own.
struct Run {
  const Matrix* matrix;
  const float* bias;
  int first, end;
};

inline void add_runs(std::vector<Run>& runs, const Matrix* matrix, const float* bias, int first,
                     int rows) {
  for (int run = 0, count = ceil_div(rows, RUN_ROWS); run < count; run++)
    runs.push_back({matrix, bias, first + rows * run / count, first + rows * (run + 1) / count});
}

// Turns one row's sums into output. Rows are padded to whole panels, so no store needs a tail.
INLINE void finish_row(const Op& op, const float* bias, int panel, int row, float* sums) {
  int first = panel * PANEL;
  if (bias)
    for (int i = 0; i < PANEL; i += LANES) store(sums + i, load(sums + i) + load(bias + first + i));
  if (op.kind == GATED) {  // half a panel of gates, then the half that they gate
    for (int i = 0; i < PANEL / 2; i += LANES) {
      Floats gate = load(sums + i), up = load(sums + PANEL / 2 + i);
      store(op.output[row] + first / 2 + i, gate_times(gate, up, op));
    }
    return;
  }
  for (int i = 0; i < PANEL; i += LANES) {
    Floats sum = activate(load(sums + i), op.activation);
    store(op.output[row] + first + i, op.extra.data ? sum + load(op.extra[row] + first + i) : sum);
  }
}

// A panel's outputs lie a row apart, which the processor's own prefetching does not follow.
INLINE void prefetch_outputs(const Op& op, const Run& run, int panel) {
  constexpr int LINE_FLOATS = 16;
  int width = op.kind == GATED ? PANEL / 2 : PANEL;
  for (int row = run.first; row < run.end; row++)
    for (int i = panel * width; i < (panel + 1) * width; i += LINE_FLOATS) {
      __builtin_prefetch(op.output[row] + i, 1, 2);
      if (op.extra.data) __builtin_prefetch(op.extra[row] + i, 0, 2);
    }
}

// Not inlined, so that it is compiled once and not for each format.
__attribute__((noinline)) inline void finish(const Op& op, const Run& run, int panel, float* sums) {
  for (int row = run.first; row < run.end; row++)
    finish_row(op, run.bias, panel, row, sums + (row - run.first) * PANEL);
}

// The output head: tokens outside a row's mask get -inf, and a panel is multiplied only for the
// rows that allow one of its tokens.
template <class L>
void masked_panel(const Op& op, const Batch& batch, int panel, const Staged<L>& x,
                  const Lora& lora, int first_row, int end_row, float* sums) {
  auto word = [&](int row) { return batch.masks[row * batch.mask_words + panel]; };
  Ints lane_bits = splat(1) << lane_numbers();
  for (int row = first_row, run_start = row, run_end = row; row < end_row; row++) {
    if (row >= run_end && word(row)) {
      for (run_start = run_end = row; run_end < end_row && word(run_end);) run_end++;
      multiply_panel(op.matrix, panel, x, row, run_end - row, sums);
      lora.add(panel * PANEL, PANEL, row, run_end, sums);
    }
    const float* logits = row < run_end ? sums + (row - run_start) * PANEL : sums;
    for (int i = 0; i < PANEL; i += LANES) {
      Ints allowed = splat(int32_t(word(row) >> i)) & lane_bits;
      Floats values =
          op.scale && word(row) ? soft_cap(load(logits + i), op.scale) : load(logits + i);
      store(op.output[row] + panel * PANEL + i, allowed != 0 ? values : splat(-INFINITY));
    }
  }
}

// The input of one output row, and what it is multiplied by after its norm.
struct Source {
  int row;
  float scale;
};

// With no sources, each output row is made from the input row of its own number.
inline void linear(Pool& pool, Scratch& scratch, const Op& op, const Batch& batch,
                   const std::vector<Run>& runs, const Source* sources = nullptr) {
  constexpr int STAGE_ROWS = 4;
  const Matrix& shape = *runs[0].matrix;
  int rows = runs.back().end, panels = ceil_div(shape.outputs, PANEL);
  Lora lora(op, batch, rows);
  with_format(shape.format, [&](auto layout) {
    Staged<decltype(layout)> x(scratch, rows, shape.inputs);
    int stagings = ceil_div(rows, STAGE_ROWS);
    pool.for_each(stagings + lora.items(), [&](int item) {
      if (item >= stagings) return lora.project(item - stagings);
      for (int row = item * STAGE_ROWS; row < std::min(rows, (item + 1) * STAGE_ROWS); row++) {
        auto [from, scale] = sources ? sources[row] : Source{row, 1};
        x.fill(NormedRow(op.input[from], shape.inputs, op.norm, op.epsilon, scale), row);
      }
    });
    pool.for_each(runs.size() * panels, [&](int item) {
      const Run& run = runs[item / panels];
      int first = run.first, end = run.end, panel = item % panels;
      alignas(64) float sums[RUN_ROWS * PANEL];
      if (op.kind == HEAD) return masked_panel(op, batch, panel, x, lora, first, end, sums);
      lora.prefetch(panel * PANEL, PANEL);
      prefetch_outputs(op, run, panel);
      multiply_panel(*run.matrix, panel, x, first, end - first, sums);
      lora.add(panel * PANEL, PANEL, first, end, sums);
      finish(op, run, panel, sums);
    });
  });
}
