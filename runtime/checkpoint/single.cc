#include "runtime/checkpoint/single.h"
#include <fcntl.h>
#include <cstdio>
#include <random>
#include "runtime/base/status.h"
#include "runtime/checkpoint/states.h"
#include "runtime/job/facts.h"

namespace lockstep::runtime {
namespace {

namespace fs = std::filesystem;

absl::Status CheckReplaceable(const fs::path& path) {
  std::error_code ignored;
  if (!fs::exists(path, ignored)) return absl::OkStatus();
  const absl::StatusOr<std::vector<fs::path>> files = ListFolder(path);
  bool only_parts = files.ok();
  for (int part = 0; only_parts && part < std::ssize(*files); ++part)
    only_parts = (*files)[part].filename() == PartName(part);
  return only_parts ? absl::OkStatus() : Invalid("something else is there, which would be lost");
}

// Afterwards the earlier checkpoint, if there was one, has the draft's name.
absl::Status Publish(const fs::path& draft, const fs::path& path, int parts) {
  std::error_code ignored;
  for (int part = 0; part < parts; ++part) {
    if (!fs::exists(draft / PartName(part), ignored))
      return Invalid("it must be on a file system that all the processes share");
  }
  if (!fs::exists(path, ignored)) return RenameDurably(draft, path);
  if (renameat2(AT_FDCWD, draft.c_str(), AT_FDCWD, path.c_str(), RENAME_EXCHANGE) == 0) {
    SyncFolder(path.parent_path());
    return absl::OkStatus();
  }
  // Where names cannot be exchanged, a crash in between leaves the earlier one in sight.
  const fs::path earlier = path.string() + ".earlier";
  LOCKSTEP_RETURN_IF_ERROR(RenameDurably(path, earlier));
  if (absl::Status status = RenameDurably(draft, path); !status.ok()) {
    fs::rename(earlier, path, ignored);
    return status;
  }
  return RenameDurably(earlier, draft);
}

}  // namespace

absl::Status SaveCheckpoint(Session& session, PlanId id, Job& job, const fs::path& path) {
  LOCKSTEP_RETURN_IF_ERROR(session.CheckStatesIntact());
  const bool first = job.process() == 0;
  fs::path target = fs::weakly_canonical(fs::absolute(path));
  if (!target.has_filename()) target = target.parent_path();
  std::random_device random;
  LOCKSTEP_ASSIGN_OR_RETURN(const auto runs,
                            job.Share(absl::StrCat(absl::Hex(random()), absl::Hex(random()))));
  const fs::path draft = target.parent_path() / TemporaryName(runs[0]);

  const auto write = [&]() -> absl::Status {
    if (!first && !NeedsAllProcesses(session.program(id))) return absl::OkStatus();
    LOCKSTEP_RETURN_IF_ERROR(CheckReplaceable(target));
    std::error_code error;
    fs::create_directories(draft, error);
    if (error) return Invalid(error.message());
    LOCKSTEP_ASSIGN_OR_RETURN(const int64_t step, session.CountSteps(id));
    // The caller keeps its own place in the data.
    return WriteOwnParts(session, draft, {runs[0], step, {.sources = {{}}}}, id);
  };
  absl::Status status = Agree(job, CatchExceptions(write));
  if (status.ok())
    status = Agree(job, first ? Publish(draft, target, CountParts(session, id)) : absl::OkStatus());
  if (std::error_code ignored; first) fs::remove_all(draft, ignored);
  return WithContext("cannot save " + path.string(), status);
}

}  // namespace lockstep::runtime
