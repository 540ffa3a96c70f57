// The values of the paged cache, in any float format. A vector load may run past the last block.
#pragma once

#include "weights.h"

template <Format FORMAT>
struct Cached {
  using Value = std::conditional_t<FORMAT == FLOAT32, float, uint16_t>;

  static INLINE Value* block(const Cache& cache, int64_t index) {
    return static_cast<Value*>(cache.data) + index * cache.block_stride;
  }

  static INLINE Floats read(const Value* from) {
    return Layout<FORMAT>::widen(reinterpret_cast<const char*>(from));
  }

  static INLINE Value rounded(float x) {
    if constexpr (FORMAT == FLOAT32) return x;
    else return FORMAT == FLOAT16 ? to_float16(x) : to_bfloat16(x);
  }
};

template <class Body>
void with_floats(int64_t format, Body body) {
  switch (format) {
    case FLOAT32: return body(Cached<FLOAT32>{});
    case FLOAT16: return body(Cached<FLOAT16>{});
    case BFLOAT16: return body(Cached<BFLOAT16>{});
  }
}
