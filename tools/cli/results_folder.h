// The folder that one run writes to.
//
// Holding the lock on metrics.jsonl claims it, which also shows that it can be written, and keeps
// out a second run. A run that finishes no step gives up the claim, so that the command can be
// repeated.

#ifndef TOOLS_CLI_RESULTS_FOLDER_H_
#define TOOLS_CLI_RESULTS_FOLDER_H_

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include "runtime/io/line_file.h"
#include "tools/cli/tensorboard.h"

namespace lockstep::cli {

class ResultsFolder {
 public:
  static constexpr std::string_view kMetrics = "metrics.jsonl";
  static constexpr std::string_view kEvaluations = "eval.jsonl";
  static constexpr std::string_view kCheckpoints = "checkpoints";
  static constexpr std::string_view kModel = "model.safetensors";
  static constexpr std::string_view kStopped = "stopped.safetensors";
  static constexpr std::string_view kOutputs = "outputs.safetensors";
  static constexpr std::string_view kSummary = "summary.json";

  static constexpr std::string_view kProfile = "profile.txt";
  static constexpr std::string_view kTrace = "trace.json";
  static constexpr std::string_view kEvents = "tensorboard";

  // Creates the folder if need be. Fails if it holds the results of a run, unless to `resume`
  // training.
  static absl::StatusOr<std::unique_ptr<ResultsFolder>> Claim(const std::filesystem::path& path,
                                                              bool resume);
  ResultsFolder(const ResultsFolder&) = delete;
  ResultsFolder& operator=(const ResultsFolder&) = delete;
  ~ResultsFolder();

  [[nodiscard]] std::filesystem::path PathOf(std::string_view name) const { return path_ / name; }

  // Each line begins with its step.
  absl::Status AppendMetrics(std::string line) { return metrics_.Append(std::move(line)); }
  absl::Status AppendEvaluation(std::string line);
  absl::Status AppendScalars(int64_t step, std::span<const Scalar> scalars);

  // Drops the lines of later steps, and what a killed run left unfinished.
  absl::Status RewindTo(int64_t step);
  // Waits until the lines are on the disk.
  [[nodiscard]] absl::Status Sync() const;

 private:
  ResultsFolder(std::filesystem::path path, bool created, runtime::LineFile metrics)
      : path_(std::move(path)), created_(created), metrics_(std::move(metrics)) {}

  const std::filesystem::path path_;
  const bool created_;
  runtime::LineFile metrics_;
  std::optional<runtime::LineFile> evaluations_;
  std::optional<EventFile> events_;
};

}  // namespace lockstep::cli

#endif  // TOOLS_CLI_RESULTS_FOLDER_H_
