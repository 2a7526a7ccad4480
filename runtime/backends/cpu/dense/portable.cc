#include "runtime/backends/cpu/dense/vector_routines.h"

namespace lockstep::runtime::dense {
namespace {
struct Set {
  static constexpr int kLanes = 4;
  static constexpr int kVectors = 2;
};

}  // namespace

constinit const Routines kPortable = RoutinesFor<Set>("portable");

const Routines& HostRoutines() {
  if (__builtin_cpu_supports("avx512f")) return kAvx512;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? kAvx2 : kPortable;
}

}  // namespace lockstep::runtime::dense
