// A library's matrix products, from which the comparisons of products and of attention are built.

#ifndef BENCHMARKS_DENSE_LIBRARY_H_
#define BENCHMARKS_DENSE_LIBRARY_H_

#include <memory>

#include "benchmarks/dense/comparison.h"

namespace lockstep::benchmarks {

// One of the two is 1.
struct Strides {
  [[nodiscard]] bool transposed() const { return column != 1; }
  [[nodiscard]] int64_t leading() const { return transposed() ? column : row; }
  [[nodiscard]] int64_t At(int64_t i, int64_t j) const { return i * row + j * column; }

  int64_t row, column;
};

// C is A times B: [m, k] times [k, n].
struct Product {
  int64_t m, n, k;
  Strides a, b;
  int64_t c_row;
  bool accumulate = false;
};

enum class Way : uint8_t {
  kPlain,       // on the operands as they lie
  kRepacked,    // each call first copies B to the layout that the library prefers
  kPackedOnce,  // only the first call does, and later ones use its copy
  kOlder,       // by another entry point, which has other kernels
};

// One thread at a time may call it.
using Multiply = std::function<void(float* a, float* b, float* c)>;

struct Method {
  std::string name;
  Multiply multiply;
};

class Library {
 public:
  virtual ~Library() = default;

  [[nodiscard]] virtual Column column() const = 0;
  [[nodiscard]] virtual std::string version() const = 0;
  // Nothing if the library has no such way. A method for one thread may run in a parallel region.
  virtual std::optional<Method> Prepare(const Product& product, Way way, int threads,
                                        Arena& arena) const = 0;
};

// With `avx2`, a library uses no later instructions. `folder` is that of `tools/environment blas`.
std::unique_ptr<Library> OpenOneDnn(bool avx2);
std::unique_ptr<Library> OpenMkl(const std::string& folder, bool avx2, int threads);
std::unique_ptr<Library> OpenXsmm(const std::string& folder, bool avx2);

}  // namespace lockstep::benchmarks

#endif  // BENCHMARKS_DENSE_LIBRARY_H_
