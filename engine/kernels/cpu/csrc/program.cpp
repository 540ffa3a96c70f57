// The library's entry points. A whole forward pass is one call, made without the GIL.
#include "attention.h"
#include "experts.h"
#include "gguf.h"
#include "quantize.h"
#include "recurrent.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Context {
  Pool pool;
  Scratch staging, results;
};

static void run(Context& context, const Op& op, const Batch& batch) {
  int rows = op.selected ? batch.logit_count : batch.tokens;
  if (!rows) return;
  Pool& pool = context.pool;
  switch (op.kind) {
    case EMBED:
      return with_format(op.matrix.format, [&](auto layout) {
        pool.for_each(rows, [&](int row) {
          unpack_column(layout, op.matrix, batch.token_ids[row], op.output[row]);
        });
      });
    case ROTARY:
      return pool.for_each(rows, [&](int row) { rotary(op, batch, row); });
    case SELECT:
      for (int row = 0; row < rows; row++)
        std::copy_n(op.input[batch.logit_rows[row]], op.input.stride, op.output[row]);
      return;
    case ADD:
      return pool.for_each(rows, [&](int row) { add(op, row); });
    case LAYER_NORM:
      return pool.for_each(rows, [&](int row) { layer_norm(op, row); });
    case PICTURES:
      for (int row = 0; batch.picture_indices && row < rows; row++) add_picture(op, batch, row);
      return;
    case MULTIPLY:
      return pool.for_each(rows, [&](int row) { multiply(op, row); });
    case ATTENTION:
      return with_floats(op.cache.format, [&](auto type) { attention(type, pool, op, batch); });
    case CONVOLVE:
      return with_floats(op.cache.format, [&](auto type) { convolve(type, pool, op, batch); });
    case SCAN:
      return with_floats(op.cache.format, [&](auto type) { scan(type, pool, op, batch); });
    case EXPERTS:
      return experts(pool, context.staging, context.results, op, batch, rows);
    default:
      std::vector<Run> runs;
      add_runs(runs, &op.matrix, op.bias, 0, rows);
      return linear(pool, context.staging, op, batch, runs);
  }
}

// Lets abi.py check its mirror of each structure. 0 for a name that this build does not know.
EXPORT int64_t td_size_of(const char* name) {
  const std::pair<const char*, size_t> sizes[] = {
      {"Matrix", sizeof(Matrix)},         {"Batch", sizeof(Batch)},
      {"Cache", sizeof(Cache)},           {"Attention", sizeof(Attention)},
      {"Recurrence", sizeof(Recurrence)}, {"Experts", sizeof(Experts)},
      {"Rows", sizeof(Rows)},             {"Op", sizeof(Op)},
      {"LowRank", sizeof(LowRank)},
  };
  for (auto [known, size] : sizes)
    if (!std::strcmp(name, known)) return size;
  return 0;
}

EXPORT Context* td_open(int threads) { return new Context{Pool(threads), {}, {}}; }

EXPORT void td_close(Context* context) { delete context; }

EXPORT int64_t td_packed_bytes(const Matrix* matrix) {
  int64_t bytes = 0;
  with_format(matrix->format, [&](auto layout) {
    bytes = ceil_div(matrix->outputs, PANEL) * layout.panel_bytes(matrix->inputs);
  });
  return bytes + sizeof(Floats);  // unpack_column loads a whole vector to get one weight
}

EXPORT void td_pack(Context* context, const Matrix* source, const Matrix* packed) {
  with_format(packed->format, [&](auto layout) { pack(layout, context->pool, *source, *packed); });
}

EXPORT void td_run(Context* context, const Op* ops, int64_t count, const Batch* batch) {
  for (int64_t i = 0; i < count; i++) run(*context, ops[i], *batch);
}
