// Causal grouped-query attention, read in place from the paged cache.
//
// A score is summed in dimension order and an output in position order, and a position that a
// query cannot see has a weight of exactly 0. So a query's result is the same in any chunk or batch.
#pragma once

#include "linear.h"

constexpr int TILE_QUERIES = 6;
constexpr int TILE_VECTORS = REGISTERS == 32 ? 4 : 2;
constexpr int ITEM_QUERIES = 4 * TILE_QUERIES;  // queries that share each read of keys and values
constexpr int CHUNK_POSITIONS = 64;             // values that stay in L1 for all of them
constexpr int MAX_HEAD_DIM = 256;

INLINE float* head_cache(const Attention& a, int64_t block, int kv_head) {
  return a.cache + block * a.block_stride + kv_head * 2 * a.block_size * a.head_dim;
}

INLINE void rotate(float* head, int dim, const float* norm, float epsilon, const float* angles,
                   float scale) {
  if (norm) {
    float factor = rms_factor(head, dim, epsilon);
    for (int i = 0; i < dim; i++) head[i] = head[i] * factor * norm[i];
  }
  for (int i = 0, half = angles ? dim / 2 : 0; i < half; i++) {
    float low = head[i], high = head[half + i], cos = angles[i], sin = angles[half + i];
    head[i] = low * cos - high * sin;
    head[half + i] = high * cos + low * sin;
  }
  for (int i = 0; i < dim; i++) head[i] *= scale;
}

// Applies RoPE in place to one KV head's queries and key, and writes key and value to the cache.
inline void write_cache(const Op& op, const Batch& batch, int token, int kv_head) {
  const Attention& a = op.attention;
  int dim = a.head_dim, group = a.heads / a.kv_heads, size = a.block_size;
  float* row = op.input[token];
  const float* angles = op.extra.data ? op.extra[token] : nullptr;
  for (int head = kv_head * group; head < (kv_head + 1) * group; head++)
    rotate(row + head * dim, dim, a.query_norm, op.epsilon, angles, a.scale);
  float* key = row + (a.heads + kv_head) * dim;
  rotate(key, dim, a.key_norm, op.epsilon, angles, 1);
  float* cache = head_cache(a, batch.slots[token] / size, kv_head);
  int offset = batch.slots[token] % size;
  for (int i = 0; i < dim; i++) cache[i * size + offset] = key[i];
  std::copy_n(key + a.kv_heads * dim, dim, cache + (size + offset) * dim);
}

// Up to LANES neighbouring keys of one block. Lanes past the block's end hold junk, which the next
// strip's scores or the causal mask overwrite.
struct Strip {
  const float* keys;
  int position;
};

template <int QUERIES>
void score_tile(const float* queries, const Strip* strips, int dim, int block_size, float* scores,
                int stride) {
  Floats sums[QUERIES][TILE_VECTORS];
  UNROLL for (int q = 0; q < QUERIES; q++)
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[q][v] = Floats{};
  for (int64_t i = 0, at = 0; i < dim; i++, at += block_size) {
    Floats keys[TILE_VECTORS];
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) keys[v] = load(strips[v].keys + at);
    UNROLL for (int q = 0; q < QUERIES; q++) {
      Floats query = splat(queries[q * MAX_HEAD_DIM + i]);
      UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        sums[q][v] = multiply_add(query, keys[v], sums[q][v]);
    }
  }
  UNROLL for (int q = 0; q < QUERIES; q++)
    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
      store(scores + q * stride + strips[v].position, sums[q][v]);
}

template <int QUERIES>
void value_tile(const float* weights, int stride, const float* const* values, int count,
                int first_dim, float* out) {
  Floats sums[QUERIES][TILE_VECTORS];
  UNROLL for (int q = 0; q < QUERIES; q++)
    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
      sums[q][v] = load(out + q * MAX_HEAD_DIM + first_dim + v * LANES);
  for (int64_t i = 0; i < count; i++) {
    Floats value[TILE_VECTORS];
    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
      value[v] = load(values[i] + first_dim + v * LANES);
    UNROLL for (int q = 0; q < QUERIES; q++) {
      Floats weight = splat(weights[int64_t{q} * stride + i]);
      UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        sums[q][v] = multiply_add(weight, value[v], sums[q][v]);
    }
  }
  UNROLL for (int q = 0; q < QUERIES; q++)
    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
      store(out + q * MAX_HEAD_DIM + first_dim + v * LANES, sums[q][v]);
}

// Turns the scores in [first, end) into unnormalised weights, 0 outside [visible, visible_end), and
// returns their sum. `first` and `end` are multiples of LANES, so a position keeps its lane.
inline float softmax(float* scores, int first, int visible, int visible_end, int end, float cap) {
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
  return lane_sum(total);
}

