// The library's entry points. A whole forward pass is one call, made without the GIL.
#include "attention.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Context {
  Pool pool;
  Scratch scratch;
};

static void rotary(const Op& op, const Batch& batch, int token) {
  for (int i = 0, half = op.attention.head_dim / 2; i < half; i++) {
    float angle = float(batch.positions[token]) * op.frequencies[i];
    op.output[token][i] = std::cos(angle);
    op.output[token][half + i] = std::sin(angle);
  }
}

static void run(Context& context, const Op& op, const Batch& batch) {
  int rows = op.selected ? batch.logit_count : batch.tokens;
  if (!rows) return;
  Pool& pool = context.pool;
  switch (op.kind) {
    case EMBED:
      return with_layout(op.matrix.format, [&](auto layout) {
        pool.for_each(rows, [&](int row) {
          unpack_column<decltype(layout)>(op.matrix, batch.token_ids[row], op.output[row]);
        });
      });
    case ROTARY:
      return pool.for_each(rows, [&](int row) { rotary(op, batch, row); });
    case SELECT:
      for (int row = 0; row < rows; row++)
        std::copy_n(op.input[batch.logit_rows[row]], op.input.stride, op.output[row]);
      return;
    case ATTENTION:
      return attention(pool, op, batch);
    default:
      return with_layout(op.matrix.format, [&](auto layout) {
        linear<decltype(layout)>(pool, context.scratch, op, batch, rows);
      });
  }
}

// Whether this processor can run the named build. Ask the portable build, which always can.
EXPORT int td_supports(const char* name) {
  auto is = [&](const char* other) { return !std::strcmp(name, other); };
#if defined(__x86_64__)
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512vl");
  unsigned eax = 0, unused;
  __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused);
  if (is("avx2")) return avx2;
  if (is("avx_vnni")) return avx2 && eax >> 4 & 1;
  if (is("avx512")) return avx512;
  if (is("avx512_vnni")) return avx512 && __builtin_cpu_supports("avx512vnni");
#endif
  return is("portable");
}

// Lets abi.py check its mirror of each structure. 0 for a name that this build does not know.
EXPORT int64_t td_size_of(const char* name) {
  const std::pair<const char*, size_t> sizes[] = {
      {"Matrix", sizeof(Matrix)}, {"Batch", sizeof(Batch)}, {"Attention", sizeof(Attention)},
      {"Rows", sizeof(Rows)},     {"Op", sizeof(Op)},
  };
  for (auto [known, size] : sizes)
    if (!std::strcmp(name, known)) return size;
  return 0;
}

EXPORT Context* td_open(int threads) { return new Context{Pool(threads), {}}; }

EXPORT void td_close(Context* context) { delete context; }

EXPORT int64_t td_packed_bytes(const Matrix* matrix) {
  int64_t bytes = 0;
  with_layout(matrix->format, [&](auto layout) {
    bytes = ceil_div(matrix->outputs, PANEL) * layout.panel_bytes(matrix->inputs);
  });
  return bytes + sizeof(Floats);  // unpack_column loads a whole vector to get one weight
}

EXPORT void td_pack(Context* context, const Matrix* source, const Matrix* packed) {
  with_layout(packed->format,
              [&](auto layout) { pack<decltype(layout)>(context->pool, *source, *packed); });
}

EXPORT void td_run(Context* context, const Op* ops, int64_t count, const Batch* batch) {
  for (int64_t i = 0; i < count; i++) run(*context, ops[i], *batch);
}
