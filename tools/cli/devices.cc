#include "tools/cli/devices.h"

#include "absl/strings/str_cat.h"
#include "runtime/backends/cuda/backend.h"
#include "runtime/base/text.h"
#include "runtime/report/table.h"
#include "runtime/session/device_assignment.h"

namespace lockstep::cli {

std::string DescribeMachine() {
  runtime::Table devices({"name", "kind", ">memory", "notes"});
  if (const auto cpu = runtime::DeviceAssignment::Parse("cpu:0", "");
      cpu.ok() && cpu->OpenDevice(0).ok()) {
    devices.Add({"cpu:N", runtime::CountOf(cpu->ThreadsARank(), "core"), "",
                 "any number of them share the cores"});
  }
  const absl::StatusOr<std::vector<runtime::GpuFacts>> gpus = runtime::ListGpus();
  for (size_t index = 0; gpus.ok() && index < gpus->size(); ++index) {
    const runtime::GpuFacts& gpu = (*gpus)[index];
    devices.Add({absl::StrCat("cuda:", index), gpu.name, runtime::FormatBytes(gpu.memory_bytes),
                 absl::StrCat("sm_", gpu.architecture)});
  }
  runtime::Table libraries({"name", "version"});
  for (const runtime::LibraryFacts& library : runtime::ListCudaLibraries()) {
    libraries.Add(
        {library.name, library.version.value_or(std::string(library.version.status().message()))});
  }
  return absl::StrCat(
      "Devices\n", devices.Format(),
      gpus.ok() ? ""
                : "  No GPU can be used: " + runtime::Printable(gpus.status().message()) + "\n",
      "\nNVIDIA's libraries\n", libraries.Format());
}

}  // namespace lockstep::cli
