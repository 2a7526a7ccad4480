// A rank's threads. They are libgomp's, which oneDNN also uses, so that kernels and library calls
// share one team rather than fight over the cores.

#ifndef RUNTIME_BACKENDS_CPU_PARALLEL_H_
#define RUNTIME_BACKENDS_CPU_PARALLEL_H_

#include <cstdint>

#include "absl/functional/function_ref.h"

namespace lockstep::runtime {

// While it lives, oneDNN plans for and uses this many threads when this thread calls it. The
// setting is OpenMP's, which PyTorch in the same process reads too.
class LibraryThreads {
 public:
  explicit LibraryThreads(int threads);
  LibraryThreads(const LibraryThreads&) = delete;
  LibraryThreads& operator=(const LibraryThreads&) = delete;
  ~LibraryThreads();

 private:
  const int before_;
};

// Gives each of up to `threads` threads, the caller among them, one even share of [0, items), and
// waits for all. Empty shares are skipped. `body` must not throw.
void ParallelFor(int threads, int64_t items,
                 absl::FunctionRef<void(int thread, int64_t begin, int64_t end)> body);

// The same, an item at a time.
inline void ForEach(int threads, int64_t items,
                    absl::FunctionRef<void(int thread, int64_t item)> body) {
  ParallelFor(threads, items, [&](int thread, int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) body(thread, item);
  });
}

// ParallelFor in several pieces a thread, and one that finishes its own takes those of a slower
// one. So no result may depend on which thread does an item.
void BalancedFor(int threads, int64_t items,
                 absl::FunctionRef<void(int thread, int64_t begin, int64_t end)> body);

}  // namespace lockstep::runtime

#endif  // RUNTIME_BACKENDS_CPU_PARALLEL_H_
