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

// These count only where there is no launcher for MPI, since scripts copy such variables from one.
constexpr std::array<ForeignLauncher, 6> kOthers = {{
    {"a launcher for torch.distributed", "RANK", "WORLD_SIZE"},
    {"a launcher for torch.distributed", "LOCAL_RANK", "WORLD_SIZE"},
    {"Horovod's launcher", "HOROVOD_RANK", "HOROVOD_SIZE"},
    {"MVAPICH's launcher", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"},
    {"Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"},
    {"srun without --mpi=pmix or --mpi=pmi2", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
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
      " processes, which MPI cannot join, so each would train alone\n"
      "note: start them with `mpirun -n ",
      processes, "` of Open MPI or MPICH, or give one process all the devices\n",
      "note: a script that calls lockstep.compile needs no MPI under torchrun, or wherever RANK, "
      "WORLD_SIZE, MASTER_ADDR and MASTER_PORT are set\n",
      "note: if they are meant to be separate runs, unset ", launcher.count, " in each"));
}

}  // namespace

bool UnderMpiLauncher() { return FamilyOfLauncher() || IsSet("PMIX_RANK"); }

std::optional<MpiFamily> FamilyOfLauncher() {
  if (IsSet("OMPI_COMM_WORLD_SIZE")) return MpiFamily::kOpenMpi;
  if (IsSet("PMI_RANK") && IsSet("PMI_SIZE")) return MpiFamily::kMpich;
  return std::nullopt;
}

bool UnderTorchLauncher() {
  if (NumberIn("WORLD_SIZE").value_or(1) <= 1) return false;
  if (!IsSet("RANK") || !IsSet("MASTER_ADDR") || !IsSet("MASTER_PORT")) return false;
  // A script under mpirun may set these for groups of its own, and MPI is the faster. But srun
  // offers MPI's variables whether or not the machine has an MPI. Only MPICH's mpiexec and its
  // relatives set MPI_LOCALRANKID.
  const bool mpirun = IsSet("OMPI_COMM_WORLD_SIZE") || IsSet("MPI_LOCALRANKID");
  return IsSet(kTorchrun.mark) || !mpirun || !FindLaunch();
}

std::optional<int> TorchLocalRank() {
  const std::optional<int> rank = NumberIn("LOCAL_RANK");
  return UnderTorchLauncher() && rank >= 0 ? rank : std::nullopt;
}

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
