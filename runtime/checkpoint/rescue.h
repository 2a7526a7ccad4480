// Where trained weights go when they cannot be written where they belong.

#ifndef RUNTIME_CHECKPOINT_RESCUE_H_
#define RUNTIME_CHECKPOINT_RESCUE_H_

#include <filesystem>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

namespace lockstep::runtime {

// Folders to try in turn, which need not exist: `lockstep-rescued-<run>` in the working folder, the
// temporary one, the home folder, /var/tmp and /dev/shm.
std::vector<std::filesystem::path> RescueFolders(std::string_view run);

// Makes one of them unless it is there, for this user alone.
absl::Status MakeRescueFolder(const std::filesystem::path& folder);

}  // namespace lockstep::runtime

#endif  // RUNTIME_CHECKPOINT_RESCUE_H_
