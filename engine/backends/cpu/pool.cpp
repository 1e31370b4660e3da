#include "pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

namespace {

using namespace std::chrono_literals;

// A worker stays awake across the caller's work between two kernels. The caller soon gives up its core,
// since a worker that takes long may be waiting for one.
constexpr auto WORKER_SPIN = 1000us, CALLER_SPIN = 100us;

// Lets threads wait for a condition on atomics: awake at first, and then asleep.
class Signal {
  std::mutex mutex;
  std::condition_variable changed;
  std::atomic<int> sleepers{0};

 public:
  template <class F>
  void wait(std::chrono::microseconds spin, F holds) {
    const auto until = std::chrono::steady_clock::now() + spin;
    while (std::chrono::steady_clock::now() < until) {
      if (holds()) return;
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

struct Work {
  Loop loop;  // read only by a thread that has taken items, which keeps it from being replaced
  alignas(64) std::atomic<long> untaken{0}, most_taken{1}, threads{1};
  alignas(64) std::atomic<long> unfinished{0};
  std::atomic<bool> out_of_memory{false}, closed{false};
  alignas(64) Signal posted, finished;

  void take_items() {
    for (long left = untaken; left > 0;) {
      const long taken = std::clamp(left / (2 * threads), 1L, most_taken.load());
      if (!untaken.compare_exchange_weak(left, left - taken)) continue;
      try {
        loop.run(loop.body, loop.count - left, loop.count - left + taken);
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
      if ((unfinished -= taken) == 0) finished.notify();
      left = untaken;
    }
  }
};

// One for each thread that calls kernels. Its workers end with that thread.
struct Pool {
  std::shared_ptr<Work> work = std::make_shared<Work>();
  long workers = 0;

  void grow(long wanted) {
    try {
      for (; workers < wanted; workers++) std::thread(serve, work).detach();
    } catch (const std::system_error&) {  // at a limit on threads, those that there are do the work
    }
  }
  static void serve(std::shared_ptr<Work> work) {
    while (!work->closed) {
      work->take_items();
      work->posted.wait(WORKER_SPIN, [&] { return work->untaken > 0 || work->closed; });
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

}  // namespace

// From now on this thread's kernels run on an OpenMP runtime's threads or, given null, on the pool's.
extern "C" void borrow_threads(OpenMpParallel parallel) { borrowed = parallel; }

void run_loop(long threads, const Loop& loop) {
  if (threads == 1 || loop.count <= 1) return loop.run(loop.body, 0, loop.count);
  Work& work = *pool.work;
  work.loop = loop;
  work.threads = threads, work.most_taken = loop.most_taken;
  work.unfinished = loop.count;
  work.untaken = loop.count;
  if (borrowed) {
    borrowed([](void* work) { ((Work*)work)->take_items(); }, &work, threads, 0);
  } else {
    pool.grow(threads - 1);
    work.posted.notify();
    work.take_items();
  }
  work.finished.wait(CALLER_SPIN, [&] { return work.unfinished == 0; });
  if (work.out_of_memory.exchange(false)) throw std::bad_alloc();
}
