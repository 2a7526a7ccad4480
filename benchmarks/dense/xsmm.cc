// libxsmm's products. It generates kernels for small blocks and leaves the loops over them to its
// caller, so this file has those, and packs with Lockstep's routines. Its matrices are
// column-major, so it computes C's transpose, and its first operand is B.

#include <cstdlib>

#include "benchmarks/dense/library.h"
#include "benchmarks/dense/shared_object.h"
#include "runtime/backends/cpu/dense/routines.h"

namespace lockstep::benchmarks {
namespace {

using runtime::dense::Routines;

using Kernel = void (*)(const float* first, const float* second, float* result, ...);
using Dispatch = Kernel(int m, int n, int k, const int* lda, const int* ldb, const int* ldc,
                        const float* alpha, const float* beta, const int* flags,
                        const int* prefetch);
constexpr int kSecondTransposed = 2, kNoPrefetch = 0;

// A kernel multiplies [kRows, kDepth] by a panel of [kDepth, kPanel]. The panels of kWidth columns
// stay in the second-level cache while all the rows pass.
constexpr int kRows = 48, kPanel = 64, kDepth = 256, kWidth = 512;

class BlockedProduct {
 public:
  BlockedProduct(Dispatch* dispatch, const Routines& routines, const Product& p, Way way,
                 Arena& arena)
      : routines_(routines), p_(p), way_(way) {
    if (way == Way::kRepacked) panels_ = arena.Floats(kDepth * kWidth).data();
    if (way == Way::kPackedOnce) panels_ = arena.Floats(runtime::RoundUp(p.n, kPanel) * p.k).data();
    if (way != Way::kPlain && p.a.transposed()) rows_ = arena.Floats(kDepth * kRows).data();
    for (size_t edges = 0; edges < kernels_.size(); ++edges) Generate(dispatch, edges);
  }

  void operator()(float* a, float* b, float* c) {
    for (int64_t left = 0; left < p_.n; left += kWidth) {
      for (int64_t step = 0; step < p_.k; step += kDepth) MultiplyBlock(a, b, c, left, step);
    }
    packed_ = way_ == Way::kPackedOnce;
  }

 private:
  struct Kernels {
    Kernel first, later;  // along k
  };

  // Bits 0, 1 and 2 of `edges` are set for the last block along m, n and k.
  void Generate(Dispatch* dispatch, size_t edges) {
    const auto extent = [&](size_t bit, int64_t total, int64_t block) {
      return static_cast<int>((edges & bit) != 0 ? (total - 1) % block + 1
                                                 : std::min(total, block));
    };
    const int m = extent(1, p_.m, kRows), n = extent(2, p_.n, kPanel), k = extent(4, p_.k, kDepth);
    const int lda = rows_ != nullptr ? kRows : static_cast<int>(p_.a.leading());
    const int ldb = panels_ != nullptr ? kPanel : static_cast<int>(p_.b.leading());
    const int ldc = static_cast<int>(p_.c_row);
    const int flags = p_.a.transposed() ? kSecondTransposed : 0;
    const auto kernel = [&](bool accumulate) {
      const float alpha = 1, beta = accumulate ? 1 : 0;
      const Kernel made = dispatch(n, m, k, &ldb, &lda, &ldc, &alpha, &beta, &flags, &kNoPrefetch);
      if (made == nullptr) throw std::runtime_error("libxsmm generated no kernel for a block");
      return made;
    };
    kernels_[edges] = {kernel(p_.accumulate), kernel(true)};
  }

  void PackPanel(const float* from, int64_t depth, int64_t width, float* to) const {
    if (p_.b.transposed()) return routines_.transpose(from, p_.b.column, width, depth, to, kPanel);
    routines_.copy_pieces(from, p_.b.row, depth, width, to, kPanel);
  }

  [[nodiscard]] const Kernels& KernelsAt(int64_t i, int64_t j, int64_t step) const {
    return kernels_[(i + kRows >= p_.m ? 1 : 0) | (j + kPanel >= p_.n ? 2 : 0) |
                    (step + kDepth >= p_.k ? 4 : 0)];
  }

  void MultiplyBlock(float* a, float* b, float* c, int64_t left, int64_t step) const {
    const int64_t right = std::min(p_.n, left + kWidth);
    const int64_t depth = std::min<int64_t>(kDepth, p_.k - step);
    const auto panel = [&](int64_t j) {
      if (way_ == Way::kPlain) return b + p_.b.At(step, j);
      return panels_ + (way_ == Way::kRepacked ? (j - left) * kDepth : j * p_.k + step * kPanel);
    };
    if (panels_ != nullptr && !packed_) {
      for (int64_t j = left; j < right; j += kPanel)
        PackPanel(b + p_.b.At(step, j), depth, std::min<int64_t>(kPanel, right - j), panel(j));
    }
    for (int64_t i = 0; i < p_.m; i += kRows) {
      float* rows = a + p_.a.At(i, step);
      if (rows_ != nullptr) {
        routines_.copy_pieces(rows, p_.a.column, depth, std::min<int64_t>(kRows, p_.m - i), rows_,
                              kRows);
        rows = rows_;
      }
      for (int64_t j = left; j < right; j += kPanel) {
        const Kernels& kernels = KernelsAt(i, j, step);
        (step == 0 ? kernels.first : kernels.later)(panel(j), rows, c + i * p_.c_row + j);
      }
    }
  }

  const Routines& routines_;
  Product p_;
  Way way_;
  float *panels_ = nullptr, *rows_ = nullptr;  // the copies of B and of a transposed A, if any
  bool packed_ = false;
  std::array<Kernels, 8> kernels_{};
};

class Xsmm final : public Library {
 public:
  Xsmm(const std::string& folder, const Routines& routines)
      : object_(folder + "/lib/libxsmm.so.1"), routines_(routines) {
    object_.Find<void()>("libxsmm_init")();
  }

  [[nodiscard]] Column column() const override { return kXsmm; }

  [[nodiscard]] std::string version() const override {
    return std::string("libxsmm 1 for ") + object_.Find<const char*()>("libxsmm_get_target_arch")();
  }

  std::optional<Method> Prepare(const Product& p, Way way, int threads,
                                Arena& arena) const override {
    if (threads > 1 || way == Way::kOlder || (way == Way::kPlain && p.b.transposed()))
      return std::nullopt;
    return Method{way == Way::kPlain ? "kernels in place" : "kernels on panels",
                  BlockedProduct(dispatch_, routines_, p, way, arena)};
  }

 private:
  const SharedObject object_;
  const Routines& routines_;
  Dispatch* const dispatch_ = object_.Find<Dispatch>("libxsmm_smmdispatch");
};

}  // namespace

std::unique_ptr<Library> OpenXsmm(const std::string& folder, bool avx2) {
  if (avx2) setenv("LIBXSMM_TARGET", "hsw", 1);
  return std::make_unique<Xsmm>(folder,
                                avx2 ? runtime::dense::kAvx2 : runtime::dense::HostRoutines());
}

}  // namespace lockstep::benchmarks
