// Matrix products in 8-bit integers, on weights packed once into panels of [inputs / 4][TILE_COLUMNS][4].
#include <vector>

#include "panels.h"
#include "rounding.h"
#include "tape.h"

namespace {

// One panel's weights, and for each of its columns their scale and the bias.
struct Panel {
  const WeightGroup* weights;
  const float *scales, *bias;
};

void multiply_panel(const InputGroup* x, const RoundedRow* rows, const Panel panel, long depth,
                    const Patch patch) {
  __builtin_prefetch(panel.scales), __builtin_prefetch(panel.bias);
  for_each_tile<INT8_TILE_ROWS>(patch.rows, [&](auto height, int first) {
    Words tile[height][2];
#pragma GCC unroll 16
    for (int i = 0; i < height.value; i++) tile[i][0] = tile[i][1] = first_sum(rows[first + i].sum) + Words{};
    const InputGroup* a = x + first * depth;
    patch.sweep(panel.weights, depth, first, height, [&](long k) ALWAYS_INLINE {
      multiply_group<height>(tile, a + k, depth, panel.weights[k * TILE_COLUMNS].quads);
    });
    auto scaled = [&](Words sums, int row, int at) {
      const Floats products = __builtin_convertvector((Ints)sums, Floats);
      return products * rows[row].scale * load(panel.scales + at) + load(panel.bias + at);
    };
#pragma GCC unroll 16
    for (int i = 0; i < height.value; i++)
      patch.store_row(first + i, scaled(tile[i][0], first + i, 0), scaled(tile[i][1], first + i, LANES));
  });
}

}  // namespace

extern "C" Status int8_linear(long threads, long type, const float* x, const uint8_t* weights,
                              const float* gains, const float* across_blocks, long blocks,
                              const float* scales, const float* bias, float* out, long rows, long inputs,
                              long outputs, long activation) {
  return guarded([&] {
    const Mixing mixing = {gains, across_blocks, blocks, inputs, parts_of(inputs, MIXED) * MIXED};
    const long depth = mixing.padded / GROUP;
    thread_local std::vector<InputGroup> scratch;
    scratch.resize(larger<size_t>(scratch.size(), rows * depth));
    InputGroup* groups = scratch.data();
    std::vector<RoundedRow> rounded(rows);
    parallel_for(threads_for(ELEMENT_COST * rows * inputs, threads), rows, [&](long row) {
      rounded[row] = round_row(mixing, x + row * inputs, groups + row * depth);
    });
    const Result result = {out, rows, outputs, activation};
    will_read({(const char*)weights, result.columns() * mixing.padded});
    for_each_patch(threads, result, mixing.padded, sizeof(int8_t), [&](const Patch& patch) {
      const long row = patch.first_row, column = patch.first_column;
      const Panel panel = {(const WeightGroup*)weights + column * depth, scales + column, bias + column};
      multiply_panel(groups + row * depth, &rounded[row], panel, depth, patch);
    });
  });
}
REPLAYABLE(int8_linear)
