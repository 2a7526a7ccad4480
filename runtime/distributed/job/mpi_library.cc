#include "runtime/distributed/job/mpi_library.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <vector>

#include "absl/strings/str_cat.h"
#include "runtime/distributed/job/launcher.h"

namespace lockstep::runtime {
namespace {

std::vector<std::string> Candidates(std::optional<MpiFamily> family) {
  if (const char* chosen = std::getenv("LOCKSTEP_MPI_LIBRARY")) return {chosen};
  std::vector<std::string> names;
  if (family != MpiFamily::kMpich) names.emplace_back("libmpi.so.40");
  // Debian gives MPICH's library the second name.
  if (family != MpiFamily::kOpenMpi) names.insert(names.end(), {"libmpi.so.12", "libmpich.so.12"});

  // A conda environment, for one, puts its launcher on the PATH but no library on the library path.
  std::error_code error;
  const std::filesystem::path parent =
      std::filesystem::read_symlink(absl::StrCat("/proc/", getppid(), "/exe"), error);
  if (error) return names;
  std::vector<std::string> all = names;
  for (const std::string& name : names) {
    all.push_back(parent.parent_path().parent_path() / "lib" / name);
  }
  return all;
}

}  // namespace

void* MpiLibrary::Find(const char* symbol) const { return dlsym(handle, symbol); }

absl::StatusOr<MpiLibrary> LoadMpiLibrary() {
  const std::optional<MpiFamily> family = FamilyOfLauncher();
  std::string first_error;
  for (const std::string& name : Candidates(family)) {
    // Its plug-ins look for its symbols among the global ones.
    if (void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_GLOBAL))
      return MpiLibrary{name, handle};
    if (first_error.empty()) first_error = dlerror();
  }
  const char* wanted = !family ? "MPI" : family == MpiFamily::kMpich ? "MPICH" : "Open MPI";
  return absl::FailedPreconditionError(absl::StrCat(
      "a launcher started several processes, but ", wanted, " cannot be loaded to join them: ",
      first_error, "\nnote: set LOCKSTEP_MPI_LIBRARY to the libmpi.so of the launcher's MPI"));
}

}  // namespace lockstep::runtime
