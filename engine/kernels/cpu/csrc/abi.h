// The structures that Python fills in. abi.py mirrors them field for field.
#pragma once

#include <cstdint>

enum Format : int64_t {
  FLOAT32, FLOAT16, BFLOAT16, FIXED12, FIXED8,                // weights.h
  ROTATED4, ROTATED5, ROTATED8,                               // rotated.h
  Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, IQ4_NL, IQ4_XS, MXFP4,  // quants.h
};
enum Kind : int64_t {
  EMBED, ROTARY, SELECT, LINEAR, GATED, HEAD, ATTENTION, ADD, MULTIPLY, EXPERTS, CONVOLVE, SCAN,
  LAYER_NORM, PICTURES,
};
enum Activation : int64_t { IDENTITY, SILU, GELU, SIGMOID, EXACT_GELU, SQUARED_RELU, CLAMPED };

struct Matrix {
  char* data;
  int64_t format, outputs, inputs;
};

struct Batch {
  int64_t tokens, spans, logit_count, table_width, mask_words;
  const int32_t *token_ids, *positions, *slots, *query_starts, *block_tables, *logit_rows;
  const uint32_t* masks;
  const int32_t* scans;  // for each span: its state's slot or -1, the tokens in it, and those to be
  const int32_t* adapters;  // for each token, the index of its adapter or -1
  // These are null in a step that has nothing to do with pictures.
  const int32_t* horizons;        // for each token, the last position that it sees
  const int32_t* rope_positions;  // for each token, on each of three axes
  const int32_t* picture_indices;  // for each token, its row of `picture_rows` or -1
  const float* picture_rows;
};

// One layer's view of the paged cache, in a float format. The stride is in values.
struct Cache {
  void* data;
  int64_t format, block_stride, block_size;
};

// For each block and KV head, the cache holds the keys as [head_dim][block_size], so that one
// vector scores many of them, then the values as [block_size][head_dim].
struct Attention {
  int64_t heads, kv_heads, head_dim, window;
  int64_t chunk;          // a query sees only its own chunk of so many positions, unless this is 0
  int64_t shares_keys;    // the input has only queries, and another layer fills the cache
  double scale, softcap;  // of the scores. A window or a cap of 0 is none.
  double growth;          // queries grow by this much of log(1 + (position + offset) / period)
  int64_t growth_period, growth_offset;
  const float *query_norm, *key_norm, *value_norm;
  const float* sinks;  // for each head, a score that shares in the weights, with no value
};

// A causal convolution, and the delta net or Mamba-2 layer behind it. The cache holds each token's inputs.
struct Recurrence {
  const float* taps;  // [tap_count][channels], the oldest first
  int64_t tap_count, key_heads, value_heads, key_dim, value_dim;
  int64_t tiled;  // whether value head h reads key head h % key_heads, and not h / their ratio
  const float *decay_rates, *time_bias;
  const float* skips;  // Mamba-2 has these: for each head, the share of its input in its output
  float* states;
  int64_t state_stride;
};

struct Experts {
  const Matrix *gate_up, *down;  // all of one format and shape
  int64_t count, chosen;
  int64_t gated;          // otherwise `gate_up` is only the layer before the activation
  int64_t sigmoid;        // each expert is scored by itself, and not by a softmax
  int64_t renormalise;    // whether the chosen experts' weights add up to 1
  int64_t weighs_inputs;  // and not the results
  double epsilon;         // added to the sum that weights are divided by
  const float* scales;       // of each expert's weight, if any
  const float* choice_bias;  // added to the scores for choosing, and not for weighing
  const float *const *gate_up_biases, *const *down_biases;  // of each expert, if any
};

// One adapter's change to one matrix, in a float format. With a rank of 0 there is none.
struct LowRank {
  int64_t format, rank;
  const void* down;     // [rank][inputs], padded to whole strips
  const void* up;       // for each strip of columns, the ranks that it reads: [rank][LORA_STRIP]
  const float* scales;  // of each rank
  const int32_t *first_ranks, *offsets;  // of each strip: its first rank, and its place in `up`
};

// Activations are float32 rows, `stride` floats apart, and padded to whole panels.
struct Rows {
  float* data;
  int64_t stride, width;
  float* operator[](int64_t row) const { return data + row * stride; }
};

struct Op {
  int64_t kind;
  int64_t selected;  // whether the rows are the batch's logit rows, not all its tokens
  Rows input, output;
  Rows extra;  // a residual, RoPE's angles, or what gates, routes or decays the input
  Matrix matrix;
  const LowRank* loras;  // one for each adapter, if there are any
  const float *norm, *bias;
  double epsilon;
  int64_t activation;
  double scale;              // ADD, ROTARY: of the result. HEAD: the soft cap, or 0.
                             // With a CLAMPED gate: its limit.
  int64_t groups;            // ADD: the parts of a row that are normed apart
  int64_t part, parts;       // PICTURES: which of the parts of a picture's row it reads
  const float* frequencies;  // ROTARY
  const float* axes;         // ROTARY: for each frequency, the axis whose position it takes
  Cache cache;
  Attention attention;
  Recurrence recurrence;
  Experts experts;
};
