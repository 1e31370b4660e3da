// Attention for many queries that read the same pages, as two matrix products.
#pragma once
#include <vector>

#include "softmax.h"

constexpr int KEYS_AT_ONCE = 6 * PAGE;

// TILE_COLUMNS queries side by side in the lanes, so that softmax needs no sum across a vector.
struct Columns {
  Floats top[2], total[2];
  Ints visible[2];
  int fewest_visible, most_visible;
  float *queries, *values;  // each [head_dim][TILE_COLUMNS]; in pairs, the queries take half of that
  const Bias* biases;       // of the columns in use, or null
  int used;
};

// Those queries against `count` keys and values, as two matrix products.
template <class O, class F>
void attend_columns(Columns& c, int head_dim, const O* keys, const O* values, int first, int count,
                    F& prefetch) {
  constexpr bool IN_PAIRS = std::is_same_v<O, Pair>;
  const int depth = head_dim >> IN_PAIRS;
  const float scale = 1 / std::sqrt(float(head_dim));
  Floats scores[KEYS_AT_ONCE][2], top[2] = {c.top[0], c.top[1]}, kept[2];
  for_each_tile(count, [&](auto height, int key) {
    prefetch();
    Floats tile[height][2] = {};
    multiply_tile<height>(tile, keys + key * depth, depth, 1, (const O*)c.queries, depth);
#pragma GCC unroll 16
    for (int i = 0; i < height.value; i++)
      for (int half : {0, 1}) scores[key + i][half] = tile[i][half] * scale;
  });
  for (int column = 0; c.biases && column < c.used; column++)
    for (int key = 0; key < count; key++)
      ((float*)scores[key])[column] += c.biases[column].at(first + key);
  for (int key = std::max(c.fewest_visible - first, 0); key < count; key++)
    for (int half : {0, 1})
      scores[key][half] = first + key < c.visible[half] ? scores[key][half] : splat(-INFINITY);
  for (int key = 0; key < count; key++)
    for (int half : {0, 1}) top[half] = larger(top[half], scores[key][half]);
  for (int half : {0, 1}) {
    Floats total = {};
    for (int key = 0; key < count; key++)
      total += scores[key][half] = exponential(scores[key][half] - top[half]);
    kept[half] = exponential(c.top[half] - top[half]);
    c.total[half] = c.total[half] * kept[half] + total;
    c.top[half] = top[half];
    for (int key = 0; IN_PAIRS && key < count; key += 2)
      scores[key / 2][half] = paired(scores[key][half], key + 1 < count ? scores[key + 1][half] : Floats{});
  }
  for_each_tile(head_dim, [&](auto height, int d) {
    prefetch();
    Floats tile[height][2] = {};
    multiply_tile<height>(tile, values + d, 1, head_dim, (const O*)scores, (count + IN_PAIRS) >> IN_PAIRS);
#pragma GCC unroll 16
    for (int i = 0; i < height.value; i++)
      for (int half : {0, 1}) {
        float* out = c.values + (d + i) * TILE_COLUMNS + half * LANES;
        store(out, load(out) * kept[half] + tile[i][half]);
      }
  });
}

// Copies a page's keys and values, of which `count` are written, as the products take them.
template <class T>
INLINE void gather(const T* keys, const T* values, long dim, int count, float* near_keys, float* near_values) {
  for (int at = 0; at < count * dim; at += LANES) {
    store(near_keys + at, load(keys + at));
    store(near_values + at, load(values + at));
  }
}
INLINE void gather(const BFloat* keys, const BFloat* values, long dim, int count, Pair* near_keys,
                   Pair* near_values) {
  memcpy(near_keys, keys, PAGE * dim * sizeof(BFloat));
  for (int key = 0; key < count; key += 2)
    for (int d = 0; d < dim; d += LANES) {
      const BFloat* value = values + key * dim + d;
      const Floats next = key + 1 < count ? load(value + dim) : Floats{};  // unwritten memory may hold NaN
      store((float*)near_values + key / 2 * dim + d, paired(load(value), next));
    }
}

// Sets each query's state to that after keys `begin` to `end`. Each page is read once for all of them.
template <class T, class C>
static void attend_tile(const Queries<T>& q, const HeadCache<C> cache, const int* pages, int begin, int end,
                        Running state) {
  using O = Operand<T>;
  constexpr bool IN_PAIRS = std::is_same_v<O, Pair>;
  const long rows = q.rows(), dim = q.dim, depth = dim >> IN_PAIRS, panel = dim * TILE_COLUMNS;
  std::vector<Columns> blocks(parts_of(rows, TILE_COLUMNS));
  std::vector<Bias> biases(q.bias_tables ? rows : 0);
  thread_local std::vector<Floats> scratch;
  scratch.resize(larger(scratch.size(), (2 * KEYS_AT_ONCE * dim + 2 * panel * blocks.size()) / LANES));
  O *near_keys = (O*)scratch.data(), *near_values = near_keys + KEYS_AT_ONCE * dim;
  float* panels = (float*)near_values + KEYS_AT_ONCE * dim;
  memset(panels, 0, 2 * panel * blocks.size() * sizeof(float));

  for (long row = 0; row < rows; row++) {
    Columns& c = blocks[row / TILE_COLUMNS];
    const long column = row % TILE_COLUMNS, token = row / q.group, head = row % q.group;
    if (column == 0) {
      c.top[0] = c.top[1] = splat(NOTHING);
      c.fewest_visible = q.visible[token];
      c.queries = panels + row / TILE_COLUMNS * 2 * panel;
      c.values = c.queries + panel;
      c.biases = q.bias_tables ? &biases[row] : nullptr;
    }
    c.used = column + 1;
    if (q.bias_tables) biases[row] = q.bias(token, head);
    c.most_visible = c.visible[column / LANES][column % LANES] = q.visible[token];
    const T* query = q.at(token, head);
    float* in_panel = c.queries + column;
#pragma GCC unroll 4
    for (int d = 0; d < depth; d++)
      in_panel[d * TILE_COLUMNS] = IN_PAIRS ? read<float>(query + 2 * d) : scalar(query[d]);
  }
  for (int first = begin; first < end; first += KEYS_AT_ONCE) {
    int count = std::min(KEYS_AT_ONCE, end - first);
    for (int key = 0; key < count; key += PAGE) {
      const long page = pages[(first + key) / PAGE] * dim * PAGE, at = key * depth;
      const int written = std::min(PAGE, count - key);
      gather(cache.keys + page, cache.values + page, dim, written, near_keys + at, near_values + at);
    }
    // The next keys are asked for a few at a time, in between the work on these.
    int coming = first + KEYS_AT_ONCE;
    const int last = std::min(coming + KEYS_AT_ONCE, end);
    auto prefetch = [&] {
      if (coming < last) cache.prefetch(slot_in(pages, coming++) * dim);
    };
    for (Columns& c : blocks)
      if (c.most_visible > first)
        attend_columns(c, dim, near_keys, near_values, first, std::min(count, c.most_visible - first),
                       prefetch);
  }
  for (long row = 0; row < rows; row++) {
    const Columns& c = blocks[row / TILE_COLUMNS];
    const long column = row % TILE_COLUMNS;
    float* values = state.values(row);
#pragma GCC unroll 4
    for (int d = 0; d < dim; d++) values[d] = c.values[d * TILE_COLUMNS + column];
    state.top(row) = c.top[column / LANES][column % LANES];
    state.total(row) = c.total[column / LANES][column % LANES];
  }
}
