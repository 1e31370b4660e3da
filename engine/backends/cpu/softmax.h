// What both ways to attend have in common.
#pragma once
#include <algorithm>
#include <vector>

#include "vector.h"

constexpr int PAGE = PAGE_TOKENS;  // from the command line
constexpr float NOTHING = -1e30f;  // finite, so that two of them can be subtracted

INLINE long slot_in(const int* pages, unsigned key) { return long(pages[key / PAGE]) * PAGE + key % PAGE; }

// What is added to a query's scores, by how far a key lies after it.
struct Bias {
  const float* table;  // [2 * reach + 1]
  int reach;
  int position;  // of the query
  float at(int key) const { return table[std::clamp(key - position, -reach, reach) + reach]; }
  Floats from(int key) const {
    const int distance = key - position;
    if (distance >= -reach && distance + LANES <= reach) return load(table + distance + reach);
    Floats biases = {};
    for (int lane = 0; lane < LANES; lane++) biases[lane] = at(key + lane);
    return biases;
  }
};

// Some tokens' queries for one key-value head. A row is one head of one token.
template <class T>
struct Queries {
  const T* first;
  long tokens, group, token_step, dim;
  const int *visible, *positions;  // by token
  const float* bias_tables;        // [group][2 * reach + 1], or null
  int reach;
  long rows() const { return tokens * group; }
  const T* at(long token, long head) const { return first + token * token_step + head * dim; }
  Bias bias(long token, long head) const {
    return {bias_tables + head * (2 * reach + 1), reach, positions[token]};
  }
};

// The cache of one key-value head: [slots][dim] each.
template <class C>
struct HeadCache {
  const C *keys, *values;
  long dim;
  ALWAYS_INLINE void prefetch(long offset) const {
    for (long d = 0; d < dim; d += LINE_BYTES / sizeof(C)) {
      __builtin_prefetch(keys + offset + d, 0, 2);
      __builtin_prefetch(values + offset + d, 0, 2);
    }
  }
};

// Softmax in progress for some queries: their largest score, the sum of weights, and the weighted values.
struct Running {
  float* memory;
  long head_dim;
  float* values(long row) const { return memory + row * (head_dim + LANES); }
  float& top(long row) const { return values(row)[head_dim]; }
  float& total(long row) const { return values(row)[head_dim + 1]; }
  Running from(long row) const { return {values(row), head_dim}; }
  void clear(long row) const {
    for (long d = 0; d < head_dim + LANES; d += LANES) store(values(row) + d, Floats{});
    top(row) = NOTHING;
  }
};

static Running running_in_scratch(long rows, long head_dim) {  // of this thread, until it asks again
  thread_local std::vector<Floats> scratch;
  scratch.resize(larger<size_t>(scratch.size(), rows * (head_dim / LANES + 1)));
  return {(float*)scratch.data(), head_dim};
}

INLINE void merge(Running into, Running other, long row) {
  float top = std::max(into.top(row), other.top(row));
  float mine = std::exp(into.top(row) - top), theirs = std::exp(other.top(row) - top);
  for (int d = 0; d < into.head_dim; d += LANES)
    store(into.values(row) + d, load(into.values(row) + d) * mine + load(other.values(row) + d) * theirs);
  into.total(row) = into.total(row) * mine + other.total(row) * theirs;
  into.top(row) = top;
}
