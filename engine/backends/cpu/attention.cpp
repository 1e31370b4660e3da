// Attention straight over the pages. First each tile of queries reads its pages, a share of them per
// thread; then each token merges those shares with its own trail.
#include <algorithm>
#include <numeric>
#include <vector>

#include "pool.h"
#include "tape.h"

namespace {

constexpr int PAGE = PAGE_TOKENS;  // from the command line
constexpr int KEYS_AT_ONCE = 6 * PAGE;
constexpr int HEADS_AT_ONCE = 3;  // of one token: their sums for four keys fit in 16 registers
constexpr float NOTHING = -1e30f;  // finite, so that two of them can be subtracted

struct Sizes {
  long heads, kv_heads, head_dim, slots, group;
};

// What is added to a score, by how far its key lies after its query.
struct Bias {
  const float* table;  // [heads][2 * reach + 1], or null
  int reach;
  int position;  // of the query
  Bias of(long head, int query) const { return {table ? table + head * (2 * reach + 1) : table, reach, query}; }
  float at(int key) const { return table[std::clamp(key - position, -reach, reach) + reach]; }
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
    std::fill_n(values(row), head_dim + 2, 0.f);
    top(row) = NOTHING;
  }
};

// Up to a page's worth of keys, as offsets into a head's keys and values. The last repeats to fill it.
struct FewKeys {
  long offsets[PAGE];
  int count;
};

// Asks memory for keys and values a few at a time, so that they arrive while earlier ones are worked on.
template <class T>
struct Prefetcher {
  const T *keys, *values;
  const FewKeys& coming;
  long head_dim;
  int done = 0;
  void two_more() {
    for (const int end = std::min(done + 2, coming.count); done < end; done++)
      for (long d = 0; d < head_dim; d += LINE_BYTES / sizeof(T)) {
        __builtin_prefetch(keys + coming.offsets[done] + d, 0, 2);
        __builtin_prefetch(values + coming.offsets[done] + d, 0, 2);
      }
  }
};

