// One head of a Gated DeltaNet layer. Its state is a matrix and a trail: the tokens that came since.
// `backends/delta_net.py` gives the rule.
#pragma once
#include "vector.h"

constexpr long GRAIN = 16;

// A token on a trail is its key, its corrected value, and then its decay.
using Trail = const float* const*;

struct Head {
  long key_dim, value_dim;

  long entry() const { return key_dim + value_dim + GRAIN; }
  long matrix() const { return key_dim * value_dim; }

  // out[row] = vectors[row] times the matrix
  void multiply(const float* vectors, long rows, const float* matrix, float* out) const {
    for_each_tile(rows, [&](auto height, int first) {
      for (long column = 0; column < value_dim; column += TILE_COLUMNS) {
        Floats tile[height][2] = {};
        for (long k = 0; k < key_dim; k++)
          add_outer(tile, vectors + first * key_dim + k, key_dim, matrix + k * value_dim + column, 1);
        store_tile(tile, out + first * value_dim + column);
      }
    });
  }

  // Turns what the matrix gave for a token's key and query into its output, in place of the query's, and
  // writes its entry. `key` has the query behind it. The trail's newest token comes last.
  void step(const float* key, const float* value, float beta, float decay, Trail trail, long length,
            float* found, float* entry) const {
    const float* query = key + key_dim;
    float *for_key = found, *for_query = found + value_dim;
    for (long j = 0; j < length; j++) {
      const float* update = trail[j] + key_dim;
      const float by_key = dot(key, trail[j]), by_query = dot(query, trail[j]), kept = update[value_dim];
      for (long at = 0; at < value_dim; at += LANES) {
        store(for_key + at, kept * load(for_key + at) + by_key * load(update + at));
        store(for_query + at, kept * load(for_query + at) + by_query * load(update + at));
      }
    }
    const float overlap = dot(key, query);
    for (long at = 0; at < value_dim; at += LANES) {
      const Floats update = beta * (load(value + at) - decay * load(for_key + at));
      store(entry + key_dim + at, update);
      store(for_query + at, decay * load(for_query + at) + overlap * update);
    }
    memcpy(entry, key, key_dim * sizeof(float));
    entry[key_dim + value_dim] = decay;
  }

  // Takes a trail into the matrix. `out` may be `matrix`.
  void fold(const float* matrix, Trail trail, long length, float* out) const {
    for_each_tile(key_dim, [&](auto height, int first) {
      for (long column = 0; column < value_dim; column += TILE_COLUMNS) {
        Floats tile[height][2] = {};
        float weight = 1;
        for (long j = length - 1; j >= 0; j--) {
          add_outer(tile, trail[j] + first, 1, trail[j] + key_dim + column, weight);
          weight = flushed(weight * trail[j][key_dim + value_dim]);
        }
        const long corner = first * value_dim + column;
#pragma GCC unroll 16
        for (int i = 0; i < height.value; i++) {
          tile[i][0] += weight * load(matrix + corner + i * value_dim);
          tile[i][1] += weight * load(matrix + corner + i * value_dim + LANES);
        }
        store_tile(tile, out + corner);
      }
    });
  }

  float dot(const float* a, const float* b) const {
    Floats total = {};
    for (long at = 0; at < key_dim; at += LANES) total += load(a + at) * load(b + at);
    return sum(total);
  }

  // A decay so strong changes no result, and would lead to subnormal numbers, which are slow.
  static float flushed(float decay) { return decay < 1e-20f ? 0 : decay; }

 private:
  template <int ROWS>
  INLINE void add_outer(Floats (&tile)[ROWS][2], const float* a, long step, const float* b, float scale) {
    const Floats low = scale * load(b), high = scale * load(b + LANES);
#pragma GCC unroll 16
    for (int i = 0; i < ROWS; i++) {
      tile[i][0] += a[i * step] * low;
      tile[i][1] += a[i * step] * high;
    }
  }
  template <int ROWS>
  void store_tile(const Floats (&tile)[ROWS][2], float* to) const {
#pragma GCC unroll 16
    for (int i = 0; i < ROWS; i++) {
      store(to + i * value_dim, tile[i][0]);
      store(to + i * value_dim + LANES, tile[i][1]);
    }
  }
};
