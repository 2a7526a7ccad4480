#include <immintrin.h>

#include "runtime/backends/cpu/dense/vector_routines.h"

namespace lockstep::runtime::dense {
namespace {
struct Set {
  static constexpr int kLanes = 8;
  static constexpr int kVectors = 2;

  static __m256i Mask(int64_t count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)),
                              _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  }
  static __m256 LoadFirst(const float* from, int64_t count) {
    return _mm256_maskload_ps(from, Mask(count));
  }
  static void StoreFirst(float* to, __m256 value, int64_t count) {
    _mm256_maskstore_ps(to, Mask(count), value);
  }
};

}  // namespace

constinit const Routines kAvx2 = RoutinesFor<Set>("avx2");

}  // namespace lockstep::runtime::dense
