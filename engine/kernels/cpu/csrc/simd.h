// The vector operations that the kernels are written in. The compiler's flags pick the width.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__x86_64__)
// GCC 12 warns about the undefined vectors in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef int16_t NarrowShorts __attribute__((vector_size(2 * LANES)));
typedef uint16_t NarrowBits __attribute__((vector_size(2 * LANES)));
typedef int8_t NarrowBytes __attribute__((vector_size(2 * LANES)));

template <class T = Floats>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Ints splat(int32_t x) { return x - Ints{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__)
  return (Floats)vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + sum;
#endif
}

// Each lane holds two int16 values, and gains both products.
INLINE Ints multiply_add(Ints a, Ints b, Ints sum) {
#if defined(__AVX512VNNI__)
  // With the intrinsic, GCC copies every accumulator to another register and back.
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#elif defined(__AVX512F__)
  return sum + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVXVNNI__)
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#elif defined(__AVX2__)
  // With a plain sum, GCC adds two steps' products together first, and runs out of registers.
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
  return sum;
#else
  return sum + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

INLINE Floats widen_bfloat16(const void* from) {
#if defined(__AVX512F__)
  return (Floats)((Ints)_mm512_cvtepu16_epi32(load<__m256i>(from)) << 16);
#elif defined(__AVX2__)
  return (Floats)((Ints)_mm256_cvtepu16_epi32(load<__m128i>(from)) << 16);
#else
  return (Floats)(__builtin_convertvector(load<NarrowBits>(from), Ints) << 16);
#endif
}

INLINE Floats widen_float16(const void* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
  return (Floats)vcvt_f32_f16(load<float16x4_t>(from));
#else
  // The multiplication corrects the exponent's bias, for subnormal numbers too.
  Ints bits = __builtin_convertvector(load<NarrowBits>(from), Ints);
  Floats magnitude = (Floats)((bits & 0x7fff) << 13) * 0x1p112f;
  return (Floats)((Ints)magnitude | (bits & 0x8000) << 16);
#endif
}

// To the nearest, and at most the largest finite one.
INLINE uint16_t to_float16(float x) {
  float size = std::min(std::fabs(x), 65504.f);
#if defined(__AVX2__)
  return _cvtss_sh(std::copysign(size, x), _MM_FROUND_TO_NEAREST_INT);
#else
  uint32_t sign = load<uint32_t>(&x) >> 16 & 0x8000, bits = load<uint32_t>(&size) - (112 << 23);
  if (size < 0x1p-14f) return sign | std::lrint(size * 0x1p24f);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
#endif
}

INLINE uint16_t to_bfloat16(float x) {
  uint32_t bits = load<uint32_t>(&x);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE Ints widen_int8(const void* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi16(load<__m256i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi16(load<__m128i>(from));
#else
  return (Ints) __builtin_convertvector(load<NarrowBytes>(from), Shorts);
#endif
}

// Each count is from 0 to 7.
INLINE Shorts shift_left(Shorts x, Shorts counts) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // No such shift exists, so look up the power of two. An index with its top bit set gives 0.
  __m256i powers = _mm256_set1_epi64x(0x8040201008040201);
  return x * (Shorts)_mm256_shuffle_epi8(powers, (__m256i)(counts | INT16_MIN));
#else
  return x << counts;
#endif
}

// Each lane trades places with the one whose number differs in the bit `distance`.
INLINE Floats exchange_lanes(Floats x, int distance) {
  Floats exchanged{};
  UNROLL for (int lane = 0; lane < LANES; lane++) exchanged[lane] = x[lane ^ distance];
  return exchanged;
}

INLINE Ints lane_numbers() {
  static constexpr int32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(NUMBERS);
}

// Folds the lanes pairwise, always in the same order.
template <class Combine>
INLINE float fold(Floats x, Combine combine) {
  UNROLL for (int half = LANES / 2; half; half /= 2) x = combine(x, exchange_lanes(x, half));
  return x[0];
}
INLINE float lane_sum(Floats x) { return fold(x, [](Floats a, Floats b) { return a + b; }); }
INLINE float lane_max(Floats x) { return fold(x, [](Floats a, Floats b) { return max(a, b); }); }

// To the nearest integer, for |x| < 2^22: the addition leaves it in the low mantissa bits.
INLINE Ints round_to_ints(Floats x) { return (Ints)(x + 0x1.8p23f) - 0x4b400000; }

// Good to two units in the last place. Gives 0 below -60, which keeps slow subnormals out.
INLINE Floats exp(Floats x) {
  Floats clamped = x > 80.f ? splat(80.f) : x;
  Ints power = round_to_ints(clamped * 1.44269504f);
  Floats rest = multiply_add(to_floats(power), splat(-0.693359375f), clamped);
  rest = multiply_add(to_floats(power), splat(2.12194440e-4f), rest);
  constexpr float TAYLOR[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  Floats series = splat(1.f / 5040);
  UNROLL for (float term : TAYLOR) series = multiply_add(series, rest, splat(term));
  return x < -60.f ? Floats{} : series * (Floats)((power + 127) << 23);
}

// Near 0 the series is used, since 1 - 2 / (exp(2x) + 1) loses its digits there.
INLINE Floats tanh(Floats x) {
  Floats square = x * x;
  Floats series = x + x * square * (-1.f / 3 + square * (2.f / 15 - square * (17.f / 315)));
  return square < 0.04f ? series : 1.f - 2.f / (exp(x + x) + 1.f);
}

INLINE Floats soft_cap(Floats x, float cap) { return cap * tanh(x / cap); }

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// Calls `body` with `n` (1 to MAX) as a compile-time constant, so that tiles stay in registers.
template <int MAX, class Body>
INLINE void with_constant(int n, Body body) {
  if constexpr (MAX > 1)
    if (n < MAX) return with_constant<MAX - 1>(n, body);
  body(std::integral_constant<int, MAX>{});
}