// A span's queries for one KV head are numbered token by token, then head by head.
struct AttentionItem {
  int span, first_query, queries;
};

inline void attend(const Op& op, const Batch& batch, AttentionItem item, int kv_head) {
  const Attention& a = op.attention;
  const int dim = a.head_dim, size = a.block_size, group = a.heads / a.kv_heads;
  const int32_t* table = batch.block_tables + item.span * batch.table_width;
  auto token = [&](int q) { return batch.query_starts[item.span] + (item.first_query + q) / group; };
  auto column = [&](int q) { return (kv_head * group + (item.first_query + q) % group) * dim; };
  auto visible_end = [&](int q) { return batch.positions[token(q)] + 1; };
  auto visible = [&](int q) { return a.window ? std::max<int>(0, visible_end(q) - a.window) : 0; };
  auto for_tiles = [&](auto body) {
    for (int q = 0; q < item.queries; q += TILE_QUERIES)
      with_constant<TILE_QUERIES>(item.queries - q, [&](auto height) { body(q, height); });
  };

  const int first = visible(0), end = visible_end(item.queries - 1);
  const int stride = round_up(end, 32) + 16;  // an odd number of cache lines avoids set conflicts
  thread_local Scratch scratch;
  float* scores = scratch.get<float>(size_t(item.queries) * stride);
  alignas(64) float queries[ITEM_QUERIES * MAX_HEAD_DIM], out[ITEM_QUERIES * MAX_HEAD_DIM];
  for (int q = 0; q < item.queries; q++) {
    std::copy_n(op.input[token(q)] + column(q), dim, queries + q * MAX_HEAD_DIM);
    std::fill_n(out + q * MAX_HEAD_DIM, round_up(dim, TILE_VECTORS * LANES), 0.f);
  }

  for (int block = first / size, offset = 0; block * size + offset < end;) {
    Strip strips[TILE_VECTORS];
    for (int v = 0; v < TILE_VECTORS; v++) {
      if (block * size + offset >= end) {
        strips[v] = strips[v - 1];
        continue;
      }
      strips[v] = {head_cache(a, table[block], kv_head) + offset, block * size + offset};
      if ((offset += LANES) >= size) block++, offset = 0;
    }
    for_tiles([&](int q, auto height) {
      score_tile<height()>(queries + q * MAX_HEAD_DIM, strips, dim, size, scores + q * stride,
                           stride);
    });
  }

  float totals[ITEM_QUERIES];
  for (int q = 0; q < item.queries; q++)
    totals[q] = softmax(scores + q * stride, first / LANES * LANES, visible(q), visible_end(q),
                        round_up(end, LANES), a.softcap);

  for (int start = first, block = first / size, offset = first % size; start < end;
       start += CHUNK_POSITIONS) {
    const float* values[CHUNK_POSITIONS];
    int count = std::min(CHUNK_POSITIONS, end - start);
    for (int i = 0; i < count; i++) {
      values[i] = head_cache(a, table[block], kv_head) + (size + offset) * dim;
      if (++offset == size) block++, offset = 0;
    }
    for (int first_dim = 0; first_dim < dim; first_dim += TILE_VECTORS * LANES)
      for_tiles([&](int q, auto height) {
        value_tile<height()>(scores + q * stride + start, stride, values, count, first_dim,
                             out + q * MAX_HEAD_DIM);
      });
  }

  for (int q = 0; q < item.queries; q++) {
    float *result = op.output[token(q)] + column(q), inverse = 1 / totals[q];
    for (int i = 0; i < dim; i++) result[i] = out[q * MAX_HEAD_DIM + i] * inverse;
  }
}

// All keys are written before any is read, so a span can attend to blocks that another span of the
// same step computes. Items go KV head by KV head, which keeps a shared prefix in one core's cache.
inline void attention(Pool& pool, const Op& op, const Batch& batch) {
  constexpr int WRITE_TOKENS = 16;
  int kv_heads = op.attention.kv_heads, group = op.attention.heads / kv_heads;
  int runs = ceil_div(batch.tokens, WRITE_TOKENS);
  pool.for_each(kv_heads * runs, [&](int item) {
    int first = item % runs * WRITE_TOKENS;
    for (int token = first; token < std::min<int>(batch.tokens, first + WRITE_TOKENS); token++)
      write_cache(op, batch, token, item / runs);
  });

  std::vector<AttentionItem> items;
  for (int span = 0; span < batch.spans; span++) {
    int queries = (batch.query_starts[span + 1] - batch.query_starts[span]) * group;
    for (int first = 0; first < queries; first += ITEM_QUERIES)
      items.push_back({span, first, std::min(ITEM_QUERIES, queries - first)});
  }
  int count = items.size();
  pool.for_each(kv_heads * count, [&](int i) { attend(op, batch, items[i % count], i / count); });
}
