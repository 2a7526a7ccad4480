#include "runtime/backends/cpu/kernel_library.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <fstream>
#include <set>
#include <string>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/plan/access.h"

namespace lockstep::runtime {
namespace {

std::set<std::string> ProcessorFeatures() {
  std::ifstream cpuinfo("/proc/cpuinfo");
  for (std::string line; std::getline(cpuinfo, line);) {
    if (line.starts_with("flags") || line.starts_with("Features")) {
      return absl::StrSplit(line.substr(line.find(':') + 1), ' ', absl::SkipEmpty());
    }
  }
  return {};
}

absl::Status CheckTarget(const plan::Target& target) {
  if (target.backend() != plan::Backend::Cpu) {
    return absl::FailedPreconditionError(
        "the plan was compiled for CUDA, not for a CPU; "
        "`lockstep compile old.plan --target cpu -o new.plan` rebuilds it");
  }
  const std::set<std::string> present = ProcessorFeatures();
  std::vector<std::string> missing = TextsOf(target.features());
  std::erase_if(missing, [&](const std::string& feature) { return present.contains(feature); });
  if (missing.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the plan was compiled for ", Quoted(TextOf(target.name())),
                   ", but this processor lacks ", absl::StrJoin(missing, ", "),
                   "; `lockstep compile old.plan -o new.plan` on this machine rebuilds it"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<KernelLibrary>> KernelLibrary::Load(const plan::Program& program) {
  LOCKSTEP_RETURN_IF_ERROR(CheckTarget(*program.target()));
  std::unique_ptr<KernelLibrary> library(new KernelLibrary);
  if (program.kernels()->empty()) return library;

  library->file_ = Descriptor(memfd_create("lockstep-kernels", MFD_CLOEXEC));
  if (!library->file_.is_open()) return FileError("load", "the plan's kernels");
  LOCKSTEP_RETURN_IF_ERROR(
      library->file_.Write(std::as_bytes(SpanOf(program.code())), "the plan's kernels"));
  const std::string path = absl::StrCat("/proc/self/fd/", library->file_.number());
  library->handle_ = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library->handle_ == nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat("cannot load the plan's kernels (", dlerror(),
                     "); `lockstep compile old.plan -o new.plan` on this machine rebuilds them"));
  }
  for (const plan::Kernel* kernel : *program.kernels()) {
    void* function = dlsym(library->handle_, kernel->name()->c_str());
    if (function == nullptr) {
      return Invalid("the plan's code has no kernel ", Quoted(TextOf(kernel->name())));
    }
    library->functions_.push_back(reinterpret_cast<Function>(function));
  }
  return library;
}

KernelLibrary::~KernelLibrary() {
  if (handle_ != nullptr) dlclose(handle_);
}

}  // namespace lockstep::runtime
