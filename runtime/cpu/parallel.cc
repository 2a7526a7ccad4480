#include "runtime/cpu/parallel.h"

#include <algorithm>

// Clang compiles OpenMP's pragmas only for LLVM's runtime, so this file calls libgomp's ABI itself.
extern "C" {
void GOMP_parallel(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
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

void SetLibraryThreads(int threads) { omp_set_num_threads(threads); }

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

}  // namespace lockstep::runtime
