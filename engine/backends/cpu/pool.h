// The threads that the kernels run on, the caller among them. Each has its own part of a loop's items, so
// that it finds in its caches what it wrote in the loop before. Then it helps with the others' parts. The
// caller waits only for items that were taken, so a thread that has no core is not waited for.
#pragma once

struct Region {
  const char* start;
  long bytes;
};

struct Loop {
  long count;       // of items
  long most_taken;  // at a time
  void (*run)(const void* body, long first, long end);
  const void* body;
};

// Throws std::bad_alloc if an item did.
void run_loop(long threads, const Loop& loop);

// Says that the next loop goes through these weights. The pool learns their order, and a thread that has
// nothing to do fetches its part of those that come next. So the memory works between the kernels too.
void will_read(Region weights);

constexpr long ELEMENT_COST = 16;  // of a pass over memory, in a matrix product's multiplications

// For fewer multiplications than this, waking the threads costs more than they save.
inline long threads_for(long multiplications, long threads) { return multiplications > 250'000 ? threads : 1; }

// Calls body(item) for each item. Threads take long runs of items first and shorter ones towards the end.
template <class F>
void parallel_for(long threads, long count, long most_taken, const F& body) {
  auto run = [](const void* body, long first, long end) {
    for (long item = first; item < end; item++) (*(const F*)body)(item);
  };
  run_loop(threads, {count, most_taken, run, &body});
}
template <class F>
void parallel_for(long threads, long count, const F& body) {
  parallel_for(threads, count, count, body);
}
