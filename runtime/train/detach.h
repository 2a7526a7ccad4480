// Work that goes on if this process is killed. mpirun sends SIGKILL a fraction of a second after
// SIGTERM, which is too soon to write a large model. A forked child in a process group of its own
// has the same memory, and is not on mpirun's list.

#ifndef RUNTIME_TRAIN_DETACH_H_
#define RUNTIME_TRAIN_DETACH_H_

#include <optional>
#include <string>

#include "absl/functional/function_ref.h"

namespace lockstep::runtime {

// Waits until the parent has done its part. False if it died first.
using AwaitParent = absl::FunctionRef<bool()>;

// Runs `work` in such a child, which has no other thread, no GPU and no MPI, while this process
// does `own_part`. Returns the result of `work`, or nothing if the child did not get that far.
std::optional<std::string> RunDetached(absl::FunctionRef<std::string(AwaitParent)> work,
                                       absl::FunctionRef<void()> own_part);

}  // namespace lockstep::runtime

#endif  // RUNTIME_TRAIN_DETACH_H_
