// Grouped-query attention, read in place from the paged cache. It is causal, but within a picture.
//
// A score is summed in dimension order and an output in position order, and a position that a
// query cannot see has a weight of exactly 0. So its result is the same in any chunk or batch.
#pragma once

#include "cache.h"
#include "rows.h"

constexpr int TILE_QUERIES = 6;
constexpr int TILE_VECTORS = REGISTERS == 32 ? 4 : 2;
constexpr int ITEM_QUERIES = 4 * TILE_QUERIES;  // queries that share each read of keys and values
constexpr int CHUNK_POSITIONS = 64;             // values that stay in L1 for all of them
constexpr int MAX_HEAD_DIM = 512, QUERY_STRIDE = MAX_HEAD_DIM + 16;

template <class C>
INLINE typename C::Value* head_cache(const Op& op, int64_t block, int kv_head) {
  return C::block(op.cache, block) + kv_head * 2 * op.cache.block_size * op.attention.head_dim;
}

INLINE void normalise(const Op& op, float* head, const float* norm) {
  if (!norm) return;
  float factor = rms_factor(head, op.attention.head_dim, op.epsilon);
  for (int i = 0; i < op.attention.head_dim; i++) head[i] = head[i] * factor * norm[i];
}

INLINE void rotate(const Op& op, float* head, int token) {
  const float* angles = op.extra[token];
  for (int i = 0, half = op.extra.width / 2; i < half; i++) {
    float low = head[i], high = head[half + i], cos = angles[i], sin = angles[half + i];
    head[i] = low * cos - high * sin;
    head[half + i] = high * cos + low * sin;
  }
}

// Applies RoPE in place to one KV head's queries and key, and writes key and value to the cache.
template <class C>
void write_cache(const Op& op, const Batch& batch, int token, int kv_head) {
  const Attention& a = op.attention;
  int dim = a.head_dim, group = a.heads / a.kv_heads, size = op.cache.block_size;
  float *row = op.input[token], scale = a.scale;
  int64_t grown = batch.positions[token] + a.growth_offset;
  if (a.growth) scale *= 1 + a.growth * std::log1p(grown / a.growth_period);
  for (float* query = row + kv_head * group * dim; group--; query += dim) {
    normalise(op, query, a.query_norm);
    rotate(op, query, token);
    for (int i = 0; i < dim; i++) query[i] *= scale;
  }
  if (a.shares_keys) return;
  float *key = row + (a.heads + kv_head) * dim, *value = key + a.kv_heads * dim;
  normalise(op, key, a.key_norm);
  rotate(op, key, token);
  normalise(op, value, a.value_norm);
  auto* cache = head_cache<C>(op, batch.slots[token] / size, kv_head);
  int offset = batch.slots[token] % size;
  for (int i = 0; i < dim; i++) cache[i * size + offset] = C::rounded(key[i]);
  for (int i = 0; i < dim; i++) cache[(size + offset) * dim + i] = C::rounded(value[i]);
}

// Up to LANES neighbouring keys of one block. Lanes past the block's end hold junk, which the next
// strip's scores or the causal mask overwrite.
template <class C>
struct Strip {
  const typename C::Value* keys;
  int position;
};

template <class C, int QUERIES>
void score_tile(const float* queries, const Strip<C>* strips, int dim, int block_size,
                float* scores, int stride) {
  Floats sums[QUERIES][TILE_VECTORS];
  UNROLL for (int q = 0; q < QUERIES; q++)
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[q][v] = Floats{};
  for (int64_t i = 0, at = 0; i < dim; i++, at += block_size) {
    Floats keys[TILE_VECTORS];
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) keys[v] = C::read(strips[v].keys + at);
    UNROLL for (int q = 0; q < QUERIES; q++) {
      Floats query = splat(queries[q * QUERY_STRIDE + i]);
      UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        sums[q][v] = multiply_add(query, keys[v], sums[q][v]);
    }
  }
  UNROLL for (int q = 0; q < QUERIES; q++)
    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
      store(scores + q * stride + strips[v].position, sums[q][v]);
}

