#include "runtime/checkpoint/store.h"

#include <fcntl.h>

#include <algorithm>
#include <cstdio>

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

// The first of `stem`, `stem`-2, `stem`-3 and so on that is free.
fs::path FreeName(const std::string& stem) {
  fs::path path = stem;
  std::error_code ignored;
  for (int copy = 2; fs::exists(fs::symlink_status(path, ignored)); ++copy)
    path = absl::StrCat(stem, "-", copy);
  return path;
}

bool IsRemovable(const fs::path& path) {
  std::error_code ignored;
  return !fs::is_symlink(path, ignored) && KindOfFolder(path) == FolderKind::kOnlyParts;
}

}  // namespace

absl::Status PublishDraft(const fs::path& draft, const fs::path& path) {
  std::error_code ignored;
  if (!fs::exists(fs::symlink_status(path, ignored))) return RenameDurably(draft, path);
  if (!IsRemovable(path))
    return absl::AlreadyExistsError(path.string() + " holds something else, which would be lost");
  fs::permissions(draft, fs::status(path, ignored).permissions(), ignored);
  fs::path earlier = draft;
  if (renameat2(AT_FDCWD, draft.c_str(), AT_FDCWD, path.c_str(), RENAME_EXCHANGE) == 0) {
    SyncFolder(path.parent_path());
  } else {
    // Where names cannot be exchanged, a crash in between leaves the earlier one in sight.
    earlier = FreeName(path.string() + ".earlier");
    LOCKSTEP_RETURN_IF_ERROR(RenameDurably(path, earlier));
    if (absl::Status status = RenameDurably(draft, path); !status.ok()) {
      fs::rename(earlier, path, ignored);
      return status;
    }
  }
  fs::remove_all(earlier, ignored);
  return absl::OkStatus();
}

fs::path CheckpointStore::PathOf(int64_t step) const {
  return folder_ / absl::StrFormat("%s%08d", kPrefix, step);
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
      if (KindOfFolder(path) == FolderKind::kOther) {
        return absl::AlreadyExistsError(absl::StrCat(
            path.string(), " is not a checkpoint of Lockstep's; move it, or choose another --out"));
      }
      steps.push_back(step);
    }
  }
  std::ranges::sort(steps, std::greater());
  return steps;
}

void CheckpointStore::RemoveOld() const {
  // What cannot be removed only takes room, and is tried again the next time.
  const std::vector<int64_t> steps = Steps().value_or(std::vector<int64_t>());
  for (size_t i = kKept; i < steps.size(); ++i) {
    const fs::path old = folder_ / TemporaryName(absl::StrCat("old-", steps[i]));
    std::error_code ignored;
    if (IsRemovable(PathOf(steps[i])) && RenameDurably(PathOf(steps[i]), old).ok())
      fs::remove_all(old, ignored);
  }
}

absl::StatusOr<fs::path> CheckpointStore::SetAside(int64_t step) const {
  fs::path path = FreeName(PathOf(step).string() + ".damaged");
  LOCKSTEP_RETURN_IF_ERROR(RenameDurably(PathOf(step), path));
  return path;
}

}  // namespace lockstep::runtime
