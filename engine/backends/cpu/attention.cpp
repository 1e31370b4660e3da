// Attention straight over the pages. A tile of queries reads its pages, and then each token its own trail.
// Where there are too few tiles for the threads, each thread reads a share of the pages.
#include <numeric>
#include <vector>

#include "few_queries.h"
#include "many_queries.h"
#include "pool.h"
#include "tape.h"

namespace {

constexpr long LONG_ITEM_SCORES = 10'000;  // longer ones are taken singly, so that the threads end together
constexpr int FEW_KEYS = 128;
constexpr int FEW_SHARED_KEYS = 4;  // they cost less as the start of the trails than as a pass of their own

struct Tile {
  int first, tokens, pages_at;
};

template <class T, class C>
struct Attention {
  const T* queries;
  const C* cache;
  T* out;
  const int *pages, *visible, *trail_lengths, *seats, *trails, *positions;
  const float* bias_tables;
  long trail_capacity, reach, heads, kv_heads, dim, slots;
  long group = heads / kv_heads;

  long start_of(long kv_head, long token) const { return (token * heads + kv_head * group) * dim; }
  Queries<T> queries_of(long kv_head, long token, long count) const {
    const float* tables = bias_tables ? bias_tables + kv_head * group * (2 * reach + 1) : nullptr;
    const T* first = queries + start_of(kv_head, token);
    return {first, count, group, heads * dim, dim, visible + token, positions + token, tables, int(reach)};
  }
  HeadCache<C> cache_of(long kv_head) const {
    return {cache + kv_head * slots * dim, cache + (kv_heads + kv_head) * slots * dim, dim};
  }
  const int* trail_of(long token) const { return trails + seats[token] * trail_capacity; }
  int keys_of(Tile tile) const { return visible[tile.first + tile.tokens - 1]; }

  // A few keys come late however soon they are asked for, so that is done during the head before.
  Foresight foresight(long kv_head, int keys) const {
    if (keys > FEW_KEYS) return COLD;
    return {kv_head == 0, kv_head + 1 < kv_heads ? slots * dim : 0};
  }

  void read_pages(Tile tile, long kv_head, int begin, int end, Foresight foresight, Running state) const {
    const Queries<T> q = queries_of(kv_head, tile.first, tile.tokens);
    const int* own = pages + tile.pages_at;
    if (begin < end && (q.rows() >= LANES || visible[tile.first] < keys_of(tile)))
      return attend_tile(q, cache_of(kv_head), own, begin, end, state);
    for (long row = 0; row < q.rows(); row++) state.clear(row);
    auto slot_of = [=](int key) { return slot_in(own, key); };
    attend_rows(q, cache_of(kv_head), begin, end, slot_of, foresight, state);
  }

  // Reads keys on which the tile's tokens agree, which count on from its pages into their trails.
  void read_trail(Tile tile, long kv_head, int begin, int end, Foresight foresight, Running state) const {
    const int *own = pages + tile.pages_at, *trail = trail_of(tile.first), shared = keys_of(tile);
    auto slot_of = [=](int key) { return key < shared ? slot_in(own, key) : trail[key - shared]; };
    const Queries<T> q = queries_of(kv_head, tile.first, tile.tokens);
    if (begin < end) attend_rows(q, cache_of(kv_head), begin, end, slot_of, foresight, state);
  }

  // The start of the trails that all of a tile's beams have in common.
  int common_ancestors(Tile tile) const {
    const int *first = trail_of(tile.first), *end = first + trail_lengths[tile.first];
    for (int i = 1; i < tile.tokens; i++) end = std::mismatch(first, end, trail_of(tile.first + i)).first;
    return end - first;
  }

  void write(long token, long kv_head, Running state) const {
    for (long head = 0; head < group; head++) {
      T* to = out + start_of(kv_head, token) + head * dim;
      const float inverse = 1 / state.total(head);
      for (long d = 0; d < dim; d += LANES) store(to + d, load(state.values(head) + d) * inverse);
    }
  }

