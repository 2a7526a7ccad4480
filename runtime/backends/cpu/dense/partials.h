#ifndef RUNTIME_BACKENDS_CPU_DENSE_PARTIALS_H_
#define RUNTIME_BACKENDS_CPU_DENSE_PARTIALS_H_

#include <cstdint>

namespace lockstep::runtime::dense {

// Adds `count` tensors of `size` floats, which follow each other, to `out`. If there are any, a
// ReLU may follow.
void AddPartials(int threads, const float* partials, int64_t count, int64_t size, float* out,
                 bool relu = false);

}  // namespace lockstep::runtime::dense

#endif  // RUNTIME_BACKENDS_CPU_DENSE_PARTIALS_H_
