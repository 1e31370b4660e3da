// How a matrix product is shared among threads: by blocks of its rows, and panels of TILE_COLUMNS outputs.
#pragma once
#include "pool.h"
#include "vector.h"

constexpr long BLOCK_BYTES = 256 << 10;  // of input rows: they stay in the L2 cache as the panels go by
constexpr long LOOK_AHEAD_BYTES = 4096;

struct Result {
  float* out;  // [rows][outputs]
  long rows, outputs;
  bool gated;  // a panel's first vector gates its second, and the two make one vector of outputs
};

// A part of the result, which one thread makes from one panel.
struct Patch {
  long first_row, first_column;
  int rows, columns;
  Result result;

  // What to ask memory for while the first tile reads `panel`. Several tiles give time to fetch all of the
  // next panel; a single one runs at the speed of memory.
  template <class W>
  const W* upcoming(const W* panel, long depth) const {
    return panel + (rows > TILE_ROWS ? depth * TILE_COLUMNS : LOOK_AHEAD_BYTES / sizeof(W));
  }
  __attribute__((always_inline)) void store_row(long row, Floats low, Floats high) const {
    float* place = result.out + (first_row + row) * result.outputs + (first_column >> result.gated);
    if (result.gated) return store(place, silu(low) * high);
    float edge[TILE_COLUMNS];
    float* to = columns < TILE_COLUMNS ? edge : place;
    store(to, low);
    store(to + LANES, high);
    if (to == edge) memcpy(place, edge, columns * sizeof(float));
  }
};

// Calls multiply(patch) for all of the result. An input takes `input_bytes`.
template <class F>
void for_each_patch(long threads, Result result, long inputs, long input_bytes, const F& multiply) {
  const long rows = result.rows, outputs = result.outputs << result.gated;
  const long most_rows = (BLOCK_BYTES / (input_bytes * inputs) / TILE_ROWS + 1) * TILE_ROWS;
  const long block_rows = parts_of(parts_of(rows, parts_of(rows, most_rows)), TILE_ROWS) * TILE_ROWS;
  const long blocks = parts_of(rows, block_rows), panels = parts_of(outputs, TILE_COLUMNS);
  parallel_for(threads_for(rows * inputs * outputs, threads), blocks * panels, [&](long item) {
    const long row = item / panels * block_rows, column = item % panels * TILE_COLUMNS;
    const int height = smaller(block_rows, rows - row), width = smaller<long>(TILE_COLUMNS, outputs - column);
    multiply(Patch{row, column, height, width, result});
  });
}
