// Dot products of bytes. Each int32 lane holds four weights, and gains their products with four
// activations. Every instruction set gives the exact sum.
#pragma once

#include "simd.h"

typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(4 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(4 * LANES)));
typedef int8_t LaneBytes __attribute__((vector_size(LANES)));

enum Codes {
  TINY,    // so small that eight steps fit in int16 sums
  SMALL,   // 0 to 63
  SIGNED,  // any int8
};

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

// VNNI takes unsigned weights, so signed ones are raised by this much.
constexpr int SIGNED_OFFSET = 128;

template <Codes CODES>
INLINE Ints add_products(Ints weights, Ints x, Ints sum) {
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(x));
#endif
  return sum;
}

template <Codes>
constexpr bool SHORT_SUMS = false;

#elif defined(__AVX2__)

constexpr int SIGNED_OFFSET = 0;

template <Codes CODES>
constexpr bool SHORT_SUMS = CODES == TINY;

// Signed weights give their signs to the activations. A pair of products then fits in an int16.
template <Codes CODES>
INLINE Ints pair_products(Ints weights, Ints x) {
#if defined(__AVX512F__)
  __m512i w = (__m512i)weights, a = (__m512i)x;
  if constexpr (CODES == SIGNED)
    a = _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(w), __m512i{}, a), w = _mm512_abs_epi8(w);
  return (Ints)_mm512_maddubs_epi16(w, a);
#else
  __m256i w = (__m256i)weights, a = (__m256i)x;
  if constexpr (CODES == SIGNED) a = _mm256_sign_epi8(a, w), w = _mm256_abs_epi8(w);
  return (Ints)_mm256_maddubs_epi16(w, a);
#endif
}

template <Codes CODES>
INLINE Ints add_products(Ints weights, Ints x, Ints sum) {
  Ints pairs = pair_products<CODES>(weights, x);
  if constexpr (!SHORT_SUMS<CODES>) return multiply_add(pairs, splat(0x10001), sum);
  asm("vpaddw %2, %1, %0" : "=v"(sum) : "v"(pairs), "v"(sum));  // see multiply_add
  return sum;
}

#else

constexpr int SIGNED_OFFSET = 0;

template <Codes>
constexpr bool SHORT_SUMS = false;

template <Codes CODES>
INLINE Ints add_products(Ints weights, Ints x, Ints sum) {
#if defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)x);
#else
  Shorts w = (Shorts)weights, a = (Shorts)x;
  Ints pairs = (Ints)((w << 8 >> 8) * (a << 8 >> 8) + (w >> 8) * (a >> 8));
  return sum + (pairs << 16 >> 16) + (pairs >> 16);
#endif
}

#endif

#if defined(__ARM_FEATURE_MATMUL_INT8)

// The sums of two rows and four columns. Each i8mm instruction takes two of each, and eight inputs.
struct Square {
  int32x4_t left, right;

  INLINE void add(Ints step, Ints next_step, const int8_t* upper, const int8_t* lower) {
    int8x16_t x = vcombine_s8(vld1_s8(upper), vld1_s8(lower));
    left = vmmlaq_s32(left, x, (int8x16_t)vzip1q_s32((int32x4_t)step, (int32x4_t)next_step));
    right = vmmlaq_s32(right, x, (int8x16_t)vzip2q_s32((int32x4_t)step, (int32x4_t)next_step));
  }

  INLINE Ints row(int index) const {
    int64x2_t a = (int64x2_t)left, b = (int64x2_t)right;
    return (Ints)(index ? vzip2q_s64(a, b) : vzip1q_s64(a, b));
  }
};

#endif

// Adds STEPS steps to ROWS rows and two vectors of columns. `weights(step, half)` gives a vector,
// and `values(row)` the row's activations from the first step on.
template <Codes CODES, int STEPS, int ROWS, class Weights, class Values>
INLINE void add_steps(Weights weights, Values values, Ints (&products)[ROWS][2]) {
#if defined(__ARM_FEATURE_MATMUL_INT8)
  if constexpr (ROWS > 1) {
    UNROLL for (int half = 0; half < 2; half++) {
      Square squares[ceil_div(ROWS, 2)] = {};
      UNROLL for (int step = 0; step < STEPS; step += 2) {
        Ints first = weights(step, half), second = weights(step + 1, half);
        UNROLL for (int row = 0; row < ROWS; row += 2)
          squares[row / 2].add(first, second, values(row) + 4 * step,
                               values(std::min(row + 1, ROWS - 1)) + 4 * step);
      }
      UNROLL for (int row = 0; row < ROWS; row++)
        products[row][half] += squares[row / 2].row(row % 2);
    }
    return;
  }
#endif
  UNROLL for (int step = 0; step < STEPS; step++) {
    Ints w[2] = {weights(step, 0), weights(step, 1)};
    UNROLL for (int row = 0; row < ROWS; row++) {
      Ints value = splat(load<int32_t>(values(row) + 4 * step));
      UNROLL for (int half = 0; half < 2; half++)
        products[row][half] = add_products<CODES>(w[half], value, products[row][half]);
    }
  }
}

// Adds up each lane's two int16 values.
INLINE Ints add_pairs(Ints x) {
#if defined(__AVX512F__)
  return (Ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1));
#elif defined(__AVX2__)
  return (Ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1));
#else
  return (x << 16 >> 16) + (x >> 16);
#endif
}

// Each byte, from 0 to 15, picks an entry of the table.
INLINE Words look_up(const int8_t (&table)[16], Words indices) {
#if defined(__AVX512F__)
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)indices);
#elif defined(__AVX2__)
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)),
                                    (__m256i)indices);
#elif defined(__aarch64__)
  return (Words)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices);
#else
  Bytes found;
  for (int i = 0; i < 4 * LANES; i++) found[i] = table[((Bytes)indices)[i]];
  return (Words)found;
#endif
}

INLINE Ints bytes_to_ints(const void* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  return __builtin_convertvector(load<LaneBytes>(from), Ints);
#endif
}

// Each byte goes into both halves of its lane.
INLINE Halves bytes_to_halves(const void* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  __m256i everywhere = _mm256_set1_epi64x(load<int64_t>(from));
  __m256i filled = _mm256_shuffle_epi8(everywhere, (__m256i)(lane_numbers() * 0x01010101));
  return (Halves)((Shorts)filled >> 8);
#else
  Words each = (Words)bytes_to_ints(from);
  return (Halves)(each << 16 | (each & 0xffff));
#endif
}

// Each lane is from -127 to 127.
INLINE void store_as_bytes(int8_t* to, Ints x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x),
                                   _mm256_extracti128_si256((__m256i)x, 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
#else
  store(to, __builtin_convertvector(x, LaneBytes));
#endif
}
