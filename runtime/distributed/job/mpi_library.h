// Finding and opening an MPI library at run time, so that a machine which runs one process at a
// time needs none.

#ifndef RUNTIME_DISTRIBUTED_JOB_MPI_LIBRARY_H_
#define RUNTIME_DISTRIBUTED_JOB_MPI_LIBRARY_H_

#include <string>

#include "absl/status/statusor.h"

namespace lockstep::runtime {

// It is never closed: MPI leaves threads and exit handlers behind.
struct MpiLibrary {
  std::string name;
  void* handle;

  // Null if it has no such symbol.
  [[nodiscard]] void* Find(const char* symbol) const;
};

// The library that LOCKSTEP_MPI_LIBRARY names, or else one that suits the launcher: on the library
// path, or in the installation of the program that started this process.
absl::StatusOr<MpiLibrary> LoadMpiLibrary();

}  // namespace lockstep::runtime

#endif  // RUNTIME_DISTRIBUTED_JOB_MPI_LIBRARY_H_
