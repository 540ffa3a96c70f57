// Fills the layouts of quants.h from the blocks of a GGUF file.
#pragma once

#include "quants.h"

// One group of one row in GGUF's own layout.
template <Format FORMAT>
struct FileGroup {
  using Q = Quant<FORMAT>;
  static constexpr int INPUTS = Q::HAS_HEADER ? QUANT_BLOCK : GROUP;
  static constexpr int BYTES = FORMAT == Q4_K     ? 144
                               : FORMAT == Q5_K   ? 176
                               : FORMAT == Q6_K   ? 210
                               : FORMAT == IQ4_XS ? 136
                               : FORMAT == MXFP4  ? 17
                                                  : 2 + 4 * Q::BITS;
  uint8_t codes[GROUP];
  int8_t small_scales[2];  // of each part, or the scale and the minimum
  const uint8_t* float_scales;

  FileGroup(const uint8_t* block, int g) : float_scales(FORMAT == Q6_K ? block + 208 : block) {
    if constexpr (FORMAT == Q8_0) {
      std::memcpy(codes, block + 2, GROUP);
    } else if constexpr (Q::MINIMA) {
      const uint8_t *s = block + 4, *high = block + 16, *low = block + BYTES - 128 + g / 2 * GROUP;
      for (int i = 0; i < GROUP; i++)
        codes[i] = (low[i] >> g % 2 * 4 & 15) | (Q::BITS == 5 ? (high[i] >> g & 1) << 4 : 0);
      small_scales[0] = g < 4 ? s[g] & 63 : (s[g + 4] & 15) | s[g - 4] >> 6 << 4;
      small_scales[1] = g < 4 ? s[g + 4] & 63 : s[g + 4] >> 4 | s[g] >> 6 << 4;
    } else if constexpr (FORMAT == Q6_K) {
      const uint8_t *low = block + g / 4 * 64 + g % 2 * GROUP, *high = block + 128 + g / 4 * GROUP;
      for (int i = 0; i < GROUP; i++)
        codes[i] = (low[i] >> g % 4 / 2 * 4 & 15) | (high[i] >> g % 4 * 2 & 3) << 4;
      std::memcpy(small_scales, block + 192 + 2 * g, 2);
    } else {
      const uint8_t* low = FORMAT == IQ4_XS ? block + 8 + 16 * g : block + BYTES - 16;
      for (int i = 0; i < 16; i++) codes[i] = low[i] & 15, codes[16 + i] = low[i] >> 4;
      if constexpr (FORMAT == Q5_0)
        for (int i = 0; i < GROUP; i++) codes[i] |= (load<uint32_t>(block + 2) >> i & 1) << 4;
      if constexpr (FORMAT == IQ4_XS) {
        int high = load<uint16_t>(block + 2) >> 2 * g & 3;
        small_scales[0] = ((block[4 + g / 2] >> g % 2 * 4 & 15) | high << 4) - 32;
      }
    }
  }
};

template <Format FORMAT>
void copy_group(const Matrix& source, int panel, int first, char* block) {
  using Q = Quant<FORMAT>;
  using File = FileGroup<FORMAT>;
  int group = first % QUANT_BLOCK / GROUP;
  char* scales = block + Q::offset(group, Q::BITS);
  uint32_t words[GROUP_STEPS][PANEL] = {};
  for (int column = 0; column < PANEL; column++) {
    int64_t row = std::min<int64_t>(panel * PANEL + column, source.outputs - 1);
    const char* at = source.data + (row * source.inputs + first) / File::INPUTS * File::BYTES;
    File file(reinterpret_cast<const uint8_t*>(at), group);
    for (int step = 0; step < GROUP_STEPS; step++)
      words[step][column] = load<uint32_t>(file.codes + 4 * step);
    if constexpr (FORMAT == MXFP4)  // halved, since the table's values are doubled
      scales[column] = std::max(file.float_scales[0] - 1, 0);
    for (int i = 0; FORMAT != MXFP4 && i < 1 + Q::MINIMA; i++)
      std::memcpy((Q::HAS_HEADER ? block : scales) + 2 * (i * PANEL + column),
                  file.float_scales + 2 * i, 2);
    for (int i = 0; Q::HAS_HEADER && i < Q::PARTS + Q::MINIMA; i++)
      scales[i * PANEL + column] = file.small_scales[i];
  }
  store_codes<Q::BITS>(words, block + Q::offset(group, 0));
}

template <Format FORMAT>
void pack(Quant<FORMAT>, Pool& pool, const Matrix& source, const Matrix& packed) {
  using Q = Quant<FORMAT>;
  pool.for_each(ceil_div(source.outputs, PANEL), [&](int panel) {
    char* start = packed.data + panel * Q::panel_bytes(source.inputs);
    for (int first = 0; first < source.inputs; first += GROUP)
      copy_group<FORMAT>(source, panel, first, start + first / QUANT_BLOCK * Q::BLOCK_BYTES);
  });
}
