// Layers that carry a state: short convolutions, gated delta nets and Mamba-2.
//
// Each token's inputs are paged like keys, and are always read back from there. A layer's state
// is a function of them, scanned token by token, so a saved one only spares scanning them again.
// That keeps a result the same under any chunks, drafts and prefix hits.
#pragma once

#include "cache.h"
#include "rows.h"

// One span's cached inputs.
template <class C>
struct History {
  const Op& op;
  const int32_t* table;

  static int width(const Op& op) { return op.input.width + op.extra.width; }

  const typename C::Value* at(int position) const {
    int size = op.cache.block_size;
    return C::block(op.cache, table[position / size]) + position % size * width(op);
  }

  // `out` has room for whole vectors.
  void convolve(int position, int first, int count, float* out) const {
    const Recurrence& r = op.recurrence;
    for (int i = 0; i < count; i += LANES)
      store(out + i, op.bias ? load(op.bias + first + i) : Floats{});
    for (int back = std::min<int>(position, r.tap_count - 1); back >= 0; back--) {
      const auto* x = at(position - back) + first;
      const float* taps = r.taps + (r.tap_count - 1 - back) * op.input.width + first;
      for (int i = 0; i < count; i += LANES)
        store(out + i, multiply_add(C::read(x + i), load(taps + i), load(out + i)));
    }
    for (int i = 0; i < count; i += LANES) store(out + i, activate(load(out + i), op.activation));
  }
};

template <class C>
void write_inputs(Pool& pool, const Op& op, const Batch& batch) {
  pool.for_each(batch.tokens, [&](int token) {
    int slot = batch.slots[token], size = op.cache.block_size;
    auto* to = C::block(op.cache, slot / size) + slot % size * History<C>::width(op);
    for (const Rows& rows : {op.input, op.extra})
      for (int i = 0; i < rows.width; i++) *to++ = C::rounded(rows[token][i]);
  });
}

template <class C>
void convolve(C, Pool& pool, const Op& op, const Batch& batch) {
  write_inputs<C>(pool, op, batch);
  pool.for_each(batch.tokens, [&](int token) {
    const int32_t* starts = batch.query_starts;
    int span = std::upper_bound(starts, starts + batch.spans, token) - starts - 1;
    History<C> history{op, batch.block_tables + span * batch.table_width};
    history.convolve(batch.positions[token], 0, op.input.width, op.output[token]);
  });
}

constexpr int STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * LANES;

// Decays a strip of the state, writes `change` under the key, and adds the query's read to `out`.
INLINE void write_and_read(float* strip, int key_dim, int stride, const float* query,
                           const float* key, float decay, const Floats (&change)[STRIP_VECTORS],
                           Floats (&out)[STRIP_VECTORS]) {
  for (int k = 0; k < key_dim; k++) {
    Floats written = splat(key[k]), read = splat(query[k]);
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
      float* at = strip + k * stride + v * LANES;
      Floats next = multiply_add(change[v], written, load(at) * decay);
      store(at, next);
      out[v] = multiply_add(next, read, out[v]);
    }
  }
}

// One token, on one head's state of [key_dim][stride]. The output takes the place of the value.
inline void delta_rule(float* state, int key_dim, int stride, const float* query, const float* key,
                       float* value, float decay, float beta) {
  for (int first = 0; first < stride; first += STRIP) {
    Floats change[STRIP_VECTORS] = {}, out[STRIP_VECTORS] = {};
    for (int k = 0; k < key_dim; k++)
      UNROLL for (int v = 0; v < STRIP_VECTORS; v++)
        change[v] =
            multiply_add(load(state + k * stride + first + v * LANES), splat(key[k]), change[v]);
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++)
      change[v] = (load(value + first + v * LANES) - change[v] * decay) * beta;
    write_and_read(state + first, key_dim, stride, query, key, decay, change, out);
    std::memcpy(value + first, out, sizeof out);
  }
}