template <class C, int QUERIES>
void value_tile(const float* weights, int stride, const typename C::Value* const* values, int count,
                int first_dim, float* out) {
  Floats sums[QUERIES][TILE_VECTORS];
  UNROLL for (int q = 0; q < QUERIES; q++)
    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
      sums[q][v] = load(out + q * QUERY_STRIDE + first_dim + v * LANES);
  for (int64_t i = 0; i < count; i++) {
    Floats value[TILE_VECTORS];
    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
      value[v] = C::read(values[i] + first_dim + v * LANES);
    UNROLL for (int q = 0; q < QUERIES; q++) {
      Floats weight = splat(weights[int64_t{q} * stride + i]);
      UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        sums[q][v] = multiply_add(weight, value[v], sums[q][v]);
    }
  }
  UNROLL for (int q = 0; q < QUERIES; q++)
    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
      store(out + q * QUERY_STRIDE + first_dim + v * LANES, sums[q][v]);
}

// Turns the scores in [first, end) into unnormalised weights, 0 outside [visible, visible_end), and
// returns their sum. `first` and `end` are multiples of LANES, so a position keeps its lane.
inline float softmax(float* scores, int first, int visible, int visible_end, int end, float cap,
                     const float* sink) {
  if (cap)
    for (int i = first; i < end; i += LANES) store(scores + i, soft_cap(load(scores + i), cap));
  std::fill(scores + first, scores + visible, -INFINITY);
  std::fill(scores + visible_end, scores + end, -INFINITY);
  Floats peaks = splat(-INFINITY), total{};
  for (int i = first; i < end; i += LANES) peaks = max(peaks, load(scores + i));
  float peak = lane_max(peaks);
  for (int i = first; i < end; i += LANES) {
    Floats weights = exp(load(scores + i) - peak);
    store(scores + i, weights);
    total += weights;
  }
  return lane_sum(total) + (sink ? std::exp(*sink - peak) : 0);
}

// A span's queries for one KV head are numbered token by token, then head by head.
struct AttentionItem {
  int span, first_query, queries;
};

