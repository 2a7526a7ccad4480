#include "runtime/backends/cpu/dense/partials.h"
#include "runtime/backends/cpu/parallel.h"

namespace lockstep::runtime::dense {

void AddPartials(int threads, const float* partials, int64_t count, int64_t size, float* out,
                 bool relu) {
  constexpr int64_t kParallelFloats = 8192;
  if (count == 0) return;
  ParallelFor(count * size < kParallelFloats ? 1 : threads, size,
              [&](int, int64_t begin, int64_t end) {
                for (int64_t part = 0; part < count; ++part) {
                  for (int64_t i = begin; i < end; ++i) out[i] += partials[part * size + i];
                }
                for (int64_t i = begin; relu && i < end; ++i) out[i] = out[i] < 0 ? 0 : out[i];
              });
}

}  // namespace lockstep::runtime::dense