// Mamba-2's step, in the same layout: its C is the query, its B the key, and its x the value.
inline void mamba_rule(float* state, int key_dim, int stride, const float* query, const float* key,
                       float* value, float decay, float time, float skip) {
  for (int first = 0; first < stride; first += STRIP) {
    Floats change[STRIP_VECTORS], out[STRIP_VECTORS];
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
      Floats x = load(value + first + v * LANES);
      change[v] = x * time, out[v] = x * skip;
    }
    write_and_read(state + first, key_dim, stride, query, key, decay, change, out);
    std::memcpy(value + first, out, sizeof out);
  }
}

template <class C>
void scan_head(const Op& op, const Batch& batch, int span, int head) {
  constexpr float UNIT_EPSILON = 1e-6f;
  const Recurrence& r = op.recurrence;
  const int key_dim = r.key_dim, value_dim = r.value_dim, stride = round_up(value_dim, STRIP);
  const int key_head = r.tiled ? head % r.key_heads : head / (r.value_heads / r.key_heads);
  const int slot = batch.scans[3 * span], folded = batch.scans[3 * span + 1],
            kept = batch.scans[3 * span + 2];
  const int first_token = batch.query_starts[span], start = batch.positions[first_token];
  const int end = start + batch.query_starts[span + 1] - first_token;
  History<C> history{op, batch.block_tables + span * batch.table_width};

  thread_local Scratch scratch;
  int key_room = round_up(key_dim, LANES), floats = (key_dim + 1) * stride + 2 * key_room;
  float *state = scratch.get<float>(floats), *value = state + key_dim * stride;
  float *query = value + stride, *key = query + key_room;
  std::fill_n(state, floats, 0.f);
  float* saved = slot < 0 ? nullptr : r.states + slot * r.state_stride + head * key_dim * value_dim;
  for (int k = 0; folded && k < key_dim; k++)
    std::copy_n(saved + k * value_dim, value_dim, state + k * stride);

  for (int position = folded; position < end; position++) {
    history.convolve(position, key_head * key_dim, key_dim, query);
    history.convolve(position, (r.key_heads + key_head) * key_dim, key_dim, key);
    history.convolve(position, 2 * r.key_heads * key_dim + head * value_dim, value_dim, value);
    std::fill(value + value_dim, value + stride, 0.f);

    // The time steps are the last of a token's inputs.
    const auto* steps = history.at(position) + History<C>::width(op) - r.value_heads;
    float time = C::read(steps + head)[0] + r.time_bias[head];
    time = std::max(time, 0.f) + std::log1p(std::exp(-std::fabs(time)));  // softplus
    float decay = std::exp(-r.decay_rates[head] * time);
    if (r.skips) {
      mamba_rule(state, key_dim, stride, query, key, value, decay, time, r.skips[head]);
    } else {
      float query_factor = rms_factor(query, key_dim, UNIT_EPSILON / key_dim) / key_dim;
      float key_factor =
          rms_factor(key, key_dim, UNIT_EPSILON / key_dim) / std::sqrt(float(key_dim));
      for (int k = 0; k < key_dim; k++) query[k] *= query_factor, key[k] *= key_factor;
      float beta = 1 / (1 + std::exp(-C::read(steps - r.value_heads + head)[0]));
      delta_rule(state, key_dim, stride, query, key, value, decay, beta);
    }

    for (int k = 0; saved && position + 1 == kept && k < key_dim; k++)
      std::copy_n(state + k * stride, value_dim, saved + k * value_dim);
    if (position < start) continue;
    float* out = op.output[first_token + position - start] + head * value_dim;
    float factor = op.norm ? rms_factor(value, value_dim, op.epsilon) : 1;
    for (int i = 0; i < value_dim; i++) out[i] = value[i] * factor * (op.norm ? op.norm[i] : 1);
  }
}

template <class C>
void scan(C, Pool& pool, const Op& op, const Batch& batch) {
  write_inputs<C>(pool, op, batch);
  int spans = batch.spans;
  pool.for_each(spans * op.recurrence.value_heads,
                [&](int item) { scan_head<C>(op, batch, item % spans, item / spans); });
}