template <class C>
void attend(const Op& op, const Batch& batch, AttentionItem item, int kv_head) {
  const Attention& a = op.attention;
  const int dim = a.head_dim, size = op.cache.block_size, group = a.heads / a.kv_heads;
  const int32_t* table = batch.block_tables + item.span * batch.table_width;
  auto token = [&](int q) {
    return batch.query_starts[item.span] + (item.first_query + q) / group;
  };
  auto head = [&](int q) { return kv_head * group + (item.first_query + q) % group; };
  auto column = [&](int q) { return head(q) * dim; };
  auto position = [&](int q) { return batch.positions[token(q)]; };
  auto visible_end = [&](int q) {
    return (batch.horizons ? batch.horizons[token(q)] : position(q)) + 1;
  };
  auto visible = [&](int q) -> int {
    if (a.chunk) return position(q) / a.chunk * a.chunk;
    return a.window ? std::max<int>(0, position(q) + 1 - a.window) : 0;
  };
  auto place = [&](int q) {
    return batch.positions[batch.query_starts[item.span]] + (item.first_query + q) / group;
  };
  auto for_tiles = [&](auto body) {
    for (int q = 0; q < item.queries; q += TILE_QUERIES)
      with_constant<TILE_QUERIES>(item.queries - q, [&](auto height) { body(q, height); });
  };

  int first = visible(0), end = place(item.queries - 1) + 1;
  for (int q = 0; q < item.queries; q++)
    first = std::min(first, visible(q)), end = std::max(end, visible_end(q));
  const int stride = round_up(end, 32) + 16;  // an odd number of cache lines avoids set conflicts
  thread_local Scratch scratch;
  float* scores = scratch.get<float>(size_t(item.queries) * stride);
  alignas(64) float queries[ITEM_QUERIES * QUERY_STRIDE], out[ITEM_QUERIES * QUERY_STRIDE];
  for (int q = 0; q < item.queries; q++) {
    std::copy_n(op.input[token(q)] + column(q), dim, queries + q * QUERY_STRIDE);
    std::fill_n(out + q * QUERY_STRIDE, round_up(dim, TILE_VECTORS * LANES), 0.f);
  }

  for (int block = first / size, offset = 0; block * size + offset < end;) {
    Strip<C> strips[TILE_VECTORS];
    for (int v = 0; v < TILE_VECTORS; v++) {
      if (block * size + offset >= end) {
        strips[v] = strips[v - 1];
        continue;
      }
      strips[v] = {head_cache<C>(op, table[block], kv_head) + offset, block * size + offset};
      if ((offset += LANES) >= size) block++, offset = 0;
    }
    for_tiles([&](int q, auto height) {
      score_tile<C, height()>(queries + q * QUERY_STRIDE, strips, dim, size, scores + q * stride,
                           stride);
    });
  }

  float totals[ITEM_QUERIES];
  for (int q = 0; q < item.queries; q++) {
    // A leaf's own score is summed in its position's lane, as it will be once it is committed.
    float* row = scores + q * stride;
    std::swap(row[position(q)], row[place(q)]);
    totals[q] = softmax(row, first / LANES * LANES, visible(q), visible_end(q),
                        round_up(end, LANES), a.softcap, a.sinks ? a.sinks + head(q) : nullptr);
    std::swap(row[position(q)], row[place(q)]);
  }

  for (int start = first, block = first / size, offset = first % size; start < end;
       start += CHUNK_POSITIONS) {
    const typename C::Value* values[CHUNK_POSITIONS];
    int count = std::min(CHUNK_POSITIONS, end - start);
    for (int i = 0; i < count; i++) {
      values[i] = head_cache<C>(op, table[block], kv_head) + (size + offset) * dim;
      if (++offset == size) block++, offset = 0;
    }
    for (int first_dim = 0; first_dim < dim; first_dim += TILE_VECTORS * LANES)
      for_tiles([&](int q, auto height) {
        value_tile<C, height()>(scores + q * stride + start, stride, values, count, first_dim,
                             out + q * QUERY_STRIDE);
      });
  }

  for (int q = 0; q < item.queries; q++) {
    float *result = op.output[token(q)] + column(q), inverse = 1 / totals[q];
    for (int i = 0; i < dim; i++) result[i] = out[q * QUERY_STRIDE + i] * inverse;
  }
}

// All keys are written before any is read, so a span can attend to blocks that another span of the
// same step computes. Items go KV head by KV head, which keeps a shared prefix in one core's cache.
template <class C>
void attention(C, Pool& pool, const Op& op, const Batch& batch) {
  constexpr int WRITE_TOKENS = 16;
  int kv_heads = op.attention.kv_heads, group = op.attention.heads / kv_heads;
  int runs = ceil_div(batch.tokens, WRITE_TOKENS);
  pool.for_each(kv_heads * runs, [&](int item) {
    int first = item % runs * WRITE_TOKENS;
    for (int token = first; token < std::min<int>(batch.tokens, first + WRITE_TOKENS); token++)
      write_cache<C>(op, batch, token, item / runs);
  });

  std::vector<AttentionItem> items;
  for (int span = 0; span < batch.spans; span++) {
    int queries = (batch.query_starts[span + 1] - batch.query_starts[span]) * group;
    for (int first = 0; first < queries; first += ITEM_QUERIES)
      items.push_back({span, first, std::min(ITEM_QUERIES, queries - first)});
  }
  int count = items.size();
  pool.for_each(kv_heads * count,
                [&](int i) { attend<C>(op, batch, items[i % count], i / count); });
}
