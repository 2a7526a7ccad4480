// A plan's CPU kernels, loaded into this process without touching the disk.

#ifndef RUNTIME_BACKENDS_CPU_KERNEL_LIBRARY_H_
#define RUNTIME_BACKENDS_CPU_KERNEL_LIBRARY_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/io/files.h"
#include "runtime/plan/plan_generated.h"

namespace lockstep::runtime {

class KernelLibrary {
 public:
  using Function = void (*)(void* const* buffers, const int64_t* sizes, int64_t* faults,
                            int64_t begin, int64_t end);

  // Refuses a program for another back end, or for features that this processor lacks.
  static absl::StatusOr<std::unique_ptr<KernelLibrary>> Load(const plan::Program& program);

  KernelLibrary(const KernelLibrary&) = delete;
  KernelLibrary& operator=(const KernelLibrary&) = delete;
  ~KernelLibrary();

  [[nodiscard]] Function function(uint32_t kernel) const { return functions_[kernel]; }

 private:
  KernelLibrary() = default;

  // The loader knows a library by its path, which holds this descriptor's number. Were it closed
  // early, the next plan would get the same path, and so this plan's code.
  Descriptor file_;
  void* handle_ = nullptr;
  std::vector<Function> functions_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_BACKENDS_CPU_KERNEL_LIBRARY_H_
