// Matrix products in float32, on weights packed once into panels of [inputs][TILE_COLUMNS].
// Weights that came as bfloat16 stay so and are widened in registers: exact, and half the memory to read.
#include "pool.h"
#include "vector.h"

namespace {

constexpr long BLOCK_BYTES = 256 << 10;  // of input rows: they stay in the L2 cache as the panels go by
constexpr long LOOK_AHEAD_BYTES = 4096;

template <class W>
void multiply_panel(const float* x, const W* panel, const float* bias, float* out, int rows, int inputs,
                    long outputs, int columns) {
  // Several tiles give time to fetch all of the next panel; a single one runs at the speed of memory.
  const W* upcoming = panel + (rows > TILE_ROWS ? long(inputs) * TILE_COLUMNS : LOOK_AHEAD_BYTES / sizeof(W));
  for_each_tile(rows, [&](auto height, int first) {
    Floats tile[height][2];
    for (auto& row : tile) load_pair(bias, row[0], row[1]);
    const float* a = x + long(first) * inputs;
    if (first == 0)
      multiply_tile<height, true>(tile, a, inputs, 1, panel, inputs, upcoming);
    else
      multiply_tile<height>(tile, a, inputs, 1, panel, inputs);
#pragma GCC unroll 16
    for (int i = 0; i < height.value; i++) {
      float edge[TILE_COLUMNS], *row = out + (first + i) * outputs, *to = columns < TILE_COLUMNS ? edge : row;
      store(to, tile[i][0]);
      store(to + LANES, tile[i][1]);
      if (to == edge) memcpy(row, edge, columns * sizeof(float));
    }
  });
}

}  // namespace

extern "C" long lanes() { return LANES; }

extern "C" Status linear(long threads, long weights_are_bfloat, const float* x, const void* weights,
                         const float* bias, float* out, long rows, long inputs, long outputs) {
  long most_rows = (BLOCK_BYTES / (4 * inputs) / TILE_ROWS + 1) * TILE_ROWS;
  long blocks = (rows + most_rows - 1) / most_rows;
  long block_rows = ((rows + blocks - 1) / blocks + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS;
  long panels = (outputs + TILE_COLUMNS - 1) / TILE_COLUMNS;
  blocks = (rows + block_rows - 1) / block_rows;
  return with_type(weights_are_bfloat, [&](auto type) {
    parallel_for(threads_for(rows * inputs * outputs, threads), blocks * panels, [&](long item) {
      long first = item / panels * block_rows, column = item % panels * TILE_COLUMNS;
      multiply_panel(x + first * inputs, (decltype(type))weights + column * inputs, bias + column,
                     out + first * outputs + column, smaller(block_rows, rows - first), inputs, outputs,
                     smaller<long>(TILE_COLUMNS, outputs - column));
    });
  });
}
