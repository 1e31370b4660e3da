// A Gated DeltaNet layer between its two projections: first the convolution, then each head on its own.
#include <vector>

#include "delta_head.h"
#include "paged.h"
#include "pool.h"

namespace {

constexpr long CHUNK = 12;      // tokens of a run that meet the matrix in one product
constexpr long CHANNELS = 256;  // that a thread convolves at a time
using Scratch = std::vector<float>;

// As the backend lists them.
struct Sizes {
  long key_heads, value_heads;
  Head head;
  long conv_width;
  Cells cells;

  long values() const { return value_heads * head.value_dim; }
  long channels() const { return 2 * key_heads * head.key_dim + values(); }
  long projected() const { return channels() + values() + 2 * value_heads; }
  long history_at() const { return value_heads * head.matrix(); }
  long blocks() const { return (channels() + CHANNELS - 1) / CHANNELS; }
  long block_size(long from) const { return smaller(CHANNELS, channels() - from); }
};

// A row is a token of the batch.
template <class T>
struct Layer : Sizes {
  const T* in;
  const float *conv, *decay, *norm;
  float eps;
  float* mixed;  // [rows, channels], after the convolution
  T* out;

  // `window` is [conv_width][CHANNELS], and holds the inputs before this row's. This one becomes its last.
  void convolve(long row, long from, float* window) const {
    float* newest = window + (conv_width - 1) * CHANNELS;
    for (long at = 0, size = block_size(from); at < size; at += LANES) {
      store(newest + at, load(in + row * projected() + from + at));
      Floats total = {};
      for (long age = 0; age < conv_width; age++)
        total += load(window + age * CHANNELS + at) * load(conv + age * channels() + from + at);
      store(mixed + row * channels() + from + at, silu(total));
    }
  }

  // The row's key and then its query, each of length 1, and the query scaled.
  void key_and_query(long row, long index, float* to) const {
    const long dim = head.key_dim;
    const float* query = mixed + row * channels() + index / (value_heads / key_heads) * dim;
    const float* key = query + key_heads * dim;
    const float key_scale = 1 / std::sqrt(head.dot(key, key) + 1e-6f);
    const float query_scale = 1 / std::sqrt((head.dot(query, query) + 1e-6f) * dim);
    for (long at = 0; at < dim; at += LANES) {
      store(to + at, load(key + at) * key_scale);
      store(to + dim + at, load(query + at) * query_scale);
    }
  }

  // Takes a row past its trail, and writes its entry and its output.
  void step(long row, long index, const float* vectors, Trail trail, long length, float* found,
            float* entry) const {
    const long dim = head.value_dim;
    const T* gates = in + row * projected() + channels();
    const float beta = 1 / (1 + std::exp(-scalar(gates[values() + index])));
    const float time = scalar(gates[values() + value_heads + index]) + decay[value_heads + index];
    const float kept = std::exp(-decay[index] * (time > 20 ? time : std::log1p(std::exp(time))));
    const float* value = mixed + (row + 1) * channels() - values() + index * dim;
    head.step(vectors, value, beta, Head::flushed(kept), trail, length, found, entry);

    const float *output = found + dim, scale = inverse_rms(output, dim, eps);
    for (long at = 0; at < dim; at += LANES)
      store(out + row * values() + index * dim + at,
            load(output + at) * scale * load(norm + at) * silu(load(gates + index * dim + at)));
  }
};

template <class T>
struct Run {
  const Layer<T>& layer;
  long first, length;
  Paged source, target;

  void convolve(long from) const {
    const long before = layer.conv_width - 1, size = layer.block_size(from);
    Scratch window(layer.conv_width * CHANNELS);
    auto input = [&](long age) { return layer.history_at() + age * layer.channels() + from; };
    for (long age = 0; age < before; age++) (source + input(age)).read(&window[age * CHANNELS], size);
    for (long row = first; row < first + length; row++) {
      layer.convolve(row, from, window.data());
      memmove(window.data(), window.data() + CHANNELS, before * CHANNELS * sizeof(float));
    }
    for (long age = 0; age < before; age++) (target + input(age)).write(&window[age * CHANNELS], size);
  }

