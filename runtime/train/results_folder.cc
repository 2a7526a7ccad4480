#include "runtime/train/results_folder.h"

#include <array>
#include "runtime/base/status.h"
#include "runtime/checkpoint/store.h"
#include "runtime/checkpoint/weight_shards.h"
#include "runtime/train/own_files.h"

namespace lockstep::runtime {
namespace {

namespace fs = std::filesystem;
using Folder = ResultsFolder;

// Those that only one run may leave in a folder.
constexpr std::array kResults = {Folder::kModel,      Folder::kAverages, Folder::kStopped,
                                 Folder::kOutputs,    Folder::kSummary,  Folder::kMetrics,
                                 Folder::kEvaluations};

bool IsThere(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

absl::Status NotOurs(const fs::path& path) {
  return absl::AlreadyExistsError(
      absl::StrCat("this would overwrite ", path.string(),
                   ", which is not as a run wrote it; choose another --out, or move it"));
}

// A run writes no links.
absl::Status CheckOurs(const fs::path& path, absl::FunctionRef<bool(std::string_view)> is_ours) {
  if (!IsThere(path)) return absl::OkStatus();
  if (std::error_code ignored; !fs::is_regular_file(fs::symlink_status(path, ignored)))
    return NotOurs(path);
  LOCKSTEP_ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
  return is_ours(AsText(file.bytes())) ? absl::OkStatus() : NotOurs(path);
}

absl::Status CheckNoResults(const fs::path& path, bool resume) {
  for (const std::string_view name : {Folder::kCheckpoints, Folder::kEvents}) {
    if (std::error_code ignored; IsThere(path / name) && !fs::is_directory(path / name, ignored))
      return NotOurs(path / name);
  }
  LOCKSTEP_ASSIGN_OR_RETURN(const std::vector<int64_t> steps,
                            CheckpointStore(path / Folder::kCheckpoints).Steps());
  const auto refuse = [&](std::string_view name) {
    return absl::AlreadyExistsError(
        absl::StrCat(path.string(), " already holds the results of a run (", name, "); ",
                     resume || steps.empty() ? "" : "go on with --resume, ",
                     "choose another --out, or remove them"));
  };
  for (const std::string_view name : kResults) {
    const bool of_evaluation = name == Folder::kOutputs || name == Folder::kSummary;
    if ((!resume || of_evaluation) && IsThere(path / name)) return refuse(name);
  }
  if (!resume && IsShardFolder(path / Folder::kShards)) return refuse(Folder::kShards);
  return resume || steps.empty() ? absl::OkStatus() : refuse(Folder::kCheckpoints);
}

// Weights in the other form would outlive their run, and be taken for the trained ones.
absl::Status CheckFormOfWeights(const fs::path& path, bool shards) {
  const bool has_shards = IsShardFolder(path / Folder::kShards);
  if (shards && !has_shards && IsThere(path / Folder::kShards))
    return NotOurs(path / Folder::kShards);
  if (shards ? !IsThere(path / Folder::kModel) : !has_shards) return absl::OkStatus();
  return absl::AlreadyExistsError(
      absl::StrCat((path / (shards ? Folder::kModel : Folder::kShards)).string(),
                   " has this run's earlier weights, and would not be replaced; ",
                   shards ? "leave out" : "give", " --max-shard-size as before, or move it"));
}

absl::Status CheckLogs(const fs::path& path) {
  LOCKSTEP_RETURN_IF_ERROR(CheckOurs(path / Folder::kMetrics, [](std::string_view text) {
    return ScanLog(Log::kMetrics, text).has_value();
  }));
  return CheckOurs(path / Folder::kEvaluations, [&](std::string_view text) {
    return IsThere(path / Folder::kMetrics) && ScanLog(Log::kEvaluations, text).has_value();
  });
}

absl::StatusOr<LogExtent> Scan(Log log, const LineFile& file, int64_t last) {
  LOCKSTEP_ASSIGN_OR_RETURN(const MappedFile mapping, file.Map());
  const std::optional<LogExtent> extent = ScanLog(log, AsText(mapping.bytes()), last);
  if (!extent) return NotOurs(file.path());
  return *extent;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ResultsFolder>> ResultsFolder::Claim(const fs::path& path,
                                                                    bool resume, bool profile,
                                                                    bool shards) {
  std::error_code error;
  const bool created = fs::create_directories(path, error);
  if (error) return Invalid("cannot make the folder ", path.string(), ": ", error.message());
  LOCKSTEP_RETURN_IF_ERROR(CheckNoResults(path, resume));
  LOCKSTEP_RETURN_IF_ERROR(CheckFormOfWeights(path, shards));
  LOCKSTEP_RETURN_IF_ERROR(CheckLogs(path));
  if (profile) {
    LOCKSTEP_RETURN_IF_ERROR(CheckOurs(path / kProfile, IsProfile));
    LOCKSTEP_RETURN_IF_ERROR(CheckOurs(path / kTrace, IsTrace));
  }
  Stamps found;
  if (const auto stamp = FileStamp::Of(path / kMetrics)) found[kMetrics] = *stamp;
  LOCKSTEP_ASSIGN_OR_RETURN(
      auto metrics, resume ? LineFile::Open(path / kMetrics) : LineFile::Create(path / kMetrics));
  // Until the lock was had, a run that was ending may have written these.
  for (const std::string_view name :
       {kModel, kShards, kAverages, kStopped, kEvaluations, kProfile, kTrace}) {
    if (const auto stamp = FileStamp::Of(path / name)) found[name] = *stamp;
  }
  return std::unique_ptr<ResultsFolder>(
      new ResultsFolder(path, created, std::move(found), std::move(metrics)));
}

ResultsFolder::ResultsFolder(fs::path path, bool created, Stamps found, LineFile metrics)
    : path_(std::move(path)),
      created_(created),
      identity_(FileStamp::Of(path_)),
      found_(std::move(found)),
      metrics_(std::move(metrics)) {}

ResultsFolder::~ResultsFolder() {
  if (!metrics_.empty() || found_.contains(kMetrics) || !CheckHeld().ok()) return;
  std::error_code ignored;
  fs::remove(PathOf(kMetrics), ignored);
  if (created_) fs::remove(path_, ignored);  // only if it is empty
}

absl::Status ResultsFolder::CheckHeld() const {
  const std::optional<FileStamp> now = FileStamp::Of(path_);
  if (now && identity_ && now->SameFile(*identity_)) return absl::OkStatus();
  return absl::NotFoundError(absl::StrCat(path_.string(), " was moved or removed during the run"));
}

absl::Status ResultsFolder::CheckWritable(std::string_view name) const {
  LOCKSTEP_RETURN_IF_ERROR(CheckHeld());
  const auto found = found_.find(name);
  if (!IsThere(PathOf(name)) ||
      (found != found_.end() && found->second == FileStamp::Of(PathOf(name)))) {
    return absl::OkStatus();
  }
  return absl::AlreadyExistsError(absl::StrCat("cannot write ", PathOf(name).string(),
                                               ": something else was put there during the run"));
}

absl::Status ResultsFolder::CheckResumable(const Manifest* checkpoint, int64_t last_step) const {
  for (const std::string_view name : {kModel, kShards, kAverages, kStopped}) {
    const fs::path path = PathOf(name);
    if (name == kShards ? !IsShardFolder(path) : !IsThere(path)) continue;
    const std::string remedy = absl::StrCat("\nnote: to train on from them, give --weights ",
                                            path.string(), " and another --out");
    if (checkpoint == nullptr) {
      return absl::AlreadyExistsError(
          absl::StrCat("cannot resume: ", path_.string(), " has no checkpoint, and a fresh start ",
                       "would overwrite the weights in ", name, remedy));
    }
    if (name != kShards) {
      LOCKSTEP_RETURN_IF_ERROR(CheckOurs(
          path, [&](std::string_view contents) { return IsWeightsFile(contents, *checkpoint); }));
    }
    // Weights that were written after the last line of the metrics are those of its step.
    if (!found_.contains(kMetrics) || found_.at(name).written < found_.at(kMetrics).written)
      continue;
    LOCKSTEP_ASSIGN_OR_RETURN(const LogExtent recorded, Scan(Log::kMetrics, metrics_, INT64_MAX));
    if (recorded.last_step <= last_step) continue;
    return absl::AlreadyExistsError(absl::StrCat(
        "cannot resume: ", path.string(), " has the weights after step ", recorded.last_step,
        ", which no checkpoint has, and this run would replace them at step ", last_step, remedy));
  }
  return absl::OkStatus();
}

absl::Status ResultsFolder::AppendEvaluation(std::string line) {
  if (!evaluations_) {
    LOCKSTEP_ASSIGN_OR_RETURN(evaluations_, LineFile::Create(PathOf(kEvaluations)));
  }
  return evaluations_->Append(std::move(line));
}

absl::Status ResultsFolder::AppendScalars(int64_t step, std::span<const Scalar> scalars) {
  if (!events_) {
    LOCKSTEP_ASSIGN_OR_RETURN(events_, EventFile::Create(PathOf(kEvents), step));
  }
  return events_->Add(step, scalars);
}

absl::Status ResultsFolder::RewindTo(int64_t step) {
  RemoveTemporaries(path_);
  if (found_.contains(kEvaluations)) {
    LOCKSTEP_ASSIGN_OR_RETURN(evaluations_, LineFile::Open(PathOf(kEvaluations)));
    LOCKSTEP_ASSIGN_OR_RETURN(const LogExtent kept, Scan(Log::kEvaluations, *evaluations_, step));
    LOCKSTEP_RETURN_IF_ERROR(evaluations_->Truncate(kept.bytes));
    evaluated_ = kept.last_step;
  }
  LOCKSTEP_ASSIGN_OR_RETURN(const LogExtent kept, Scan(Log::kMetrics, metrics_, step));
  return metrics_.Truncate(kept.bytes);
}

absl::Status ResultsFolder::Sync() const {
  if (evaluations_) LOCKSTEP_RETURN_IF_ERROR(evaluations_->Sync());
  return metrics_.Sync();
}

}  // namespace lockstep::runtime
