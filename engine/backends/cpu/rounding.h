// Mixes a row of inputs and rounds it to bytes. int8.py says how and why.
#pragma once
#include <vector>

#include "dot_products.h"

constexpr int MIXED = 64, MOST_MIXED_BLOCKS = 32;
constexpr float LARGEST = 127, LARGEST_NORM = 179, LEAST_SCALE = 1e-30f;

struct Mixing {
  const float* gains;          // [padded]
  const float* across_blocks;  // [blocks][blocks]
  long blocks;                 // that are mixed with each other
  long inputs, padded;
};

struct RoundedRow {
  float scale;
  int sum;
};

// The rounds of the Hadamard transform that stay within a vector.
template <int DISTANCE = 1>
INLINE Floats mix_lanes(Floats v) {
  const Floats signs = (lane_numbers(EachLane()) & DISTANCE) != 0 ? splat(-1) : splat(1);
  v = swapped<DISTANCE>(v, EachLane()) + signs * v;
  if constexpr (2 * DISTANCE < LANES) return mix_lanes<2 * DISTANCE>(v);
  return v;
}

// Mixes the block at `first` into one row of each of some panels. It comes out 8 times too large.
INLINE void mix_block(const Mixing& mixing, const float* row, long first, float* panels) {
  constexpr int VECTORS = MIXED / LANES;
  Floats v[VECTORS];
#pragma GCC unroll 16
  for (long i = 0; i < VECTORS; i++) {
    const long at = first + i * LANES;
    v[i] = mix_lanes(at < mixing.inputs ? load(row + at) * load(mixing.gains + at) : Floats{});
  }
#pragma GCC unroll 4
  for (int distance = 1; distance < VECTORS; distance *= 2)
#pragma GCC unroll 16
    for (int i = 0; i < VECTORS; i++)
      if (i & distance) v[i] = std::exchange(v[i - distance], v[i - distance] + v[i]) - v[i];
#pragma GCC unroll 16
  for (int i = 0; i < VECTORS; i++)
    store(panels + i / 2 * MOST_MIXED_BLOCKS * TILE_COLUMNS + i % 2 * LANES, v[i]);
}

// Returns the largest magnitude of an input, or of a + 2/3 b in a pair.
INLINE float mix_row(const Mixing& mixing, const float* row, float* out) {
  alignas(LINE_BYTES) float panels[MIXED * MOST_MIXED_BLOCKS];
  const long blocks = mixing.blocks;
  Floats top = {};
  for (long first = 0; first < mixing.padded; first += blocks * MIXED) {
    for (long block = 0; block < blocks; block++)
      mix_block(mixing, row, first + block * MIXED, panels + block * TILE_COLUMNS);
    for_each_tile(blocks, [&](auto height, int block) ALWAYS_INLINE {
      for (long at = 0; at < MIXED; at += TILE_COLUMNS) {
        Floats tile[height][2] = {};
        const float* panel = panels + at * MOST_MIXED_BLOCKS;
        multiply_tile<height>(tile, mixing.across_blocks + block * blocks, blocks, 1, panel, blocks);
#pragma GCC unroll 32
        for (int i = 0; i < 2 * height.value; i++) {
          const Floats v = tile[i / 2][i % 2], pair = v + swapped<1>(v, EachLane()) * (2.f / 3);
          store(out + first + (block + i / 2) * MIXED + at + i % 2 * LANES, v);
          top = larger(top, larger(magnitude(v), magnitude(pair)));
        }
      }
    });
  }
  return largest(top);
}

INLINE Four pair_totals(Floats v) {
  const Four four = folded(v);
  return four + Four{four[1], four[0], four[3], four[2]};
}

// Rounds by the row's scale, and sets its sum. Returns the largest norm of what shares a 16-bit sum.
INLINE float round_groups(const float* mixed, long groups, InputGroup* out, RoundedRow& row) {
  const float inverse = 1 / row.scale;
  Four top = {}, all = {};
  for (InputGroup* group = out; group < out + groups; group++, mixed += GROUP) {
    Floats sums = {}, squares = {};
#pragma GCC unroll 4
    for (int at = 0; at < GROUP; at += LANES) {
      const Floats steps = load(mixed + at) * inverse, shifted = steps + ROUND;
      store_low_bytes(group->quads + at / 4, (Ints)shifted);
      sums = at ? sums + (shifted - ROUND) : shifted - ROUND;
      squares = at ? squares + steps * steps : steps * steps;
    }
    const Four totals = pair_totals(sums), cancels = totals * -WEIGHT_OFFSET + ROUND;
    for (int pair : {0, 1}) group->cancels[pair] = read<uint32_t>((const float*)&cancels + 2 * pair);
    top = larger(top, pair_totals(squares));
    all += totals;
  }
  row.sum = all[0] + all[2];
  return std::sqrt(larger(top[0], top[2]));
}

static RoundedRow round_row(const Mixing& mixing, const float* inputs, InputGroup* out) {
  thread_local std::vector<Floats> scratch;
  scratch.resize(larger<size_t>(scratch.size(), mixing.padded / LANES));
  float* mixed = (float*)scratch.data();
  RoundedRow row = {larger(mix_row(mixing, inputs, mixed) / LARGEST, LEAST_SCALE)};
  const float norm = round_groups(mixed, mixing.padded / GROUP, out, row);
  if (norm > LARGEST_NORM) {  // which is rare
    row.scale *= norm / LARGEST_NORM;
    round_groups(mixed, mixing.padded / GROUP, out, row);
  }
  return {row.scale / std::sqrt(float(MIXED)), row.sum};
}
