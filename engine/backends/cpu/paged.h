// A flat array of floats that lies in some of the cache's pages. A page has one cell in each plane.
#pragma once
#include "vector.h"

struct Cells {
  long planes, pages, floats;
};

struct Paged {
  float* cache;
  Cells cells;
  const int* pages;  // null stands for zeros
  long start = 0;

  Paged operator+(long offset) const { return {cache, cells, pages, start + offset}; }

  void read(float* to, long count) const {
    if (!pages) return (void)memset(to, 0, count * sizeof(float));
    for_each_part(count, [&](float* part, long done, long size) { memcpy(to + done, part, size * sizeof(float)); });
  }
  void write(const float* from, long count) const {
    for_each_part(count, [&](float* part, long done, long size) { memcpy(part, from + done, size * sizeof(float)); });
  }
  // The floats where they lie, or in `scratch` if they span cells.
  const float* view(long count, float* scratch) const {
    if (start % cells.floats + count <= cells.floats) return at(start);
    read(scratch, count);
    return scratch;
  }

 private:
  float* at(long offset) const {
    const long cell = offset / cells.floats;
    return cache + (cell % cells.planes * cells.pages + pages[cell / cells.planes]) * cells.floats +
           offset % cells.floats;
  }
  template <class F>
  void for_each_part(long count, F&& run) const {
    for (long done = 0, size; done < count; done += size) {
      size = smaller(count - done, cells.floats - (start + done) % cells.floats);
      run(at(start + done), done, size);
    }
  }
};
