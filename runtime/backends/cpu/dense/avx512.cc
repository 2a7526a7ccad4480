#include <immintrin.h>

#include "runtime/backends/cpu/dense/vector_routines.h"

namespace lockstep::runtime::dense {
namespace {
struct Set {
  static constexpr int kLanes = 16;
  static constexpr int kVectors = 4;

  static __mmask16 Mask(int64_t count) { return (1U << count) - 1; }
  static __m512 LoadFirst(const float* from, int64_t count) {
    return _mm512_maskz_loadu_ps(Mask(count), from);
  }
  static void StoreFirst(float* to, __m512 value, int64_t count) {
    _mm512_mask_storeu_ps(to, Mask(count), value);
  }
};

}  // namespace

constinit const Routines kAvx512 = RoutinesFor<Set>("avx512");

}  // namespace lockstep::runtime::dense
