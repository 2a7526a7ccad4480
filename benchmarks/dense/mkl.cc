// MKL's products, through its CBLAS interface with 32-bit sizes, on libgomp's threads.

#include <cstdlib>
#include <utility>

#include "benchmarks/dense/library.h"
#include "benchmarks/dense/shared_object.h"

namespace lockstep::benchmarks {
namespace {

// The values of CBLAS's enumerations.
constexpr int kRowMajor = 101, kNoTrans = 111, kTrans = 112, kPacked = 151, kBMatrix = 162;

using Gemm = void(int layout, int a_form, int b_form, int m, int n, int k, float alpha,
                  const float* a, int lda, const float* b, int ldb, float beta, float* c, int ldc);
using PackedBytes = size_t(int which, int m, int n, int k);
using Pack = void(int layout, int which, int form, int m, int n, int k, float alpha,
                  const float* from, int ld, float* to);
using Compute = void(int layout, int a_form, int b_form, int m, int n, int k, const float* a,
                     int lda, const float* b, int ldb, float beta, float* c, int ldc);

int FormOf(const Strides& strides) { return strides.transposed() ? kTrans : kNoTrans; }

// Opens the layers one by one. libmkl_rt would load the libgomp.so.1 beside it, which in
// conda-forge's environment is LLVM's runtime under that name.
SharedObject OpenLayers(const std::string& folder) {
  const SharedObject core(folder + "/lib/libmkl_core.so.3");
  const SharedObject threading(folder + "/lib/libmkl_gnu_thread.so.3");
  return SharedObject(folder + "/lib/libmkl_intel_lp64.so.3");
}

// In a parallel region MKL keeps to one thread by itself.
class Mkl final : public Library {
 public:
  Mkl(const std::string& folder, int threads) : object_(OpenLayers(folder)) {
    object_.Find<void(int)>("MKL_Set_Num_Threads")(threads);
    // The first product loads the rest.
    const float one = 1;
    float result = 0;
    gemm_(kRowMajor, kNoTrans, kNoTrans, 1, 1, 1, 1, &one, 1, &one, 1, 0, &result, 1);
    if (dlopen("libomp.so", RTLD_NOW | RTLD_NOLOAD) != nullptr)
      throw std::runtime_error("LLVM's OpenMP runtime is loaded, and would compete with libgomp");
  }

  [[nodiscard]] Column column() const override { return kMkl; }

  [[nodiscard]] std::string version() const override {
    std::array<char, 256> text{};
    object_.Find<void(char*, int)>("MKL_Get_Version_String")(text.data(), text.size() - 1);
    const std::string all = text.data();
    const size_t start = all.find_first_of("0123456789");
    return "MKL " + all.substr(start, all.find_first_not_of("0123456789.", start) - start);
  }

  std::optional<Method> Prepare(const Product& p, Way way, int, Arena& arena) const override {
    const float beta = p.accumulate ? 1 : 0;
    if (way == Way::kPlain) {
      return Method{"cblas_sgemm", [this, p, beta](float* a, float* b, float* c) {
                      gemm_(kRowMajor, FormOf(p.a), FormOf(p.b), p.m, p.n, p.k, 1, a, p.a.leading(),
                            b, p.b.leading(), beta, c, p.c_row);
                    }};
    }
    if (way != Way::kPackedOnce) return std::nullopt;
    float* packed = arena.Bytes(packed_bytes_(kBMatrix, p.m, p.n, p.k));
    return Method{"cblas_sgemm_compute",
                  [this, p, beta, packed, ready = false](float* a, float* b, float* c) mutable {
                    if (!std::exchange(ready, true))
                      pack_(kRowMajor, kBMatrix, FormOf(p.b), p.m, p.n, p.k, 1, b, p.b.leading(),
                            packed);
                    compute_(kRowMajor, FormOf(p.a), kPacked, p.m, p.n, p.k, a, p.a.leading(),
                             packed, p.b.leading(), beta, c, p.c_row);
                  }};
  }

 private:
  const SharedObject object_;
  Gemm* const gemm_ = object_.Find<Gemm>("cblas_sgemm");
  PackedBytes* const packed_bytes_ = object_.Find<PackedBytes>("cblas_sgemm_pack_get_size");
  Pack* const pack_ = object_.Find<Pack>("cblas_sgemm_pack");
  Compute* const compute_ = object_.Find<Compute>("cblas_sgemm_compute");
};

}  // namespace

std::unique_ptr<Library> OpenMkl(const std::string& folder, bool avx2, int threads) {
  if (avx2) setenv("MKL_ENABLE_INSTRUCTIONS", "AVX2", 1);
  return std::make_unique<Mkl>(folder, threads);
}

}  // namespace lockstep::benchmarks
