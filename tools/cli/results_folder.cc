#include "tools/cli/results_folder.h"

#include <charconv>
#include "absl/strings/strip.h"
#include "runtime/base/status.h"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;

// The length of the whole lines at the start whose steps are at most `last`.
absl::StatusOr<int64_t> BytesUpTo(const runtime::LineFile& file, int64_t last) {
  if (file.empty()) return 0;
  LOCKSTEP_ASSIGN_OR_RETURN(const runtime::MappedFile mapping, file.Map());
  const std::string_view text = runtime::AsText(mapping.bytes());
  size_t kept = 0;
  for (size_t end = text.find('\n'); end != std::string_view::npos; end = text.find('\n', kept)) {
    const std::string_view rest = absl::StripPrefix(text.substr(kept, end - kept), R"({"step": )");
    int64_t step = 0;
    if (std::from_chars(rest.begin(), rest.end(), step).ec != std::errc() || step > last) break;
    kept = end + 1;
  }
  return kept;
}

absl::Status Rewind(runtime::LineFile& file, int64_t step) {
  LOCKSTEP_ASSIGN_OR_RETURN(const int64_t bytes, BytesUpTo(file, step));
  return file.Truncate(bytes);
}

}  // namespace

absl::StatusOr<std::unique_ptr<ResultsFolder>> ResultsFolder::Claim(const fs::path& path,
                                                                    bool resume) {
  std::error_code error;
  const bool created = fs::create_directories(path, error);
  if (error)
    return runtime::Invalid("cannot make the folder ", path.string(), ": ", error.message());
  for (const std::string_view name :
       {kModel, kStopped, kOutputs, kSummary, kMetrics, kEvaluations, kCheckpoints}) {
    if ((resume && name != kOutputs && name != kSummary) ||
        !fs::exists(fs::symlink_status(path / name, error)))
      continue;
    const bool resumable = !resume && fs::exists(path / kCheckpoints, error);
    return absl::AlreadyExistsError(absl::StrCat(
        path.string(), " already holds the results of a run (", name, "); ",
        resumable ? "go on with --resume, " : "", "choose another --out, or remove them"));
  }
  LOCKSTEP_ASSIGN_OR_RETURN(auto metrics, resume ? runtime::LineFile::Open(path / kMetrics)
                                                 : runtime::LineFile::Create(path / kMetrics));
  return std::unique_ptr<ResultsFolder>(new ResultsFolder(path, created, std::move(metrics)));
}

ResultsFolder::~ResultsFolder() {
  if (!metrics_.empty()) return;
  std::error_code ignored;
  fs::remove(PathOf(kMetrics), ignored);
  if (created_) fs::remove(path_, ignored);  // only if it is empty
}

absl::Status ResultsFolder::AppendEvaluation(std::string line) {
  if (!evaluations_) {
    LOCKSTEP_ASSIGN_OR_RETURN(evaluations_, runtime::LineFile::Open(PathOf(kEvaluations)));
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
  runtime::RemoveTemporaries(path_);
  if (std::error_code ignored; fs::exists(PathOf(kEvaluations), ignored)) {
    LOCKSTEP_ASSIGN_OR_RETURN(evaluations_, runtime::LineFile::Open(PathOf(kEvaluations)));
    LOCKSTEP_RETURN_IF_ERROR(Rewind(*evaluations_, step));
  }
  return Rewind(metrics_, step);
}

absl::Status ResultsFolder::Sync() const {
  if (evaluations_) LOCKSTEP_RETURN_IF_ERROR(evaluations_->Sync());
  return metrics_.Sync();
}

}  // namespace lockstep::cli
