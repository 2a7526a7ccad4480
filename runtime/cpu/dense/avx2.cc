#include "runtime/cpu/dense/vector_routines.h"

namespace lockstep::runtime::dense {
namespace {
struct Set {
  static constexpr int kLanes = 8;
  static constexpr int kVectors = 2;
};

}  // namespace

constinit const Routines kAvx2 = RoutinesFor<Set>("avx2");

}  // namespace lockstep::runtime::dense
