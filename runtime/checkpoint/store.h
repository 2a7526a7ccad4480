// A run's checkpoints: the folders step-N in one folder.
//
// Parts are written into a hidden draft. One process renames that when all are on the disk, and
// only then removes older checkpoints, each by first making it a draft again. So whenever a process
// dies, every step-N is complete, and one that does not read was damaged afterwards.
//
// Only a folder that holds nothing but parts is ever removed or replaced.

#ifndef RUNTIME_CHECKPOINT_STORE_H_
#define RUNTIME_CHECKPOINT_STORE_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace lockstep::runtime {

// Gives a draft its name, and removes the checkpoint that had it. At no moment are both missing.
absl::Status PublishDraft(const std::filesystem::path& draft, const std::filesystem::path& path);

class CheckpointStore {
 public:
  // The newest, and one to fall back on.
  static constexpr int kKept = 2;

  explicit CheckpointStore(std::filesystem::path folder) : folder_(std::move(folder)) {}

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] std::filesystem::path PathOf(int64_t step) const;

  // The checkpoints' steps, newest first. Anything else under such a name is an error.
  [[nodiscard]] absl::StatusOr<std::vector<int64_t>> Steps() const;

  // Removes all but the newest kKept.
  void RemoveOld() const;

  // Gives a checkpoint a name under which it no longer counts, and is never removed.
  [[nodiscard]] absl::StatusOr<std::filesystem::path> SetAside(int64_t step) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_CHECKPOINT_STORE_H_