  void advance(long index) const {
    const Head& head = layer.head;
    const long pair = 2 * head.key_dim, found_pair = 2 * head.value_dim;
    static thread_local Scratch scratch;
    scratch.resize(head.matrix() + CHUNK * (pair + found_pair + head.entry()));
    float *matrix = scratch.data(), *vectors = matrix + head.matrix(), *found = vectors + CHUNK * pair;
    float* trail[CHUNK];
    for (long j = 0; j < CHUNK; j++) trail[j] = found + CHUNK * found_pair + j * head.entry();

    (source + index * head.matrix()).read(matrix, head.matrix());
    for (long row = first; row < first + length; row += CHUNK) {
      const long count = smaller(CHUNK, first + length - row);
      for (long j = 0; j < count; j++) layer.key_and_query(row + j, index, vectors + j * pair);
      head.multiply(vectors, 2 * count, matrix, found);
      for (long j = 0; j < count; j++)
        layer.step(row + j, index, vectors + j * pair, trail, j, found + j * found_pair, trail[j]);
      head.fold(matrix, trail, count, matrix);
    }
    (target + index * head.matrix()).write(matrix, head.matrix());
  }
};

// `TrailSizes` lays out the inputs, the entries and the folded matrices.
template <class T>
struct Search {
  const Layer<T>& layer;
  long first, beams, depth, rows, fold_steps;
  const int* ancestors;
  long reach;
  Paged prompt, inputs, entries, folded;

  long ancestor(long beam, long steps_ago) const { return ancestors[beam * reach + steps_ago]; }
  long place(long beam, long steps_ago, long ring) const {
    return (depth - steps_ago) % ring * rows + ancestor(beam, steps_ago);
  }
  Paged entry(long beam, long steps_ago, long index) const {
    return entries + (place(beam, steps_ago, fold_steps) * layer.value_heads + index) * layer.head.entry();
  }
  Paged own_matrix(long row, long index) const {
    return folded + (row * layer.value_heads + index) * layer.head.matrix();
  }

  void convolve(long beam, long from) const {
    const long before = layer.conv_width - 1, size = layer.block_size(from);
    Scratch window(layer.conv_width * CHANNELS);
    auto input = [&](long steps_ago) {
      if (steps_ago <= depth)
        return inputs + (place(beam, steps_ago, layer.conv_width) * layer.channels() + from);
      return prompt + (layer.history_at() + (before + depth - steps_ago) * layer.channels() + from);
    };
    for (long age = 0; age < before; age++) input(before - age).read(&window[age * CHANNELS], size);
    layer.convolve(first + beam, from, window.data());
    input(0).write(&window[before * CHANNELS], size);
  }

  void advance(long index) const {
    const Head& head = layer.head;
    const long pair = 2 * head.key_dim, found_pair = 2 * head.value_dim, length = depth % fold_steps;
    Scratch matrix(head.matrix()), vectors(beams * pair), found(beams * found_pair), added(head.entry());
    Scratch copies(length * head.entry());
    std::vector<const float*> trail(length);
    if (depth <= fold_steps) (prompt + index * head.matrix()).read(matrix.data(), head.matrix());
    if (depth && !length) fold(index, matrix.data());

    for (long beam = 0; beam < beams; beam++) layer.key_and_query(first + beam, index, &vectors[beam * pair]);
    if (depth < fold_steps) head.multiply(vectors.data(), 2 * beams, matrix.data(), found.data());
    for (long beam = 0; beam < beams; beam++) {
      if (depth >= fold_steps) {
        if (!beam || ancestor(beam, length) != ancestor(beam - 1, length))
          own_matrix(ancestor(beam, length), index).read(matrix.data(), head.matrix());
        head.multiply(&vectors[beam * pair], 2, matrix.data(), &found[beam * found_pair]);
      }
      follow(beam, index, trail, copies);
      layer.step(first + beam, index, &vectors[beam * pair], trail.data(), length, &found[beam * found_pair],
                 added.data());
      entry(beam, 0, index).write(added.data(), head.entry());
    }
  }

