// A mixture of experts. Each expert multiplies its own rows together, and a row adds its experts'
// results from the likeliest down, so the batch does not show in the sum.
#pragma once

#include <utility>

#include "linear.h"

struct Route {
  int expert;
  float weight;
  int place;  // among all routes, sorted by expert
};

// Of equal scores, the first wins.
inline void choose_experts(const Experts& e, const float* logits, Route* routes) {
  float peak = *std::max_element(logits, logits + e.count), all = 0, chosen = 0;
  auto score = [&](int i) {
    return e.sigmoid ? 1 / (1 + std::exp(-logits[i])) : std::exp(logits[i] - peak);
  };
  thread_local std::vector<float> merits;
  merits.assign(logits, logits + e.count);
  for (int i = 0; e.choice_bias && i < e.count; i++) merits[i] = score(i) + e.choice_bias[i];
  for (int rank = 0; rank < e.chosen; rank++) {
    int best = std::max_element(merits.begin(), merits.end()) - merits.begin();
    merits[best] = -INFINITY;
    routes[rank] = {best, score(best), 0};
    chosen += routes[rank].weight;
  }
  for (int i = 0; !e.renormalise && !e.sigmoid && i < e.count; i++) all += score(i);
  float total = e.renormalise ? chosen + float(e.epsilon) : e.sigmoid ? 1 : all;
  for (Route* route = routes; route < routes + e.chosen; route++)
    route->weight *= (e.scales ? e.scales[route->expert] : 1) / total;
}

inline void experts(Pool& pool, Scratch& staging, Scratch& results, const Op& op,
                    const Batch& batch, int rows) {
  const Experts& e = op.experts;
  std::vector<Route> routes(rows * e.chosen);
  pool.for_each(rows, [&](int row) { choose_experts(e, op.extra[row], &routes[row * e.chosen]); });

  std::vector<int> starts(e.count + 1);
  std::vector<Source> sources(routes.size());
  for (const Route& route : routes) starts[route.expert + 1]++;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<Run> gate_runs, down_runs;
  for (int i = 0; i < e.count; i++) {
    int first = starts[i], count = starts[i + 1] - first;
    add_runs(gate_runs, e.gate_up + i, e.gate_up_biases ? e.gate_up_biases[i] : nullptr, first,
             count);
    add_runs(down_runs, e.down + i, e.down_biases ? e.down_biases[i] : nullptr, first, count);
  }
  for (size_t i = 0; i < routes.size(); i++) {
    Route& route = routes[i];
    route.place = starts[route.expert]++;
    float scale = e.weighs_inputs ? std::exchange(route.weight, 1.f) : 1;
    sources[route.place] = {int(i / e.chosen), scale};
  }

  int inner_stride = round_up(e.down->inputs, PANEL) + 16;
  float* memory = results.get<float>(routes.size() * (inner_stride + op.output.stride));
  Op gated = op, down{};
  gated.kind = e.gated ? GATED : LINEAR, gated.extra = {};
  gated.output = {memory, inner_stride, e.down->inputs};
  down.kind = LINEAR, down.input = gated.output, down.output = op.output;
  down.output.data = memory + routes.size() * inner_stride;
  linear(pool, staging, gated, batch, gate_runs, sources.data());
  linear(pool, staging, down, batch, down_runs);

  pool.for_each(rows, [&](int row) {
    for (int i = 0; i < op.output.width; i += LANES) {
      Floats sum{};
      for (int rank = 0; rank < e.chosen; rank++) {
        const Route& route = routes[row * e.chosen + rank];
        sum = multiply_add(load(down.output[route.place] + i), splat(route.weight), sum);
      }
      store(op.output[row] + i, sum);
    }
  });
}
