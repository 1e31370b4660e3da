// What lies between the matrix products, each in one pass over a token's row.
#include <algorithm>
#include <utility>
#include <vector>

#include "pool.h"
#include "vector.h"

namespace {

constexpr long ELEMENT_COST = 16;  // of a pass over memory, in a matrix product's multiplications

template <class T>
INLINE float inverse_rms(const T* row, long size, float eps) {
  Floats squares = {};
  for (long at = 0; at < size; at += LANES) squares += load(row + at) * load(row + at);
  return 1 / std::sqrt(sum(squares) / size + eps);
}

template <class T>
INLINE void rotate(const T* head, const float* norm, const float* rotation, T* out, long dim, float eps) {
  const long half = dim / 2;
  const float scale = norm ? inverse_rms(head, dim, eps) : 1;
  for (long d = 0; d < half; d += LANES) {
    Floats low = load(head + d), high = load(head + half + d);
    if (norm) low = low * scale * load(norm + d), high = high * scale * load(norm + half + d);
    Floats cos = load(rotation + d), sin = load(rotation + half + d);
    store(out + d, low * cos - high * sin);
    store(out + half + d, high * cos + low * sin);
  }
}

// A row's best tokens and its log-sum-exp. Few entries beat the worst kept so far, so most cost a comparison.
template <class T>
void row_candidates(const T* logits, long vocab, long count, int* ids, float* logprobs) {
  constexpr long SPAN = 8 * LANES;
  std::vector<std::pair<float, int>> kept;  // negated logits, so that the plain order puts the best first
  kept.reserve(2 * count + SPAN);
  float bar = -INFINITY;
  for (long start = 0; start < vocab; start += SPAN) {
    if (start + SPAN <= vocab) {
      Floats top = load(logits + start);
      for (long at = LANES; at < SPAN; at += LANES) top = larger(top, load(logits + start + at));
      if (largest(top) <= bar) continue;
    }
    for (long id = start; id < std::min(start + SPAN, vocab); id++)
      if (scalar(logits[id]) > bar) kept.emplace_back(-scalar(logits[id]), id);
    if (long(kept.size()) >= 2 * count) {
      std::nth_element(kept.begin(), kept.begin() + count - 1, kept.end());
      kept.resize(count);
      bar = -kept.back().first;
    }
  }
  if (kept.empty()) return;
  std::sort(kept.begin(), kept.end());
  const float top = -kept[0].first;
  double total = 0;
  long id = 0;
  for (; id + SPAN <= vocab; id += SPAN) {
    Floats weights = {};
    for (long at = 0; at < SPAN; at += LANES) weights += exponential(load(logits + id + at) - top);
    total += sum(weights);
  }
  for (; id < vocab; id++) total += std::exp(scalar(logits[id]) - top);
  const float log_total = std::log(total);
  for (long rank = 0; rank < std::min<long>(count, kept.size()); rank++) {
    ids[rank] = kept[rank].second;
    logprobs[rank] = -kept[rank].first - top - log_total;
  }
}

}  // namespace

extern "C" Status add_norm(long threads, long is_bfloat, const void* update, void* residual,
                           const float* weight, void* out, long tokens, long width, double eps) {
  return with_type(is_bfloat, [&](auto type) {
    using T = ELEMENT(type);
    parallel_for(threads_for(ELEMENT_COST * tokens * width, threads), tokens, [=](long token) {
      const long start = token * width;
      T* row = (T*)residual + start;
      for (long at = 0; at < width; at += LANES)
        store(row + at, load(row + at) + load((T*)update + start + at));
      const float scale = inverse_rms(row, width, eps);
      for (long at = 0; at < width; at += LANES)
        store((T*)out + start + at, load(row + at) * scale * load(weight + at));
    });
  });
}

extern "C" Status gate(long threads, long is_bfloat, const void* gate_up, void* out, long tokens, long size) {
  return with_type(is_bfloat, [&](auto type) {
    using T = ELEMENT(type);
    parallel_for(threads_for(ELEMENT_COST * tokens * size, threads), tokens, [=](long token) {
      for (long at = 0; at < size; at += LANES) {
        const T* in = (const T*)gate_up + 2 * token * size + at;
        Floats x = load(in), decay = exponential(x > 0 ? -x : x);
        store((T*)out + token * size + at, (x > 0 ? x : x * decay) / (1 + decay) * load(in + size));
      }
    });
  });
}

extern "C" Status rotate_and_store(long threads, long is_bfloat, const void* qkv, const float* norms,
                                   const float* rotations, const int* positions, const int* token_slots,
                                   void* cache, void* queries, long tokens, long heads, long kv_heads,
                                   long dim, long slots, double eps) {
  return with_type(is_bfloat, [&](auto type) {
    using T = ELEMENT(type);
    parallel_for(threads_for(ELEMENT_COST * tokens * heads * dim, threads), tokens, [=](long token) {
      const T* in = (const T*)qkv + token * (heads + 2 * kv_heads) * dim;
      const float* rotation = rotations + positions[token] * dim;
      for (long head = 0; head < heads; head++, in += dim)
        rotate(in, norms, rotation, (T*)queries + (token * heads + head) * dim, dim, eps);
      for (long head = 0; head < 2 * kv_heads; head++, in += dim) {
        T* slot = (T*)cache + (head * slots + token_slots[token]) * dim;
        if (head < kv_heads)
          rotate(in, norms ? norms + dim : nullptr, rotation, slot, dim, eps);
        else
          memcpy(slot, in, dim * sizeof(T));
      }
    });
  });
}

extern "C" Status candidates(long threads, long is_bfloat, const void* logits, const long* counts, int* ids,
                             float* logprobs, long rows, long vocab, long most) {
  std::fill_n(ids, rows * most, 0);
  std::fill_n(logprobs, rows * most, -INFINITY);
  return with_type(is_bfloat, [&](auto type) {
    parallel_for(threads_for(ELEMENT_COST * rows * vocab, threads), rows, [=](long row) {
      row_candidates((decltype(type))logits + row * vocab, vocab, counts[row], ids + row * most,
                     logprobs + row * most);
    });
  });
}
