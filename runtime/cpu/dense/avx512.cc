#include "runtime/cpu/dense/vector_routines.h"

namespace lockstep::runtime::dense {
namespace {
struct Set {
  static constexpr int kLanes = 16;
  static constexpr int kVectors = 4;
};

}  // namespace

constinit const Routines kAvx512 = RoutinesFor<Set>("avx512");

}  // namespace lockstep::runtime::dense
