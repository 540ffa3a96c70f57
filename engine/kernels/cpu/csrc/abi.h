// The structures that Python fills in. abi.py mirrors them field for field.
#pragma once

#include <cstdint>

enum Format : int64_t { FLOAT32, FLOAT16, BFLOAT16, FIXED12, FIXED8 };
enum Kind : int64_t { EMBED, ROTARY, SELECT, LINEAR, GATED, HEAD, ATTENTION };

struct Matrix {
  char* data;
  int64_t format, outputs, inputs;
};

struct Batch {
  int64_t tokens, spans, logit_count, table_width, mask_words;
  const int32_t *token_ids, *positions, *slots, *query_starts, *block_tables, *logit_rows;
  const uint32_t* masks;
};

// One layer's view of the paged cache. For each block and KV head it holds the keys as
// [head_dim][block_size], so that one vector scores many of them, then the values as
// [block_size][head_dim].
struct Attention {
  float* cache;
  int64_t block_stride, block_size, heads, kv_heads, head_dim, window;
  double scale, softcap;  // of the scores. A window or a cap of 0 is none.
  const float *query_norm, *key_norm;
};

// Activations are float32 rows, `stride` floats apart.
struct Rows {
  float* data;
  int64_t stride;
  float* operator[](int64_t row) const { return data + row * stride; }
};

struct Op {
  int64_t kind;
  int64_t selected;  // whether the rows are the batch's logit rows, not all its tokens
  Rows input, output;
  Rows extra;  // LINEAR: the residual, if any. ATTENTION: cosines and sines, if any.
  Matrix matrix;
  const float *norm, *bias;
  double epsilon;
  const float* frequencies;  // ROTARY
  Attention attention;       // ROTARY reads head_dim only
};
