#include "runtime/backends/cpu/widen.h"

#include <utility>

#include "runtime/backends/cpu/parallel.h"
#include "runtime/base/status.h"
#include "runtime/plan/dtype.h"
#include "runtime/plan/elements.h"

namespace lockstep::runtime {
namespace {

// With fewer elements than this, starting the other threads costs more than it saves.
constexpr int64_t kParallelElements = 32'768;

int64_t WideBytes(int64_t elements) {
  const int64_t bytes = elements * int64_t{sizeof(float)};
  return (bytes + kBlockAlignment - 1) / kBlockAlignment * kBlockAlignment;
}

template <typename From, typename To>
[[gnu::always_inline]] inline void ConvertRun(const From* from, To* to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = static_cast<To>(from[i]);
}

// Without F16C, each float16 takes a call.
template <typename From, typename To>
[[gnu::target("avx2,f16c")]] void ConvertRunInVectors(const From* from, To* to, int64_t count) {
  ConvertRun(from, to, count);
}

// The workspace is the widened tensors, and then the float32 call's own.
template <typename Half>
class Widened final : public LibraryCall {
 public:
  Widened(std::shared_ptr<LibraryCall> call, Dims elements, int threads)
      : call_(std::move(call)), elements_(std::move(elements)), threads_(threads) {}

  [[nodiscard]] int64_t workspace_bytes() const override {
    int64_t bytes = call_->workspace_bytes();
    for (const int64_t count : elements_) bytes += WideBytes(count);
    return bytes;
  }

  [[nodiscard]] std::string_view algorithm() const override { return call_->algorithm(); }

  absl::Status Run(std::span<std::byte* const> tensors, std::byte* workspace) override {
    absl::InlinedVector<std::byte*, 4> wide;
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (i + 1 < tensors.size()) Convert<Half, float>(tensors[i], workspace, elements_[i]);
      wide.push_back(workspace);
      workspace += WideBytes(elements_[i]);
    }
    LOCKSTEP_RETURN_IF_ERROR(call_->Run(wide, workspace));
    Convert<float, Half>(wide.back(), tensors.back(), elements_.back());
    return absl::OkStatus();
  }

 private:
  template <typename From, typename To>
  void Convert(const std::byte* from, std::byte* to, int64_t count) const {
    const auto* source = reinterpret_cast<const From*>(from);
    auto* target = reinterpret_cast<To*>(to);
    const bool vectors = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c");
    const auto convert = vectors ? ConvertRunInVectors<From, To> : ConvertRun<From, To>;
    ParallelFor(count < kParallelElements ? 1 : threads_, count,
                [&](int, int64_t begin, int64_t end) {
                  convert(source + begin, target + begin, end - begin);
                });
  }

  const std::shared_ptr<LibraryCall> call_;
  const Dims elements_;
  const int threads_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<LibraryCall>> Widen(std::shared_ptr<LibraryCall> call,
                                                   plan::DType dtype, const Dims& elements,
                                                   int threads) {
  if (dtype == plan::DType::F16) {
    return std::make_shared<Widened<_Float16>>(std::move(call), elements, threads);
  }
  if (dtype == plan::DType::BF16) {
    return std::make_shared<Widened<BFloat16>>(std::move(call), elements, threads);
  }
  return absl::UnimplementedError(
      absl::StrCat("matrix products and convolutions cannot be ", DTypeName(dtype)));
}

}  // namespace lockstep::runtime
