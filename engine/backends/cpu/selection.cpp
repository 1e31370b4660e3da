// Finds the largest entries in rows of logits, with no full softmax, and chooses the beams among them.
#include <algorithm>
#include <utility>
#include <vector>

#include "pool.h"
#include "vector.h"

namespace {

constexpr long SPAN = 8 * LANES;
constexpr int NO_ITEM = -1, NO_EOS = -1;

// Negated logits, so that the plain order puts the best first.
using Ranked = std::vector<std::pair<float, int>>;

struct Rule {
  long steps_left, eos_id, wanted[2];
};

struct Search {
  long first_row, row_count, first_beam, width, first_stop_id, stop_id_count;
};

// Returns what a further entry must beat.
float keep_best(Ranked& kept, long count) {
  if (long(kept.size()) <= count) return -INFINITY;
  std::nth_element(kept.begin(), kept.begin() + count, kept.end());
  const float best_dropped = -kept[count].first;
  kept.resize(count);
  return best_dropped;
}

template <class T>
INLINE float span_top(const T* logits) {
  Floats top = load(logits);
  for (long at = LANES; at < SPAN; at += LANES) top = larger(top, load(logits + at));
  return largest(top);
}

// The log-sum-exp of a row, less its largest entry.
template <class T>
float logsumexp_below(const T* logits, long vocab, float top) {
  double total = 0;
  long id = 0;
  for (; id + SPAN <= vocab; id += SPAN) {
    Floats weights = {};
    for (long at = 0; at < SPAN; at += LANES) weights += exponential(load(logits + id + at) - top);
    total += sum(weights);
  }
  for (; id < vocab; id++) total += std::exp(scalar(logits[id]) - top);
  return std::log(total);
}

// Few entries beat the worst kept so far, so most cost a comparison.
template <class T>
Ranked best_entries(const T* logits, long vocab, long count) {
  Ranked kept;
  kept.reserve(2 * count + SPAN);
  float bar = -INFINITY;
  for (long start = 0; start < vocab; start += SPAN) {
    if (start + SPAN <= vocab && span_top(logits + start) <= bar) continue;
    for (long id = start; id < std::min(start + SPAN, vocab); id++)
      if (scalar(logits[id]) > bar) kept.emplace_back(-scalar(logits[id]), id);
    if (long(kept.size()) >= 2 * count) bar = keep_best(kept, count);
  }
  keep_best(kept, count);
  return kept;
}

template <class T>
void row_candidates(const T* logits, long vocab, long count, int* ids, float* logprobs) {
  Ranked kept = best_entries(logits, vocab, count);
  if (kept.empty()) return;
  std::sort(kept.begin(), kept.end());
  const float top = -kept[0].first, row_logsumexp = logsumexp_below(logits, vocab, top);
  for (long rank = 0; rank < long(kept.size()); rank++) {
    ids[rank] = kept[rank].second;
    logprobs[rank] = -kept[rank].first - top - row_logsumexp;
  }
}

}  // namespace

extern "C" Status recompute_best(long threads, long is_bfloat, float* all_logits, const float* x,
                                 const Stored* weights, const float* bias, long rows, long vocab, long inputs,
                                 long count, long stores_float16) {
  return with_types(is_bfloat, stores_float16, [&](auto, auto type) {
    parallel_for(threads_for(ELEMENT_COST * rows * vocab, threads), rows, [=](long row) {
      float* logits = all_logits + row * vocab;
      for (auto [_, id] : best_entries(logits, vocab, count)) {
        const auto own = (decltype(type))weights + id * inputs;
        Floats products = {};
        for (long at = 0; at < inputs; at += LANES) products += load(own + at) * load(x + row * inputs + at);
        logits[id] = sum(products) + bias[id];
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

extern "C" Status select_beams(long threads, long type, const int* ids, const float* logprobs,
                               const float* sums, const long* searches, const long* stop_ids, long* places,
                               float* selected, long count, long most) {
  return guarded([&] {
    Ranked kept;
    for (const Search* search = (const Search*)searches; search < (const Search*)searches + count; search++) {
      const long *stops = stop_ids + search->first_stop_id, *stops_end = stops + search->stop_id_count;
      const long first = search->first_row * most, width = search->width;
      float bar = -INFINITY;
      kept.clear();
      for (long row = search->first_row; row < search->first_row + search->row_count; row++) {
        for (long place = row * most; place < (row + 1) * most; place++)
          if (sums[row] + logprobs[place] > bar && !std::binary_search(stops, stops_end, ids[place]))
            kept.emplace_back(-(sums[row] + logprobs[place]), place);
        if (long(kept.size()) > 2 * width) bar = keep_best(kept, width);
      }
      std::sort(kept.begin(), kept.end());
      kept.resize(width, {INFINITY, first});
      for (long rank = 0; rank < width; rank++) {
        places[search->first_beam + rank] = kept[rank].second;
        selected[search->first_beam + rank] = -kept[rank].first;
      }
    }
  });
}

extern "C" Status logsumexp(long threads, long is_bfloat, const void* all_logits, float* totals, long rows,
                             long vocab) {
  return with_type(is_bfloat, [&](auto type) {
    parallel_for(threads_for(ELEMENT_COST * rows * vocab, threads), rows, [=](long row) {
      const auto logits = (decltype(type))all_logits + row * vocab;
      float top = -INFINITY;
      long id = 0;
      for (; id + SPAN <= vocab; id += SPAN) top = larger(top, span_top(logits + id));
      for (; id < vocab; id++) top = larger(top, scalar(logits[id]));
      totals[row] = top + logsumexp_below(logits, vocab, top);
    });
  });
}

extern "C" Status continuations(long threads, long is_bfloat, const void* all_logits, const float* totals,
                                const int* first_child, const int* tokens, const int* items,
                                const int16_t* to_item, const int* nodes, const long* rules, int* ids,
                                float* logprobs, int* found, long rows, long vocab, long fan_out, long most) {
  std::fill_n(ids, 2 * rows * most, 0);
  std::fill_n(logprobs, 2 * rows * most, -INFINITY);
  std::fill_n(found, 2 * rows * most, 0);
  return with_type(is_bfloat, [&](auto type) {
    parallel_for(threads_for(ELEMENT_COST * ELEMENT_COST * rows * fan_out, threads), rows, [=](long row) {
      const auto logits = (decltype(type))all_logits + row * vocab;
      const Rule rule = ((const Rule*)rules)[row];
      const int node = nodes[row];
      const bool has_eos = rule.eos_id != NO_EOS;
      auto token_of = [&](int branch) { return branch == node ? rule.eos_id : tokens[branch]; };
      auto add = [&](Ranked& kept, int branch) {
        const float logit = scalar(logits[token_of(branch)]);
        if (logit > -INFINITY) kept.emplace_back(-logit, branch);
      };

      Ranked kept[2];  // those that live on, and those that finish
      if (has_eos && items[node] != NO_ITEM) add(kept[1], node);
      for (int child = first_child[node]; child < first_child[node + 1]; child++) {
        const bool is_item = items[child] != NO_ITEM;
        if ((has_eos && is_item ? 0 : to_item[child]) + has_eos <= rule.steps_left) add(kept[0], child);
        if (is_item && !has_eos) add(kept[1], child);
      }
      for (long kind = 0; kind < 2; kind++) {
        keep_best(kept[kind], rule.wanted[kind]);
        long at = (kind * rows + row) * most;
        for (auto [negated, branch] : kept[kind]) {
          ids[at] = token_of(branch), found[at] = branch;
          logprobs[at++] = -negated - totals[row];
        }
      }
    });
  });
}
