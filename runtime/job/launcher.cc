#include "runtime/job/launcher.h"

#include <array>
#include <cstdlib>
#include <utility>

#include "absl/strings/numbers.h"

namespace lockstep::runtime {
namespace {

// The variables that hold a process's number and the count of processes. mpirun comes before Slurm,
// which may have started it. A Slurm batch script has a number but no count, and is not a launch.
constexpr std::array<std::pair<const char*, const char*>, 3> kVariables = {{
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"PMI_RANK", "PMI_SIZE"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
}};

std::optional<int> NumberIn(const char* variable) {
  const char* text = std::getenv(variable);
  int number = 0;
  if (text == nullptr || !absl::SimpleAtoi(text, &number)) return std::nullopt;
  return number;
}

}  // namespace

std::optional<Launch> FindLaunch() {
  for (const auto& [number, count] : kVariables) {
    const std::optional<int> process = NumberIn(number);
    const std::optional<int> processes = NumberIn(count);
    if (!process || !processes) continue;
    if (*processes <= 1) return std::nullopt;
    return Launch{*process, processes};
  }
  if (const std::optional<int> process = NumberIn("PMIX_RANK")) return Launch{*process};
  return std::nullopt;
}

}  // namespace lockstep::runtime
