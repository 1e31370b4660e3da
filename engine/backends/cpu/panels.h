// How a matrix product is shared among threads: by blocks of its rows, and panels of TILE_COLUMNS outputs.
#pragma once
#include <numeric>

#include "activations.h"
#include "pool.h"
#include "vector.h"

constexpr long BLOCK_BYTES = 256 << 10;       // of inputs: they stay in the L2 cache as the panels go by
constexpr long LEAST_TILES = 8;               // in a block, or a deep product would wait for its panels
constexpr long FEW_ROWS = 6;                  // their product waits for memory alone
constexpr int FETCHING_ROWS = 2 * TILE_ROWS;  // each of their tiles fetches a share of the next panel
#if defined(__SSE4A__) && defined(__AVX512F__)
// AMD's processors with AVX-512 read fastest in one stream that is asked for far ahead.
constexpr long MOST_STREAMS = 1, LOOK_AHEAD_BYTES = 6 << 10;
#else
// Memory gives several streams up to a quarter more than one, unless they are short.
constexpr long MOST_STREAMS = LANES / 2, LOOK_AHEAD_BYTES = 1 << 10;  // each of several looks half as far
#endif
constexpr long LEAST_BYTES_FOR_STREAMS = 16 << 10;

struct Result {
  float* out;  // [rows][outputs]
  long rows, outputs;
  long activation;  // if it is gated, a panel's first vector gates its second, and they make one of outputs
  bool gated() const { return is_gated(activation); }
  long columns() const { return outputs << gated(); }  // of the weights
};

// A part of the result, which one thread makes from one panel.
struct Patch {
  long first_row, first_column;
  int rows, columns;
  Result result;

  // Calls add(k) for each of a panel's rows, on behalf of one tile, and keeps the memory busy meanwhile.
  template <class W, class F>
  ALWAYS_INLINE void sweep(const W* panel, long depth, int first, int height, F&& add) const {
    constexpr long ROW_BYTES = TILE_COLUMNS * sizeof(W), LINES = (ROW_BYTES - 1) / LINE_BYTES + 1;
    if (height <= FEW_ROWS && height == rows) {
      const long streams = depth * ROW_BYTES < LEAST_BYTES_FOR_STREAMS ? 1 : std::gcd(depth, MOST_STREAMS);
      const long part = depth / streams, look_ahead = LOOK_AHEAD_BYTES >> (streams > 1);
      for (long start = 0; start < part; start++) {
        const char* ahead = (const char*)panel + look_ahead;
        // Past its end a stream goes on in the next panel, whose first lines would otherwise come late.
        if ((part - start) * ROW_BYTES <= look_ahead) ahead += (depth - part) * ROW_BYTES;
#pragma GCC unroll 1
        for (long k = start; k < depth; k += part) {
          for (long line = 0; line < ROW_BYTES; line += LINE_BYTES)
            __builtin_prefetch(ahead + k * ROW_BYTES + line);
          add(k);
        }
      }
    } else if (const long fetching = smaller(rows, FETCHING_ROWS); first < fetching) {
      const char* share = (const char*)panel + depth * ROW_BYTES * (fetching + first) / fetching;
      const long stride = parts_of(ROW_BYTES * height, fetching * LINES);
#pragma GCC unroll 2
      for (long k = 0; k < depth; k++) {
        for (long line = 0; line < LINES; line++, share += stride) __builtin_prefetch(share, 0, 2);
        add(k);
      }
    } else {
#pragma GCC unroll 2
      for (long k = 0; k < depth; k++) add(k);
    }
  }
  ALWAYS_INLINE void store_row(long row, Floats low, Floats high) const {
    float* place = result.out + (first_row + row) * result.outputs + (first_column >> result.gated());
    if (result.activation == GATED_SILU) return store(place, silu(low) * high);  // the usual one, with no call
    if (result.gated()) return store(place, activated(low, result.activation) * high);
    if (result.activation == RELU) low = relu(low), high = relu(high);
    float edge[TILE_COLUMNS];
    float* to = columns < TILE_COLUMNS ? edge : place;
    store(to, low);
    store(to + LANES, high);
    if (to == edge) memcpy(place, edge, columns * sizeof(float));
  }
  // Any other activation follows the whole patch, so that no call spills a tile's registers.
  void activate() const {
    for (long row = first_row; row < first_row + rows; row++)
      for (long at = 0; at < columns; at += LANES) {
        float* place = result.out + row * result.outputs + first_column + at;
        store(place, activated(load(place), result.activation));
      }
  }
};

// Calls multiply(patch) for all of the result. An input takes `input_bytes`.
template <class F>
void for_each_patch(long threads, Result result, long inputs, long input_bytes, const F& multiply) {
  const long rows = result.rows, outputs = result.columns();
  const long tiles_in_cache = BLOCK_BYTES / (input_bytes * inputs) / TILE_ROWS + 1;
  const long most_rows = larger(tiles_in_cache, LEAST_TILES) * TILE_ROWS;
  // With enough rows each thread keeps to its own, which it also had in the kernel before.
  const long least_blocks = rows >= 2 * LEAST_TILES * TILE_ROWS * threads ? threads : 1;
  const long even_blocks = parts_of(parts_of(rows, most_rows), least_blocks) * least_blocks;
  const long block_rows = parts_of(parts_of(rows, even_blocks), 2 * TILE_ROWS) * 2 * TILE_ROWS;
  const long blocks = parts_of(rows, block_rows), panels = parts_of(outputs, TILE_COLUMNS);
  parallel_for(threads_for(rows * inputs * outputs, threads), blocks * panels, [&](long item) {
    const long row = item / panels * block_rows, column = item % panels * TILE_COLUMNS;
    const int height = smaller(block_rows, rows - row), width = smaller<long>(TILE_COLUMNS, outputs - column);
    const Patch patch = {row, column, height, width, result};
    multiply(patch);
    if (result.activation > RELU && !result.gated()) patch.activate();
  });
}
