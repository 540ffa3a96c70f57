// How the codes of quantized weights are packed, in any format.
//
// A panel is a run of blocks, and a block has up to eight groups of 32 inputs. A group has a line
// for each bit of its codes, and a line has four bytes for each column. A step is four inputs.
#pragma once

#include "bytes.h"
#include "weights.h"

constexpr int GROUP = 32, GROUP_STEPS = GROUP / 4, BLOCK_GROUPS = 8;
constexpr int QUANT_BLOCK = GROUP * BLOCK_GROUPS, LINE = 4 * PANEL;

// A byte for each of a step's inputs. Low nibbles come first, two steps to a line, then the rest.
template <int BITS>
INLINE Words load_codes(const char* lines, int step, int column) {
  auto line = [&](int index) { return load<Words>(lines + index * LINE + 4 * column); };
  Words bytes = BITS == 8 ? line(step) : line(step / 2) >> step % 2 * 4 & 0x0f0f0f0f;
  if constexpr (BITS == 5)
    bytes |= (step < 4 ? line(4) << (4 - step) : line(4) >> (step - 4)) & 0x10101010;
  if constexpr (BITS == 6) bytes |= (line(4 + step / 4) >> step % 4 * 2 & 0x03030303) << 4;
  return bytes;
}

// `words` has each step's four codes for each column, a byte each.
template <int BITS>
void store_codes(const uint32_t (&words)[GROUP_STEPS][PANEL], char* to) {
  uint32_t lines[BITS][PANEL] = {};
  for (int step = 0; step < GROUP_STEPS; step++)
    for (int column = 0; column < PANEL; column++) {
      uint32_t word = words[step][column], high = word >> 4 & 0x0f0f0f0f;
      if constexpr (BITS == 8) lines[step][column] = word;
      else lines[step / 2][column] |= (word & 0x0f0f0f0f) << step % 2 * 4;
      if constexpr (BITS == 5) lines[4][column] |= high << step;
      if constexpr (BITS == 6) lines[4 + step / 4][column] |= high << step % 4 * 2;
    }
  std::memcpy(to, lines, sizeof lines);
}
