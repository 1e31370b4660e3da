// Attention for a few queries, with the keys side by side in the lanes. The keys may lie anywhere.
#pragma once
#include "softmax.h"

constexpr int ROWS_AT_ONCE = 3;  // their sums for four keys fit in 16 registers

// Up to a page's worth of keys, as offsets into a head's cache. The last repeats up to a multiple of four.
struct FewKeys {
  long offsets[PAGE];
  int first, count;

  template <class F>
  ALWAYS_INLINE void take(int from, int end, long dim, F slot_of) {
    first = from, count = std::clamp(end - from, 0, PAGE);
    for (int i = 0; i < count; i++) offsets[i] = slot_of(from + i) * dim;
    for (int i = count; i % 4; i++) offsets[i] = offsets[i - 1];
  }
};

// What is asked of memory ahead of its time.
struct Foresight {
  bool is_cold;    // nobody has asked for these keys yet
  long next_head;  // how far away the head lies whose turn comes next, or 0
};
constexpr Foresight COLD = {true, 0};

// Asks for keys and values a few at a time, so that they arrive while earlier ones are worked on.
template <class C>
struct Prefetcher {
  const HeadCache<C> cache;
  const FewKeys &few, &coming;
  const Foresight foresight;
  int done = 0;
  ALWAYS_INLINE void two_more() {
    for (const int end = std::min(done + 2, few.count); done < end; done++) {
      if (foresight.is_cold && done < coming.count) cache.prefetch(coming.offsets[done]);
      if (foresight.next_head) cache.prefetch(few.offsets[done] + foresight.next_head);
    }
  }
};

// Writes some queries' dot products with a few keys. Each key is loaded and widened once for all of them.
template <int ROWS, class T, class C>
INLINE void score_few(const T* const* queries, const FewKeys& few, Prefetcher<C>& memory,
                      float (*scores)[PAGE]) {
  const long dim = memory.cache.dim;
  const float scale = 1 / std::sqrt(float(dim));
  for (int first = 0; first < few.count; first += LANES) {
    Floats fours[ROWS][LANES / 4] = {};
    for (int key = first; key < std::min(first + LANES, few.count); key += 4) {
      Floats dots[ROWS][4] = {};
      for (long d = 0; d < dim; d += LANES)
        for (int i = 0; i < 4; i++) {
          const Floats part = load(memory.cache.keys + few.offsets[key + i] + d);
          for (int row = 0; row < ROWS; row++) dots[row][i] += load(queries[row] + d) * part;
        }
      for (int row = 0; row < ROWS; row++) fours[row][key % LANES / 4] = sums_by_lane<4>(dots[row]);
      memory.two_more();
    }
    for (int row = 0; row < ROWS; row++)
      store(scores[row] + first, sums_by_lane<LANES / 4, 4>(fours[row]) * scale);
  }
}

// Turns `count` scores into weights, and returns what the earlier keys' weights are to be multiplied by.
INLINE float weigh_few(float* scores, int count, Running state) {
  Floats seen[PAGE / LANES], tops = splat(state.top(0)), total = {};
  for (int v = 0; v < PAGE / LANES; v++) {
    seen[v] = lane_numbers(EachLane()) + v * LANES < count ? load(scores + v * LANES) : splat(-INFINITY);
    tops = larger(tops, seen[v]);
  }
  const float top = largest(tops), kept = top > state.top(0) ? exponential(splat(state.top(0) - top))[0] : 1;
  for (int v = 0; v < PAGE / LANES; v++) {
    store(scores + v * LANES, exponential(seen[v] - top));
    total += load(scores + v * LANES);
  }
  state.top(0) = top;
  state.total(0) = state.total(0) * kept + sum(total);
  return kept;
}

// Some queries against a few keys. The head size is a multiple of VECTORS vectors.
template <int ROWS, int VECTORS, class T, class C>
INLINE void attend_few(const T* const* queries, const Bias* biases, const FewKeys& few, Prefetcher<C>& memory,
                       Running state) {
  float weights[ROWS][PAGE], kept[ROWS];
  score_few<ROWS>(queries, few, memory, weights);
  for (int row = 0; biases && row < ROWS; row++)
    for (int key = 0; key < few.count; key += LANES)
      store(weights[row] + key, load(weights[row] + key) + biases[row].from(few.first + key));
  for (int row = 0; row < ROWS; row++) kept[row] = weigh_few(weights[row], few.count, state.from(row));
  for (long d = 0; d < state.head_dim; d += VECTORS * LANES) {
    Floats out[ROWS][VECTORS];
    for (int row = 0; row < ROWS; row++)
      for (int v = 0; v < VECTORS; v++) out[row][v] = load(state.values(row) + d + v * LANES) * kept[row];
    for (int key = 0; key < few.count; key++) {
      for (int v = 0; v < VECTORS; v++) {
        const Floats part = load(memory.cache.values + few.offsets[key] + d + v * LANES);
        for (int row = 0; row < ROWS; row++) out[row][v] += weights[row][key] * part;
      }
      if (key % 4 == 0) memory.two_more();
    }
    for (int row = 0; row < ROWS; row++)
      for (int v = 0; v < VECTORS; v++) store(state.values(row) + d + v * LANES, out[row][v]);
  }
}

// Adds keys `begin` to `end` to each query's state. They lie in the slots that `slot_of` gives.
template <class T, class C, class F>
void attend_rows(const Queries<T>& q, const HeadCache<C> cache, int begin, int end, F slot_of,
                 const Foresight foresight, Running state) {
  FewKeys both[2], *few = both, *coming = both + 1;
  few->take(begin, end, q.dim, slot_of);
  for (int key = 0; foresight.is_cold && key < few->count; key++) cache.prefetch(few->offsets[key]);
  for (; few->count; std::swap(few, coming)) {
    coming->take(few->first + PAGE, end, q.dim, slot_of);
    Prefetcher<C> memory = {cache, *few, *coming, foresight};
    long token = 0, head = 0;
    for_each_tile<ROWS_AT_ONCE>(q.rows(), [&](auto rows, int first) ALWAYS_INLINE {
      const T* queries[rows];
      Bias biases[rows];
      for (int row = 0; row < rows; row++) {
        queries[row] = q.at(token, head);
        if (q.bias_tables) biases[row] = q.bias(token, head);
        if (++head == q.group) head = 0, token++;
      }
      const Bias* added = q.bias_tables ? biases : nullptr;
      if (q.dim % (4 * LANES) == 0)
        attend_few<rows, 4>(queries, added, *few, memory, state.from(first));
      else
        attend_few<rows, 2>(queries, added, *few, memory, state.from(first));
    });
  }
}
