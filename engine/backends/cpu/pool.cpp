#include "pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <unordered_map>

#include "vector.h"

namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// A worker stays awake across the caller's work between two kernels. The caller soon gives up its core,
// since a worker that takes long may be waiting for one.
constexpr auto WORKER_SPIN = 1000us, CALLER_SPIN = 100us;
constexpr auto YIELD_EVERY = 5us;  // a yield takes one of them, in which a new loop goes unseen
constexpr long MOST_THREADS = 256;
constexpr long MOST_FETCHED_BYTES = 384 << 10;  // they stay in the L2 cache
constexpr long FETCHED_AT_ONCE = 16 * LINE_BYTES;

// Lets threads wait for a condition on atomics: awake at first, and then asleep.
class Signal {
  std::mutex mutex;
  std::condition_variable changed;
  std::atomic<int> sleepers{0};

 public:
  // Meanwhile it fetches from the start of `coming`, and leaves the rest there.
  template <class F>
  void wait(std::chrono::microseconds spin, Region& coming, F holds) {
    if (holds()) return;
    for (const auto until = Clock::now() + spin; Clock::now() < until;) {
      for (const auto soon = Clock::now() + YIELD_EVERY; Clock::now() < soon;) {
        if (holds()) return;
        if (coming.bytes <= 0) continue;
        for (long at = 0; at < FETCHED_AT_ONCE; at += LINE_BYTES) __builtin_prefetch(coming.start + at, 0, 2);
        coming = {coming.start + FETCHED_AT_ONCE, coming.bytes - FETCHED_AT_ONCE};
      }
      // Whoever else wants this core gets it now, and not later in the middle of an item.
      std::this_thread::yield();
    }
    std::unique_lock lock(mutex);
    sleepers++;
    changed.wait(lock, holds);
    sleepers--;
  }
  void notify() {
    if (sleepers == 0) return;
    { std::lock_guard wait_until_they_sleep(mutex); }
    changed.notify_all();
  }
};

struct alignas(8) Items {
  int32_t first, end;
  long count() const { return end - first; }
};

// All that a thread needs to start on a loop is in one line, as each takes long to come from another core.
struct alignas(LINE_BYTES) Part {
  std::atomic<Items> untaken{};
  std::atomic<int32_t> threads{1}, most_taken{1};
  // These are read only by a thread that has taken items, which keeps them from being replaced.
  Loop loop;
  Region coming;

  // Its own thread takes from the front, and others from the back. Returns how many items were done.
  long work_on(bool is_own, Region& to_fetch, std::atomic<bool>& out_of_memory) {
    long done = 0;
    for (Items left = untaken; left.count() > 0;) {
      const int32_t count = std::clamp<long>(left.count() / 2, 1, most_taken);
      const int32_t cut = is_own ? left.first + count : left.end - count;
      const Items front = {left.first, cut}, back = {cut, left.end}, taken = is_own ? front : back;
      if (!untaken.compare_exchange_weak(left, is_own ? back : front)) continue;
      if (is_own && coming.start) to_fetch = coming;
      try {
        loop.run(loop.body, taken.first, taken.end);
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
      done += count;
      left = untaken;
    }
    return done;
  }
};

struct Work {
  Part parts[MOST_THREADS];
  alignas(LINE_BYTES) std::atomic<long> unfinished{0};
  alignas(LINE_BYTES) std::atomic<bool> out_of_memory{false}, closed{false};
  Signal posted, finished;

  void take_items(long thread, Region& to_fetch) {
    const long threads = parts[thread].threads;
    for (long step = 0; step < threads; step++) {
      const long done = parts[(thread + step) % threads].work_on(step == 0, to_fetch, out_of_memory);
      if (done && (unfinished -= done) == 0) return finished.notify();
    }
  }
};

// One for each thread that calls kernels. Its workers end with that thread.
struct Pool {
  std::shared_ptr<Work> work = std::make_shared<Work>();
  long workers = 0;
  std::unordered_map<const char*, Region> next_after;  // a guess may be stale, as a prefetch never faults
  const char* last_read = nullptr;
  Region coming = {}, to_fetch = {};

  void grow(long wanted) {
    try {
      for (; workers < wanted; workers++) std::thread(serve, work, workers + 1).detach();
    } catch (const std::system_error&) {  // at a limit on threads, those that there are do the work
    }
  }
  static void serve(std::shared_ptr<Work> work, long thread) {
    for (Region to_fetch = {}; !work->closed;) {
      work->take_items(thread, to_fetch);
      auto has_work = [&] { return work->parts[thread].untaken.load().count() > 0 || work->closed; };
      work->posted.wait(WORKER_SPIN, to_fetch, has_work);
    }
  }
  ~Pool() {
    work->closed = true;
    work->posted.notify();
  }
};

using OpenMpParallel = void (*)(void (*run)(void*), void* argument, unsigned threads, unsigned flags);
thread_local OpenMpParallel borrowed = nullptr;
thread_local Pool pool;

void run_on_borrowed_threads(Work& work, long threads) {
  struct Team {
    Work& work;
    std::atomic<long> joined{0};
  } team = {work};
  auto join = [](void* team) {
    Region unused;
    ((Team*)team)->work.take_items(((Team*)team)->joined++, unused);
  };
  borrowed(join, &team, threads, 0);
}

}  // namespace

// From now on this thread's kernels run on an OpenMP runtime's threads or, given null, on the pool's.
extern "C" void borrow_threads(OpenMpParallel parallel) { borrowed = parallel; }

void will_read(Region weights) {
  pool.next_after[std::exchange(pool.last_read, weights.start)] = weights;
  pool.coming = pool.next_after[weights.start];
}

void run_loop(long threads, const Loop& loop) {
  threads = std::min({threads, loop.count, MOST_THREADS});
  if (threads <= 1) return loop.run(loop.body, 0, loop.count);
  Work& work = *pool.work;
  const Region coming = std::exchange(pool.coming, {});
  work.unfinished = loop.count;
  for (long thread = threads; thread-- > 0;) {
    Part& part = work.parts[thread];
    const long bytes = coming.bytes / threads;
    part.loop = loop;
    part.coming = {coming.start + thread * bytes, std::min(bytes, MOST_FETCHED_BYTES)};
    part.threads.store(threads, std::memory_order_relaxed);
    part.most_taken.store(loop.most_taken, std::memory_order_relaxed);
    const int32_t first = loop.count * thread / threads, end = loop.count * (thread + 1) / threads;
    part.untaken.store({first, end}, std::memory_order_release);
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);  // before `notify` looks for sleepers
  if (borrowed) {
    run_on_borrowed_threads(work, threads);
  } else {
    pool.grow(threads - 1);
    work.posted.notify();
    work.take_items(0, pool.to_fetch);
  }
  work.finished.wait(CALLER_SPIN, pool.to_fetch, [&] { return work.unfinished == 0; });
  if (work.out_of_memory.exchange(false)) throw std::bad_alloc();
}
