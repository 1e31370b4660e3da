// What lies between the matrix products, each in one pass over a token's row.
#include "activations.h"
#include "pool.h"
#include "tape.h"

namespace {

template <class T, class O>
INLINE void rotate(const T* head, const float* norm, const float* rotation, O* out, long dim, float eps) {
  const long half = dim / 2;
  const float scale = norm ? inverse_rms(head, dim, eps) : 1;
  for (long d = 0; d < half; d += LANES) {
    Floats low = load(head + d), high = load(head + half + d);
    if (norm) low = low * scale * load(norm + d), high = high * scale * load(norm + half + d);
    const Floats cos = rotation ? load(rotation + d) : splat(1);
    const Floats sin = rotation ? load(rotation + half + d) : Floats{};
    store(out + d, low * cos - high * sin);
    store(out + half + d, high * cos + low * sin);
  }
}

template <class T>
INLINE void layer_norm(const T* row, const float* weight, const float* bias, T* out, long size, float eps) {
  Floats sums = {}, squares = {};
  for (long at = 0; at < size; at += LANES) sums += load(row + at);
  const float mean = sum(sums) / size;
  for (long at = 0; at < size; at += LANES) squares += (load(row + at) - mean) * (load(row + at) - mean);
  const float scale = 1 / std::sqrt(sum(squares) / size + eps);
  for (long at = 0; at < size; at += LANES)
    store(out + at, (load(row + at) - mean) * scale * load(weight + at) + load(bias + at));
}

}  // namespace

extern "C" Status add_norm(long threads, long is_bfloat, const void* update, void* residual,
                           const float* weight, const float* bias, void* out, long tokens, long width,
                           double eps) {
  return with_type(is_bfloat, [&](auto type) {
    using T = ELEMENT(type);
    parallel_for(threads_for(ELEMENT_COST * tokens * width, threads), tokens, [=](long token) {
      const long start = token * width;
      T* row = (T*)residual + start;
      for (long at = 0; at < width; at += LANES)
        store(row + at, load(row + at) + load((T*)update + start + at));
      if (bias) return layer_norm(row, weight, bias, (T*)out + start, width, eps);
      const float scale = inverse_rms(row, width, eps);
      for (long at = 0; at < width; at += LANES)
        store((T*)out + start + at, load(row + at) * scale * load(weight + at));
    });
  });
}
REPLAYABLE(add_norm)

extern "C" Status activate(long threads, long is_bfloat, const void* rows, void* out, long tokens, long size,
                           long activation) {
  const bool gated = is_gated(activation);
  return with_type(is_bfloat, [&](auto type) {
    using T = ELEMENT(type);
    parallel_for(threads_for(ELEMENT_COST * tokens * size, threads), tokens, [=](long token) {
      for (long at = 0; at < size; at += LANES) {
        const T* in = (const T*)rows + (token * size << gated) + at;
        const Floats result = activation == GATED_SILU ? silu(load(in)) : activated(load(in), activation);
        store((T*)out + token * size + at, gated ? result * load(in + size) : result);
      }
    });
  });
}

extern "C" Status rotate_and_store(long threads, long is_bfloat, const void* qkv, const float* norms,
                                   const float* rotations, const int* positions, const int* token_slots,
                                   Stored* cache, void* queries, long tokens, long heads, long kv_heads,
                                   long dim, long slots, long cache_is_float16, double eps) {
  return with_types(is_bfloat, cache_is_float16, [&](auto type, auto cache_type) {
    using T = ELEMENT(type);
    const long cost = ELEMENT_COST * tokens * larger(heads, kv_heads) * dim;
    parallel_for(threads_for(cost, threads), tokens, [=](long token) {
      const T* in = (const T*)qkv + token * (heads + 2 * kv_heads) * dim;
      const float* rotation = rotations ? rotations + positions[token] * dim : nullptr;
      for (long head = 0; head < heads; head++, in += dim)
        rotate(in, norms, rotation, (T*)queries + (token * heads + head) * dim, dim, eps);
      for (long head = 0; head < 2 * kv_heads; head++, in += dim) {
        auto* slot = (decltype(cache_type))cache + (head * slots + token_slots[token]) * dim;
        if (head < kv_heads)
          rotate(in, norms ? norms + dim : nullptr, rotation, slot, dim, eps);
        else
          for (long d = 0; d < dim; d += LANES) store(slot + d, load(in + d));
      }
    });
  });
}
REPLAYABLE(rotate_and_store)
