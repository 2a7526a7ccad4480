// The folder that one run writes to.
//
// Holding the lock on metrics.jsonl claims it, which also shows that it can be written, and keeps
// out a second run. A run that finishes no step gives up the claim, so that the command can be
// repeated. A file that no run wrote is never changed: it makes the claim fail, or the write if it
// appears later.

#ifndef RUNTIME_TRAIN_RESULTS_FOLDER_H_
#define RUNTIME_TRAIN_RESULTS_FOLDER_H_

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include "runtime/checkpoint/format.h"
#include "runtime/io/line_file.h"
#include "runtime/train/tensorboard.h"

namespace lockstep::runtime {

class ResultsFolder {
 public:
  static constexpr std::string_view kMetrics = "metrics.jsonl";
  static constexpr std::string_view kEvaluations = "eval.jsonl";
  static constexpr std::string_view kCheckpoints = "checkpoints";
  static constexpr std::string_view kModel = "model.safetensors";
  static constexpr std::string_view kShards = "model";  // a folder, in place of that file
  static constexpr std::string_view kAverages = "ema.safetensors";
  static constexpr std::string_view kStopped = "stopped.safetensors";
  static constexpr std::string_view kOutputs = "outputs.safetensors";
  static constexpr std::string_view kSummary = "summary.json";

  static constexpr std::string_view kProfile = "profile.txt";
  static constexpr std::string_view kTrace = "trace.json";
  static constexpr std::string_view kEvents = "tensorboard";

  // Creates the folder if need be. Fails if it holds the results of a run, unless to `resume`
  // training. `shards` says which form the weights will have.
  static absl::StatusOr<std::unique_ptr<ResultsFolder>> Claim(const std::filesystem::path& path,
                                                              bool resume, bool profile,
                                                              bool shards);
  ResultsFolder(const ResultsFolder&) = delete;
  ResultsFolder& operator=(const ResultsFolder&) = delete;
  ~ResultsFolder();

  [[nodiscard]] std::filesystem::path PathOf(std::string_view name) const { return path_ / name; }

  // Fails if the path now leads to another folder, or to none.
  [[nodiscard]] absl::Status CheckHeld() const;
  // The same, and also if a file of that name has come or changed since the claim.
  [[nodiscard]] absl::Status CheckWritable(std::string_view name) const;

  // Fails if to go on from that checkpoint, or from the start if there is none, and to end at
  // `last_step`, would replace weights that could not be had again.
  [[nodiscard]] absl::Status CheckResumable(const Manifest* checkpoint, int64_t last_step) const;

  // Each line begins with its step.
  absl::Status AppendMetrics(std::string line) { return metrics_.Append(std::move(line)); }
  absl::Status AppendEvaluation(std::string line);
  absl::Status AppendScalars(int64_t step, std::span<const Scalar> scalars);

  // Drops the lines of later steps, and what a killed run left unfinished.
  absl::Status RewindTo(int64_t step);
  // The step of the last evaluation that RewindTo kept, or 0.
  [[nodiscard]] int64_t evaluated() const { return evaluated_; }
  // Waits until the lines are on the disk.
  [[nodiscard]] absl::Status Sync() const;

 private:
  using Stamps = std::map<std::string_view, FileStamp>;

  ResultsFolder(std::filesystem::path path, bool created, Stamps found, LineFile metrics);

  const std::filesystem::path path_;
  const bool created_;
  const std::optional<FileStamp> identity_;
  Stamps found_;  // the results that were there when it was claimed
  int64_t evaluated_ = 0;
  LineFile metrics_;
  std::optional<LineFile> evaluations_;
  std::optional<EventFile> events_;
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_TRAIN_RESULTS_FOLDER_H_
