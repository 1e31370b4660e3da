// Matrix products in 8-bit integers, on weights packed once into panels of [inputs / 4][TILE_COLUMNS][4].
// Each row of inputs is mixed and rounded as the weights were; int8.py says how and why.
#include <utility>
#include <vector>

#include "dot_products.h"
#include "panels.h"
#include "tape.h"

namespace {

constexpr int MIXED = 64, LARGEST = 127;

typedef int8_t Bytes __attribute__((vector_size(LANES)));
using Quad = int32_t;  // four bytes that are neighbours along a product's depth

// The rounds of the Hadamard transform that stay within a vector.
template <int DISTANCE = 1>
INLINE Floats mix_lanes(Floats v) {
  const Floats signs = (lane_numbers(EachLane()) & DISTANCE) != 0 ? splat(-1) : splat(1);
  v = swapped<DISTANCE>(v, EachLane()) + signs * v;
  if constexpr (2 * DISTANCE < LANES) return mix_lanes<2 * DISTANCE>(v);
  return v;
}

// Mixes a block, of which `count` inputs exist, and returns the largest magnitude in each lane.
INLINE Floats mix_block(const float* in, long count, float* out) {
  constexpr int VECTORS = MIXED / LANES;
  Floats v[VECTORS], top = {};
  for (int i = 0; i < VECTORS; i++) {
    const Floats inputs = i * LANES < count ? load(in + i * LANES) : Floats{};
    v[i] = mix_lanes(inputs / std::sqrt(float(MIXED)));
  }
  for (int distance = 1; distance < VECTORS; distance *= 2)
    for (int i = 0; i < VECTORS; i++)
      if (i & distance) v[i] = std::exchange(v[i - distance], v[i - distance] + v[i]) - v[i];
  for (int i = 0; i < VECTORS; i++) {
    store(out + i * LANES, v[i]);
    top = larger(top, larger(v[i], -v[i]));
  }
  return top;
}

// Writes `padded` bytes, and returns their scale.
float round_row(const float* row, long inputs, long padded, int8_t* out) {
  thread_local std::vector<float> scratch;
  scratch.resize(larger<size_t>(scratch.size(), padded));
  float* mixed = scratch.data();
  Floats top = splat(1e-30f);
  for (long at = 0; at < padded; at += MIXED) top = larger(top, mix_block(row + at, inputs - at, mixed + at));
  const float scale = largest(top) / LARGEST, inverse = 1 / scale;
  for (long at = 0; at < padded; at += LANES) {
    const Ints nearest = (Ints)(load(mixed + at) * inverse + ROUND);
    const Bytes bytes = __builtin_convertvector(nearest + INPUT_OFFSET, Bytes);
    memcpy(out + at, &bytes, sizeof bytes);
  }
  return scale;
}

// tile[i][:] += the products of a[i * row_step] and one row of a panel
template <int ROWS>
INLINE void multiply_quads(Ints (&tile)[ROWS][2], const Quad* a, long row_step, const Quad* weights) {
  const Ints low = read<Ints>(weights), high = read<Ints>(weights + LANES);
#pragma GCC unroll 16
  for (int i = 0; i < ROWS; i++) {
    const Ints x = read<Quad>(a + i * row_step) + Ints{};
    tile[i][0] = add_products(tile[i][0], x, low);
    tile[i][1] = add_products(tile[i][1], x, high);
  }
}

// One panel's weights, and for each of its columns their sum, their scale and the bias.
struct Panel {
  const Quad* weights;
  const int* sums;
  const float *scales, *bias;
};

void multiply_panel(const Quad* x, const float* x_scales, const Panel panel, long depth, const Patch patch) {
  for_each_tile(patch.rows, [&](auto height, int first) {
    Ints tile[height][2];
    for (auto& row : tile)
      for (int half : {0, 1}) row[half] = -INPUT_OFFSET * read<Ints>(panel.sums + half * LANES);
    const Quad* a = x + first * depth;
    patch.sweep(panel.weights, depth, first, height, [&](long k) ALWAYS_INLINE {
      multiply_quads<height>(tile, a + k, depth, panel.weights + k * TILE_COLUMNS);
    });
    auto scaled = [&](Ints sums, int row, int at) {
      const Floats products = __builtin_convertvector(sums, Floats);
      return products * x_scales[row] * load(panel.scales + at) + load(panel.bias + at);
    };
#pragma GCC unroll 16
    for (int i = 0; i < height.value; i++)
      patch.store_row(first + i, scaled(tile[i][0], first + i, 0), scaled(tile[i][1], first + i, LANES));
  });
}

}  // namespace

extern "C" Status int8_linear(long threads, long type, const float* x, const int8_t* weights, const int* sums,
                              const float* scales, const float* bias, float* out, long rows, long inputs,
                              long outputs, long activation) {
  return guarded([&] {
    const long padded = parts_of(inputs, MIXED) * MIXED, depth = padded / sizeof(Quad);
    thread_local std::vector<Quad> scratch;
    scratch.resize(larger<size_t>(scratch.size(), rows * depth));
    Quad* rounded = scratch.data();
    std::vector<float> x_scales(rows);
    parallel_for(threads_for(ELEMENT_COST * rows * inputs, threads), rows, [&](long row) {
      x_scales[row] = round_row(x + row * inputs, inputs, padded, (int8_t*)(rounded + row * depth));
    });
    const Result result = {out, rows, outputs, activation};
    for_each_patch(threads, result, padded, sizeof(int8_t), [&](const Patch& patch) {
      const long row = patch.first_row, column = patch.first_column;
      const Quad* quads = (const Quad*)weights + column * depth;
      const Panel panel = {quads, sums + column, scales + column, bias + column};
      multiply_panel(rounded + row * depth, &x_scales[row], panel, depth, patch);
    });
  });
}
REPLAYABLE(int8_linear)
