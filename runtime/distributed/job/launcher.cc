#include "runtime/distributed/job/launcher.h"

#include <array>
#include <cstdlib>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace lockstep::runtime {
namespace {

// The variables that hold a process's number and the count of processes. mpirun comes before Slurm,
// which may have started it. A Slurm batch script has a number but no count, and is not a launch.
constexpr std::array<std::pair<const char*, const char*>, 3> kVariables = {{
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"PMI_RANK", "PMI_SIZE"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
}};

struct ForeignLauncher {
  const char* name;
  const char* mark;   // a variable that it sets in each process
  const char* count;  // the one with the count of processes
};

// It starts its processes itself, whatever started it.
constexpr ForeignLauncher kTorchrun = {"torchrun", "TORCHELASTIC_RUN_ID", "WORLD_SIZE"};

// These count only where Open MPI's PMIx is missing, since scripts copy such variables from it.
constexpr std::array<ForeignLauncher, 7> kOthers = {{
    {"a launcher for torch.distributed", "RANK", "WORLD_SIZE"},
    {"a launcher for torch.distributed", "LOCAL_RANK", "WORLD_SIZE"},
    {"Horovod's launcher", "HOROVOD_RANK", "HOROVOD_SIZE"},
    {"MVAPICH's launcher", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"},
    {"Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"},
    {"srun without --mpi=pmix", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
    {"the mpiexec of MPICH or Intel MPI", "PMI_RANK", "PMI_SIZE"},
}};

bool IsSet(const char* variable) { return std::getenv(variable) != nullptr; }

std::optional<int> NumberIn(const char* variable) {
  const char* text = std::getenv(variable);
  int number = 0;
  if (text == nullptr || !absl::SimpleAtoi(text, &number)) return std::nullopt;
  return number;
}

absl::Status RefuseSeveral(const ForeignLauncher& launcher) {
  const int processes = NumberIn(launcher.count).value_or(1);
  if (!IsSet(launcher.mark) || processes <= 1) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      launcher.name, " started ", processes,
      " processes, which Lockstep cannot join, so each would train alone\n"
      "note: start them with Open MPI's `mpirun -n ",
      processes, "`, or give one process all the devices\n",
      "note: if they are meant to be separate runs, unset ", launcher.count, " in each"));
}

}  // namespace

bool UnderMpiLauncher() { return IsSet("OMPI_COMM_WORLD_SIZE") || IsSet("PMIX_RANK"); }

absl::Status CheckLauncher() {
  absl::Status status = RefuseSeveral(kTorchrun);
  if (UnderMpiLauncher()) return status;
  for (const ForeignLauncher& launcher : kOthers) status.Update(RefuseSeveral(launcher));
  return status;
}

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
