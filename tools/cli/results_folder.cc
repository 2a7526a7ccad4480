#include "tools/cli/results_folder.h"

#include "runtime/base/status.h"

namespace lockstep::cli {

namespace fs = std::filesystem;

absl::StatusOr<std::unique_ptr<ResultsFolder>> ResultsFolder::Claim(const fs::path& path) {
  std::error_code error;
  const bool created = fs::create_directories(path, error);
  if (error) {
    return runtime::Invalid("cannot make the folder ", path.string(), ": ", error.message());
  }
  for (const std::string_view name : {kModel, kStopped, kOutputs, kSummary, kMetrics}) {
    if (fs::exists(fs::symlink_status(path / name, error))) {
      return absl::AlreadyExistsError(absl::StrCat(path.string(),
                                                   " already holds the results of a run (", name,
                                                   "); choose another --out, or remove them"));
    }
  }
  LOCKSTEP_ASSIGN_OR_RETURN(auto metrics, runtime::LineFile::Create(path / kMetrics));
  return std::unique_ptr<ResultsFolder>(new ResultsFolder(path, created, std::move(metrics)));
}

ResultsFolder::~ResultsFolder() {
  if (!metrics_.empty()) return;
  std::error_code ignored;
  fs::remove(PathOf(kMetrics), ignored);
  if (created_) fs::remove(path_, ignored);  // only if it is empty
}

}  // namespace lockstep::cli