  // Points `trail` at the last entries of a beam's ancestors.
  void follow(long beam, long index, std::vector<const float*>& trail, Scratch& copies) const {
    const long size = layer.head.entry(), length = trail.size();
    for (long j = 0; j < length; j++) trail[j] = entry(beam, length - j, index).view(size, &copies[j * size]);
  }

  // Beams may share an ancestor's matrix, so all are made before any is written. The first time, `matrix`
  // is the prompt's; later it is scratch.
  void fold(long index, float* matrix) const {
    const Head& head = layer.head;
    Scratch made(beams * head.matrix()), copies(fold_steps * head.entry());
    std::vector<const float*> trail(fold_steps);
    for (long beam = 0; beam < beams; beam++) {
      if (depth > fold_steps) own_matrix(ancestor(beam, fold_steps), index).read(matrix, head.matrix());
      follow(beam, index, trail, copies);
      head.fold(matrix, trail.data(), fold_steps, &made[beam * head.matrix()]);
    }
    for (long beam = 0; beam < beams; beam++)
      own_matrix(beam, index).write(&made[beam * head.matrix()], head.matrix());
  }
};

}  // namespace

extern "C" Status delta_runs(long threads, long is_bfloat, const long* sizes, const void* projected,
                             const float* conv, const float* decay, const float* norm, double eps,
                             float* mixed, void* out, float* cache, const int* sources, const int* targets,
                             long state_at, long stride, const int* firsts, long runs, long length) {
  return with_type(is_bfloat, [&](auto type) {
    using T = ELEMENT(type);
    const Layer<T> layer{read<Sizes>(sizes), (T*)projected, conv, decay, norm, float(eps), mixed, (T*)out};
    auto run = [&](long n) {
      auto state = [&](const int* pages) { return Paged{cache, layer.cells, pages, n * stride + state_at}; };
      return Run<T>{layer, firsts[n], length, state(sources), state(targets)};
    };
    const long blocks = layer.blocks(), heads = layer.value_heads;
    parallel_for(threads_for(ELEMENT_COST * runs * length * layer.channels(), threads), runs * blocks,
                 [&](long item) { run(item / blocks).convolve(item % blocks * CHANNELS); });
    parallel_for(threads_for(ELEMENT_COST * runs * length * layer.history_at(), threads), runs * heads,
                 [&](long item) { run(item / heads).advance(item % heads); });
  });
}

extern "C" Status delta_beams(long threads, long is_bfloat, const long* sizes, const void* projected,
                              const float* conv, const float* decay, const float* norm, double eps,
                              float* mixed, void* out, float* cache, const int* prompt, const int* trails,
                              long state_at, long inputs_at, long entries_at, long folded_at, long first,
                              long depth, long rows, long fold_steps, const int* ancestors, long beams,
                              long reach) {
  return with_type(is_bfloat, [&](auto type) {
    using T = ELEMENT(type);
    const Layer<T> layer{read<Sizes>(sizes), (T*)projected, conv, decay, norm, float(eps), mixed, (T*)out};
    const Paged state{cache, layer.cells, prompt, state_at}, own{cache, layer.cells, trails, inputs_at};
    const Search<T> search{layer, first, beams, depth, rows, fold_steps, ancestors, reach,
                           state, own, own + entries_at, own + folded_at};
    const long blocks = layer.blocks();
    parallel_for(threads_for(ELEMENT_COST * beams * layer.channels(), threads), beams * blocks,
                 [&](long item) { search.convolve(item / blocks, item % blocks * CHANNELS); });
    parallel_for(threads_for(2 * beams * layer.history_at(), threads), layer.value_heads,
                 [&](long index) { search.advance(index); });
  });
}
