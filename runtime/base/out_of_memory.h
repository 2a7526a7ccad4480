// Ending with an error when memory runs out inside a library. LLVM, MLIR and oneDNN do not report
// that: they abort, or follow the null pointer.

#ifndef RUNTIME_BASE_OUT_OF_MEMORY_H_
#define RUNTIME_BASE_OUT_OF_MEMORY_H_

#include <cstdint>
#include <optional>

namespace lockstep::runtime {

// The lower of `ulimit -v` and `ulimit -d`, in bytes, if either is set.
std::optional<int64_t> ProcessMemoryLimit();

// Prints the error and exits with 1. It allocates nothing.
[[noreturn]] void ExitOutOfMemory();

// From now on, a crash under such a limit, or after a failed allocation, ends with an error too.
// It needs nothing that a library's constructor sets up.
void ReportCrashesForWantOfMemory();

}  // namespace lockstep::runtime

#endif  // RUNTIME_BASE_OUT_OF_MEMORY_H_