// Writes some heads' dot products with a few keys. Each key is loaded and widened once for all the heads.
template <int HEADS, class T, class C>
INLINE void score_few(const T* queries, const FewKeys& few, Prefetcher<C>& memory, float (*scores)[PAGE]) {
  const long dim = memory.head_dim;
  for (int first = 0; first < few.count; first += LANES) {
    Floats fours[HEADS][LANES / 4] = {};
    for (int key = first; key < std::min(first + LANES, few.count); key += 4) {
      Floats dots[HEADS][4] = {};
      for (long d = 0; d < dim; d += LANES)
        for (int i = 0; i < 4; i++) {
          const Floats part = load(memory.keys + few.offsets[key + i] + d);
          for (int head = 0; head < HEADS; head++) dots[head][i] += load(queries + head * dim + d) * part;
        }
      for (int head = 0; head < HEADS; head++) fours[head][key % LANES / 4] = sums_by_lane<4>(dots[head]);
      memory.two_more();
    }
    for (int head = 0; head < HEADS; head++)
      store(scores[head] + first, sums_by_lane<LANES / 4, 4>(fours[head]) * (1 / std::sqrt(float(dim))));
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

// Some heads against a few keys. The head size is a multiple of VECTORS vectors.
template <int HEADS, int VECTORS, class T, class C>
void attend_few(const T* queries, const FewKeys& few, Prefetcher<C>& memory, const Bias& bias, Running state) {
  float weights[HEADS][PAGE], kept[HEADS];
  score_few<HEADS>(queries, few, memory, weights);
  for (int head = 0; bias.table && head < HEADS; head++)
    for (int key = 0; key < few.count; key++) weights[head][key] += bias.of(head, bias.position).at(key);
  for (int head = 0; head < HEADS; head++) kept[head] = weigh_few(weights[head], few.count, state.from(head));
  for (long d = 0; d < state.head_dim; d += VECTORS * LANES) {
    Floats out[HEADS][VECTORS];
    for (int head = 0; head < HEADS; head++)
      for (int v = 0; v < VECTORS; v++) out[head][v] = load(state.values(head) + d + v * LANES) * kept[head];
    for (int key = 0; key < few.count; key++) {
      for (int v = 0; v < VECTORS; v++) {
        const Floats part = load(memory.values + few.offsets[key] + d + v * LANES);
        for (int head = 0; head < HEADS; head++) out[head][v] += weights[head][key] * part;
      }
      if (key % 4 == 0) memory.two_more();
    }
    for (int head = 0; head < HEADS; head++)
      for (int v = 0; v < VECTORS; v++) store(state.values(head) + d + v * LANES, out[head][v]);
  }
}

// One token's group of heads against keys `begin` to `end`, which lie in the slots that `slot_of` gives.
template <class T, class C, class F>
void attend_token(const Sizes& n, const T* queries, const C* keys, const C* values, int begin, int end,
                  F slot_of, const Bias& bias, Running state) {
  auto few_from = [&](int first) {
    FewKeys few;
    few.count = std::min(PAGE, end - first);
    for (int i = 0; i < PAGE && first < end; i++)
      few.offsets[i] = slot_of(std::min(first + i, end - 1)) * n.head_dim;
    return few;
  };
  FewKeys coming = few_from(begin);
  for (int first = begin; first < end; first += PAGE) {
    const FewKeys few = coming;
    coming = few_from(first + PAGE);
    Prefetcher<C> memory = {keys, values, coming, n.head_dim};
    for_each_tile<HEADS_AT_ONCE>(n.group, [&](auto heads, int head) {
      const Bias own = bias.of(head, bias.position - first);
      if (n.head_dim % (4 * LANES) == 0)
        attend_few<heads, 4>(queries + head * n.head_dim, few, memory, own, state.from(head));
      else
        attend_few<heads, 2>(queries + head * n.head_dim, few, memory, own, state.from(head));
    });
  }
}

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
  for (int at = 0; at < PAGE * dim; at += LANES) {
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

// A tile of tokens against keys `begin` to `end` of its pages, each of which is read once for all of them.
template <class T, class C>
void attend_tile(const Sizes& n, const T* queries, const int* visible, const int* positions, int tokens,
                 const C* keys, const C* values, const int* pages, int begin, int end, const Bias& bias,
                 Running state) {
  using O = Operand<T>;
  constexpr bool IN_PAIRS = std::is_same_v<O, Pair>;
  const long rows = tokens * n.group, dim = n.head_dim, depth = dim >> IN_PAIRS, panel = dim * TILE_COLUMNS;
  std::vector<Columns> blocks((rows + TILE_COLUMNS - 1) / TILE_COLUMNS);
  std::vector<Bias> biases(bias.table ? rows : 0);
  thread_local std::vector<Floats> scratch;
  scratch.assign((2 * panel * blocks.size() + 2 * KEYS_AT_ONCE * dim) / LANES, Floats{});
  O *near_keys = (O*)scratch.data(), *near_values = near_keys + KEYS_AT_ONCE * dim;

  for (long row = 0; row < rows; row++) {
    Columns& c = blocks[row / TILE_COLUMNS];
    long column = row % TILE_COLUMNS, token = row / n.group;
    if (column == 0) {
      c.top[0] = c.top[1] = splat(NOTHING);
      c.fewest_visible = visible[token];
      c.queries = (float*)near_values + KEYS_AT_ONCE * dim + row / TILE_COLUMNS * 2 * panel;
      c.values = c.queries + panel;
      c.biases = bias.table ? &biases[row] : nullptr;
    }
    c.used = column + 1;
    if (bias.table) biases[row] = bias.of(row % n.group, positions[token]);
    c.most_visible = c.visible[column / LANES][column % LANES] = visible[token];
    const T* query = queries + (token * n.heads + row % n.group) * dim;
    for (int d = 0; d < depth; d++)
      c.queries[d * TILE_COLUMNS + column] = IN_PAIRS ? read<float>(query + 2 * d) : scalar(query[d]);
  }
  for (int first = begin; first < end; first += KEYS_AT_ONCE) {
    int count = std::min(KEYS_AT_ONCE, end - first);
    for (int key = 0; key < count; key += PAGE) {
      long page = pages[(first + key) / PAGE] * dim * PAGE;
      const int written = std::min(PAGE, count - key);
      gather(keys + page, values + page, dim, written, near_keys + key * depth, near_values + key * depth);
    }
    // The next keys are asked for a few at a time, in between the work on these.
    int coming = first + KEYS_AT_ONCE;
    const int last = std::min(coming + KEYS_AT_ONCE, end);
    auto prefetch = [&] {
      if (coming >= last) return;
      const long at = (long(pages[coming / PAGE]) * PAGE + coming % PAGE) * dim;
      for (long d = 0; d < dim; d += LINE_BYTES / sizeof(C)) {
        __builtin_prefetch(keys + at + d, 0, 2);
        __builtin_prefetch(values + at + d, 0, 2);
      }
      coming++;
    };
    for (Columns& c : blocks)
      if (c.most_visible > first)
        attend_columns(c, dim, near_keys, near_values, first, std::min(count, c.most_visible - first),
                       prefetch);
  }
  for (long row = 0; row < rows; row++) {
    const Columns& c = blocks[row / TILE_COLUMNS];
    long column = row % TILE_COLUMNS;
    for (int d = 0; d < dim; d++) state.values(row)[d] = c.values[d * TILE_COLUMNS + column];
    state.top(row) = c.top[column / LANES][column % LANES];
    state.total(row) = c.total[column / LANES][column % LANES];
  }
}

INLINE void merge(Running into, Running other, long row) {
  float top = std::max(into.top(row), other.top(row));
  float mine = std::exp(into.top(row) - top), theirs = std::exp(other.top(row) - top);
  for (int d = 0; d < into.head_dim; d += LANES)
    store(into.values(row) + d, load(into.values(row) + d) * mine + load(other.values(row) + d) * theirs);
  into.total(row) = into.total(row) * mine + other.total(row) * theirs;
  into.top(row) = top;
}

}  // namespace

extern "C" Status attend(long threads, long is_bfloat, const void* all_queries, const Cached* cache,
                         void* all_out, const int* tile_count, const int* tiles, const int* pages,
                         const int* visible, const int* trail_lengths, const int* seats, const int* trails,
                         long trail_capacity, const int* positions, const float* bias_table, long reach,
                         long tokens, long heads, long kv_heads, long head_dim, long slots,
                         long cache_is_float16) {
  const Bias bias = {bias_table, int(reach), 0};
  const Sizes n = {heads, kv_heads, head_dim, slots, heads / kv_heads};
  const long keys_seen = std::accumulate(visible, visible + tokens, 0L);
  const long trail_keys = std::accumulate(trail_lengths, trail_lengths + tokens, 0L);
  const long page_threads = threads_for(4 * keys_seen * heads * head_dim, threads);
  // Split the keys only where the tiles alone would leave threads idle.
  const long shares = std::clamp(6 * (page_threads - 1) / (*tile_count * kv_heads), 1L, 16L);
  const long merge_threads = threads_for(16 * (trail_keys + shares * tokens) * heads * head_dim, threads);

  return with_types(is_bfloat, cache_is_float16, [&](auto type, auto cache_type) {
    using T = ELEMENT(type);
    using C = ELEMENT(cache_type);
    thread_local std::vector<float> memory;
    memory.resize(std::max<size_t>(memory.size(), shares * tokens * heads * (head_dim + LANES)));
    const Running all = {memory.data(), head_dim};
    auto state_of = [&](long share, long kv_head, long token) {
      return all.from(((share * kv_heads + kv_head) * tokens + token) * n.group);
    };
    auto keys_of = [&](long kv_head) { return (const C*)cache + kv_head * slots * head_dim; };
    auto start_of = [&](long kv_head, long token) { return (token * heads + kv_head * n.group) * head_dim; };

    parallel_for(page_threads, *tile_count * kv_heads * shares, 1, [&](long item) {
      const long tile = *tile_count - 1 - item / (kv_heads * shares);  // a prompt's last tiles take longest
      const long kv_head = item / shares % kv_heads, share = item % shares;
      const int first = tiles[3 * tile], count = tiles[3 * tile + 1], *own = pages + tiles[3 * tile + 2];
      const int length = visible[first + count - 1], each = (length / PAGE / shares + 1) * PAGE;
      const int begin = share * each, end = std::min(length, begin + each);
      const T* queries = (const T*)all_queries + start_of(kv_head, first);
      const C *keys = keys_of(kv_head), *values = keys_of(kv_heads + kv_head);
      const Running state = state_of(share, kv_head, first);
      const Bias own_bias = bias.of(kv_head * n.group, positions[first]);
      if (count > 1 || n.group >= LANES)
        return attend_tile(n, queries, visible + first, positions + first, count, keys, values, own, begin, end,
                           own_bias, state);
      for (int head = 0; head < n.group; head++) state.clear(head);
      auto slot_of = [&](unsigned key) { return long(own[key / PAGE]) * PAGE + key % PAGE; };
      attend_token(n, queries, keys, values, begin, end, slot_of, own_bias, state);
    });
    parallel_for(merge_threads, kv_heads * tokens, [&](long item) {
      const long kv_head = item / tokens, token = item % tokens;
      const Running state = state_of(0, kv_head, token);
      const int* trail = trails + seats[token] * trail_capacity;
      auto slot_of = [&](int key) { return long(trail[key]); };
      const Bias on_trail = bias.of(kv_head * n.group, positions[token] - visible[token]);
      attend_token(n, (const T*)all_queries + start_of(kv_head, token), keys_of(kv_head),
                   keys_of(kv_heads + kv_head), 0, trail_lengths[token], slot_of, on_trail, state);
      for (int head = 0; head < n.group; head++) {
        for (long share = 1; share < shares; share++) merge(state, state_of(share, kv_head, token), head);
        T* out = (T*)all_out + start_of(kv_head, token) + head * head_dim;
        const float inverse = 1 / state.total(head);
        for (int d = 0; d < head_dim; d += LANES) store(out + d, load(state.values(head) + d) * inverse);
      }
    });
  });
}
REPLAYABLE(attend)
