// Matrix products in float32, on weights packed once into panels of [inputs][TILE_COLUMNS].
// Weights that came as bfloat16 stay so and are widened in registers: exact, and half the memory to read.
#include "panels.h"
#include "tape.h"

namespace {

template <class W>
void multiply_panel(const float* x, const W* panel, const float* bias, int inputs, const Patch patch) {
  for_each_tile(patch.rows, [&](auto height, int first) {
    Floats tile[height][2];
    for (auto& row : tile) load_pair(bias, row[0], row[1]);
    const float* a = x + long(first) * inputs;
    patch.sweep(panel, inputs, first, height, [&](long k) ALWAYS_INLINE {
      multiply_tile<height>(tile, a + k, inputs, 1, panel + k * TILE_COLUMNS, 1);
    });
#pragma GCC unroll 16
    for (int i = 0; i < height.value; i++) patch.store_row(first + i, tile[i][0], tile[i][1]);
  });
}

}  // namespace

extern "C" long lanes() { return LANES; }

extern "C" Status linear(long threads, long weights_are_bfloat, const float* x, const void* weights,
                         const float* bias, float* out, long rows, long inputs, long outputs,
                         long activation) {
  return with_type(weights_are_bfloat, [&](auto type) {
    const Result result = {out, rows, outputs, activation};
    will_read({(const char*)weights, result.columns() * inputs * long(sizeof *type)});
    for_each_patch(threads, result, inputs, sizeof(float), [&](const Patch& patch) {
      const auto panel = (decltype(type))weights + patch.first_column * inputs;
      multiply_panel(x + patch.first_row * inputs, panel, bias + patch.first_column, inputs, patch);
    });
  });
}
REPLAYABLE(linear)
