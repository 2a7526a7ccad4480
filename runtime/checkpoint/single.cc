#include "runtime/checkpoint/single.h"
#include <random>
#include "runtime/base/status.h"
#include "runtime/checkpoint/rescue.h"
#include "runtime/checkpoint/states.h"
#include "runtime/checkpoint/store.h"
#include "runtime/job/facts.h"

namespace lockstep::runtime {
namespace {

namespace fs = std::filesystem;

// A checkpoint takes the place of the whole folder.
absl::Status CheckReplaceable(const fs::path& path) {
  std::error_code ignored;
  if (!fs::exists(fs::symlink_status(path, ignored))) return absl::OkStatus();
  const bool other = KindOfFolder(path) != FolderKind::kOnlyParts;
  if (!other && !fs::equivalent(path, ".", ignored)) return absl::OkStatus();
  return absl::AlreadyExistsError(absl::StrCat(
      other ? "something else is there, which would be lost" : "it is the working folder",
      "; a checkpoint needs a folder of its own, such as ",
      ((fs::is_directory(path, ignored) ? path : path.parent_path()) / "checkpoint").string()));
}

absl::Status Publish(const fs::path& draft, const fs::path& path, int parts) {
  for (int part = 0; part < parts; ++part) {
    if (std::error_code ignored; !fs::exists(draft / PartName(part), ignored))
      return Invalid("it must be on a file system that all the processes share");
  }
  return PublishDraft(draft, path);
}

absl::Status SaveAt(Session& session, PlanId id, Job& job, const std::string& run,
                    const fs::path& target) {
  const bool first = job.process() == 0;
  const fs::path draft = target.parent_path() / TemporaryName(run);
  const auto write = [&]() -> absl::Status {
    if (!first && !NeedsAllProcesses(session.program(id))) return absl::OkStatus();
    std::error_code error;
    fs::create_directories(draft, error);
    if (error) return Invalid(error.message());
    LOCKSTEP_ASSIGN_OR_RETURN(const int64_t step, session.CountSteps(id));
    // The caller keeps its own place in the data.
    return WriteOwnParts(session, draft, {run, step, {.sources = {{}}}}, id);
  };
  absl::Status status = Agree(job, CatchExceptions(write));
  if (status.ok())
    status = Agree(job, first ? Publish(draft, target, CountParts(session, id)) : absl::OkStatus());
  if (std::error_code ignored; first) fs::remove_all(draft, ignored);
  return status;
}

// Returns where the checkpoint is, or nothing. The first process's folders count.
std::string Rescue(Session& session, PlanId id, Job& job, const std::string& run) {
  const std::vector<fs::path> folders = RescueFolders(run);
  for (size_t i = 0;; ++i) {
    const bool own = job.process() == 0 && i < folders.size();
    if (own && !MakeRescueFolder(folders[i]).ok()) continue;
    const auto paths = job.Share(own ? (folders[i] / "checkpoint").string() : "");
    if (!paths.ok() || paths->front().empty()) return "";
    if (SaveAt(session, id, job, run, paths->front()).ok()) return paths->front();
    if (std::error_code ignored; own) fs::remove(folders[i], ignored);
  }
}

}  // namespace

absl::Status SaveCheckpoint(Session& session, PlanId id, Job& job, const fs::path& path) {
  LOCKSTEP_RETURN_IF_ERROR(session.CheckStatesIntact());
  const std::string context = "cannot save " + path.string();
  std::error_code error;
  fs::path target = fs::weakly_canonical(fs::absolute(path), error);
  if (error) target = path;  // The write will fail, and say why.
  if (!target.has_filename()) target = target.parent_path();
  LOCKSTEP_RETURN_IF_ERROR(WithContext(
      context, Agree(job, job.process() == 0 ? CheckReplaceable(target) : absl::OkStatus())));
  std::random_device random;
  LOCKSTEP_ASSIGN_OR_RETURN(const auto runs,
                            job.Share(absl::StrCat(absl::Hex(random()), absl::Hex(random()))));
  const Job::Patience patience(job);
  absl::Status status = WithContext(context, SaveAt(session, id, job, runs[0], target));
  if (status.ok()) return status;
  const std::string rescued = Rescue(session, id, job, runs[0]);
  if (rescued.empty()) return status;
  return {status.code(),
          absl::StrCat(status.message(), "\nnote: the checkpoint is in ", rescued, " instead")};
}

}  // namespace lockstep::runtime
