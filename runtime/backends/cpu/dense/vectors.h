// Vectors of one instruction set, for the files that vector_routines.h gathers.

#ifndef RUNTIME_BACKENDS_CPU_DENSE_VECTORS_H_
#define RUNTIME_BACKENDS_CPU_DENSE_VECTORS_H_

#include "runtime/backends/cpu/dense/routines.h"

namespace lockstep::runtime::dense {

// `Set` is a type of the including file's own, so nothing here is shared between instruction sets.
template <typename Set>
struct Vectors {
  // NOLINTBEGIN(modernize-use-using): an alias would lose the attribute.
  typedef float Floats __attribute__((ext_vector_type(Set::kLanes)));
  typedef int32_t Ints __attribute__((ext_vector_type(Set::kLanes)));
  typedef float Four __attribute__((ext_vector_type(4)));
  // NOLINTEND(modernize-use-using)

  static int64_t Least(int64_t a, int64_t b) { return a < b ? a : b; }

  template <typename T = Floats>
  [[gnu::always_inline]] static T Load(const float* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof(T));
    return value;
  }
  template <typename T>
  [[gnu::always_inline]] static void Store(float* to, T value) {
    __builtin_memcpy(to, &value, sizeof(T));
  }

  // The first `count` lanes, or all. A set with masked moves offers LoadFirst and StoreFirst.
  [[gnu::always_inline]] static Floats LoadSome(const float* from, int64_t count) {
    if (count >= Set::kLanes) return Load(from);
    if constexpr (requires { Set::LoadFirst; }) return Set::LoadFirst(from, count);
    Floats value = 0;
    for (int64_t lane = 0; lane < count; ++lane) value[lane] = from[lane];
    return value;
  }
  [[gnu::always_inline]] static void StoreSome(float* to, Floats value, int64_t count) {
    if (count >= Set::kLanes) return Store(to, value);
    if constexpr (requires { Set::StoreFirst; }) return Set::StoreFirst(to, value, count);
    for (int64_t lane = 0; lane < count; ++lane) to[lane] = value[lane];
  }
};

}  // namespace lockstep::runtime::dense

#endif  // RUNTIME_BACKENDS_CPU_DENSE_VECTORS_H_
