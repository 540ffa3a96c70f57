// A mixture of experts. Each expert multiplies its own rows together, and a row adds its experts'
// results from the likeliest down, so the batch does not show in the sum.
#pragma once

#include <numeric>

#include "linear.h"

struct Route {
  int expert;
  float weight;
  int place;  // among all routes, sorted by expert
};

// Of equal logits, the first wins.
inline void choose_experts(const Experts& e, const float* logits, Route* routes) {
  float peak = *std::max_element(logits, logits + e.count), all = 0, chosen = 0;
  std::vector<bool> taken(e.count);
  for (int rank = 0; rank < e.chosen; rank++) {
    int best = -1;
    for (int i = 0; i < e.count; i++)
      if (!taken[i] && (best < 0 || logits[i] > logits[best])) best = i;
    taken[best] = true;
    routes[rank] = {best, std::exp(logits[best] - peak), 0};
    chosen += routes[rank].weight;
  }
  for (int i = 0; !e.renormalise && i < e.count; i++) all += std::exp(logits[i] - peak);
  for (Route* route = routes; route < routes + e.chosen; route++)
    route->weight *= (e.scales ? e.scales[route->expert] : 1) / (e.renormalise ? chosen : all);
}

inline void experts(Pool& pool, Scratch& staging, Scratch& results, const Op& op,
                    const Batch& batch, int rows) {
  const Experts& e = op.experts;
  std::vector<Route> routes(rows * e.chosen);
  pool.for_each(rows, [&](int row) { choose_experts(e, op.extra[row], &routes[row * e.chosen]); });

  std::vector<int> starts(e.count + 1), sources(routes.size());
  for (const Route& route : routes) starts[route.expert + 1]++;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<Run> gate_runs, down_runs;
  for (int i = 0; i < e.count; i++) {
    add_runs(gate_runs, e.gate_up + i, starts[i], starts[i + 1] - starts[i]);
    add_runs(down_runs, e.down + i, starts[i], starts[i + 1] - starts[i]);
  }
  for (size_t i = 0; i < routes.size(); i++)
    sources[routes[i].place = starts[routes[i].expert]++] = i / e.chosen;

  int inner_stride = round_up(e.down->inputs, PANEL) + 16;
  float* memory = results.get<float>(routes.size() * (inner_stride + op.output.stride));
  Op gated = op, down{};
  gated.kind = GATED, gated.output = {memory, inner_stride, e.down->inputs};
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