  void read_whole(Tile tile, long kv_head) const {
    const Running state = running_in_scratch(tile.tokens * group, dim);
    const int shared = keys_of(tile), steps = trail_lengths[tile.first];
    const int in_pages = steps && shared <= FEW_SHARED_KEYS ? 0 : shared;
    const int in_common = shared + (steps ? common_ancestors(tile) : 0);
    const Foresight on_trails = foresight(kv_head, steps);
    read_pages(tile, kv_head, 0, in_pages, foresight(kv_head, shared), state);
    read_trail(tile, kv_head, in_pages, in_common, on_trails, state);
    for (int token = tile.first; token < tile.first + tile.tokens; token++) {
      const Running own = state.from((token - tile.first) * group);
      if (steps) read_trail({token, 1, tile.pages_at}, kv_head, in_common, shared + steps, on_trails, own);
      write(token, kv_head, own);
    }
  }

  void read_in_shares(long threads, const Tile* tiles, long tile_count, long tokens, long shares) const {
    const Running all = running_in_scratch(shares * tokens * heads, dim);
    auto state_of = [=](long share, long kv_head, long token) {
      return all.from(((share * kv_heads + kv_head) * tokens + token) * group);
    };
    parallel_for(threads, tile_count * kv_heads * shares, 1, [&](long item) {
      const Tile tile = tiles[item / (kv_heads * shares)];
      const long kv_head = item / shares % kv_heads, share = item % shares;
      const int each = parts_of(keys_of(tile), PAGE * shares) * PAGE, begin = share * each;
      const int end = std::min(keys_of(tile), begin + each);
      read_pages(tile, kv_head, begin, end, COLD, state_of(share, kv_head, tile.first));
    });
    const long keys = std::accumulate(trail_lengths, trail_lengths + tokens, shares * tokens);
    parallel_for(threads_for(ELEMENT_COST * keys * heads * dim, threads), kv_heads * tokens, [&](long item) {
      const long kv_head = item / tokens, token = item % tokens;
      const Running state = state_of(0, kv_head, token);
      const Tile alone = {int(token), 1, 0};  // its pages have been read
      read_trail(alone, kv_head, visible[token], visible[token] + trail_lengths[token], COLD, state);
      for (long head = 0; head < group; head++)
        for (long share = 1; share < shares; share++) merge(state, state_of(share, kv_head, token), head);
      write(token, kv_head, state);
    });
  }
};

}  // namespace

extern "C" Status attend(long threads, long is_bfloat, const void* queries, const Stored* cache, void* out,
                         const int* tile_count, const int* tiles, const int* pages, const int* visible,
                         const int* trail_lengths, const int* seats, const int* trails, long trail_capacity,
                         const int* positions, const float* bias_tables, long reach, long tokens, long heads,
                         long kv_heads, long head_dim, long slots, long cache_is_float16) {
  const long shared_keys = std::accumulate(visible, visible + tokens, 0L);
  const long keys = std::accumulate(trail_lengths, trail_lengths + tokens, shared_keys);
  threads = threads_for(8 * keys * heads * head_dim, threads);
  const long items = *tile_count * kv_heads, shares = std::clamp(6 * (threads - 1) / items, 1L, 16L);

  return with_types(is_bfloat, cache_is_float16, [&](auto type, auto cache_type) {
    using T = ELEMENT(type);
    using C = ELEMENT(cache_type);
    const Attention<T, C> attention = {
        (const T*)queries, (const C*)cache, (T*)out,        pages, visible, trail_lengths, seats,    trails,
        positions,         bias_tables,     trail_capacity, reach, heads,   kv_heads,      head_dim, slots};
    const Tile* all = (const Tile*)tiles;
    if (shares > 1) return attention.read_in_shares(threads, all, *tile_count, tokens, shares);
    const long most_taken = shared_keys * heads > LONG_ITEM_SCORES * items ? 1 : items;
    parallel_for(threads, items, most_taken, [&](long item) {
      attention.read_whole(all[item / kv_heads], item % kv_heads);
    });
  });
}
REPLAYABLE(attend)
