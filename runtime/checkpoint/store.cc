#include "runtime/checkpoint/store.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/format.h"
#include "runtime/io/files.h"

namespace lockstep::runtime {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "step-";

}  // namespace

fs::path CheckpointStore::PathOf(int64_t step) const {
  return folder_ / absl::StrFormat("%s%08d", kPrefix, step);
}

fs::path CheckpointStore::DraftPath(std::string_view name) const {
  return folder_ / TemporaryName(name);
}

absl::StatusOr<std::vector<int64_t>> CheckpointStore::Steps() const {
  const absl::StatusOr<std::vector<fs::path>> paths = ListFolder(folder_);
  std::vector<int64_t> steps;
  if (absl::IsNotFound(paths.status())) return steps;
  LOCKSTEP_RETURN_IF_ERROR(paths.status());
  for (const fs::path& path : *paths) {
    int64_t step = 0;
    if (absl::SimpleAtoi(absl::StripPrefix(path.filename().string(), kPrefix), &step) &&
        path == PathOf(step)) {
      steps.push_back(step);
    }
  }
  std::ranges::sort(steps, std::greater());
  return steps;
}

absl::StatusOr<fs::path> CheckpointStore::Draft(std::string_view name) const {
  fs::path path = DraftPath(name);
  std::error_code error;
  fs::create_directories(path, error);
  if (error) return Invalid("cannot write in ", folder_.string(), ": ", error.message());
  return path;
}

absl::Status CheckpointStore::Publish(std::string_view draft, int64_t step, int parts) const {
  for (int part = 0; part < parts; ++part) {
    std::error_code ignored;
    if (fs::exists(DraftPath(draft) / PartName(part), ignored)) continue;
    return absl::DataLossError(
        absl::StrCat("the part of device ", part, " did not reach ", folder_.string()));
  }
  SyncFolder(folder_ / "..");
  LOCKSTEP_RETURN_IF_ERROR(RenameDurably(DraftPath(draft), PathOf(step)));

  // What cannot be removed only takes room, and is tried again the next time.
  const std::vector<int64_t> steps = Steps().value_or(std::vector<int64_t>());
  for (size_t i = kKept; i < steps.size(); ++i) {
    const fs::path old = DraftPath(absl::StrCat("old-", steps[i]));
    std::error_code ignored;
    if (RenameDurably(PathOf(steps[i]), old).ok()) fs::remove_all(old, ignored);
  }
  return absl::OkStatus();
}

void CheckpointStore::RemoveDrafts() const {
  RemoveTemporaries(folder_);
  std::error_code ignored;
  if (fs::is_directory(fs::symlink_status(folder_, ignored))) {
    fs::remove(folder_, ignored);  // only if it is empty
  }
}

absl::StatusOr<fs::path> CheckpointStore::SetAside(int64_t step) const {
  const std::string stem = PathOf(step).string() + ".damaged";
  fs::path path = stem;
  std::error_code ignored;
  for (int copy = 2; fs::exists(path, ignored); ++copy) path = absl::StrCat(stem, "-", copy);
  LOCKSTEP_RETURN_IF_ERROR(RenameDurably(PathOf(step), path));
  return path;
}

}  // namespace lockstep::runtime
