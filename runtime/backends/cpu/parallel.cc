#include "runtime/backends/cpu/parallel.h"
#include "absl/container/inlined_vector.h"

#include <algorithm>
#include <atomic>

// Clang compiles OpenMP's pragmas only for LLVM's runtime, so this file calls libgomp's ABI itself.
extern "C" {
void GOMP_parallel(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
void GOMP_taskyield();
int omp_get_max_threads();
int omp_get_num_threads();
int omp_get_thread_num();
void omp_set_num_threads(int threads);
}

namespace lockstep::runtime {
namespace {

struct Job {
  int64_t items;
  absl::FunctionRef<void(int, int64_t, int64_t)> body;
};

void RunShare(void* argument) {
  const Job& job = *static_cast<Job*>(argument);
  const int thread = omp_get_thread_num();
  const int threads = omp_get_num_threads();
  const int64_t each = job.items / threads;
  const int64_t extra = job.items % threads;
  const int64_t begin = thread * each + std::min<int64_t>(thread, extra);
  const int64_t end = begin + each + (thread < extra ? 1 : 0);
  if (begin < end) job.body(thread, begin, end);
}

}  // namespace

LibraryThreads::LibraryThreads(int threads) : before_(omp_get_max_threads()) {
  omp_set_num_threads(threads);
}

LibraryThreads::~LibraryThreads() { omp_set_num_threads(before_); }

void ParallelFor(int threads, int64_t items,
                 absl::FunctionRef<void(int thread, int64_t begin, int64_t end)> body) {
  if (threads == 1 || items <= 1) {
    if (items > 0) body(0, 0, items);
    return;
  }
  // The whole team runs even when there are fewer items: libgomp ends the threads that a smaller
  // team leaves out, and would have to start them again.
  Job job{items, body};
  GOMP_parallel(RunShare, &job, threads, 0);
}

void BalancedFor(int threads, int64_t items,
                 absl::FunctionRef<void(int thread, int64_t begin, int64_t end)> body) {
  if (threads == 1 || items <= threads) return ParallelFor(threads, items, body);
  constexpr int64_t kPieces = 8;
  struct alignas(64) Share {
    int64_t next, end;
  };
  absl::InlinedVector<Share, 32> shares;
  for (int64_t thread = 0; thread < threads; ++thread)
    shares.push_back({items * thread / threads, items * (thread + 1) / threads});
  const int64_t piece = (items - 1) / (kPieces * threads) + 1;
  // Only a few neighbours are asked, since each look is a miss in the cache.
  const int visited = std::min(threads, 4);
  ParallelFor(threads, threads, [&](int thread, int64_t first, int64_t last) {
    for (int64_t owner = first; owner < last + visited - 1; ++owner) {
      Share& share = shares[owner % threads];
      while (true) {
        const int64_t begin =
            std::atomic_ref(share.next).fetch_add(piece, std::memory_order_relaxed);
        if (begin >= share.end) break;
        body(thread, begin, std::min(begin + piece, share.end));
        // This does nothing in libgomp. benchmarks/simulated_cores.cc changes threads here.
        GOMP_taskyield();
      }
    }
  });
}

}  // namespace lockstep::runtime
